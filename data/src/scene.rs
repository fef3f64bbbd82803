//! Draws clips of one moving shape, for the demo and as generated data. Lengths are shares of the frame's side.

use std::ops::Range;

use rand::Rng;

use crate::image::Image;

const FRAMES: usize = 8;
const GROUND: f32 = 16.0;
/// A radius is half of a shape's width.
const RADIUS: Range<f32> = 0.21..0.26;
/// A shape travels this far from the first frame to the last.
const TRAVEL: Range<f32> = 0.34..0.46;
/// A path's middle may be this far from the frame's. With paths all over the frame, a small model
/// first learns to ignore position, and then takes thousands of updates to find motion.
const OFF_CENTRE: f32 = 0.06;
const BRIGHTNESS: Range<f32> = 0.85..1.0;

const COLOURS: [(&str, [f32; 3]); 6] = [
    ("red", [255.0, 30.0, 30.0]),
    ("green", [30.0, 255.0, 30.0]),
    ("blue", [40.0, 80.0, 255.0]),
    ("yellow", [255.0, 255.0, 30.0]),
    ("purple", [220.0, 30.0, 255.0]),
    ("white", [255.0, 255.0, 255.0]),
];
const SHAPES: [(&str, Outline); 3] = [("square", square), ("ring", ring), ("cross", cross)];
const DIRECTIONS: [(&str, [f32; 2]); 4] =
    [("left", [-1.0, 0.0]), ("right", [1.0, 0.0]), ("up", [0.0, -1.0]), ("down", [0.0, 1.0])];

/// Returns how far a point lies outside a shape of radius 1 around the origin. It is negative inside.
type Outline = fn(f32, f32) -> f32;

fn square(x: f32, y: f32) -> f32 {
    x.abs().max(y.abs()) - 1.0
}

fn ring(x: f32, y: f32) -> f32 {
    ((x * x + y * y).sqrt() - 0.82).abs() - 0.18
}

fn cross(x: f32, y: f32) -> f32 {
    square(x, y).max(x.abs().min(y.abs()) - 0.3)
}

/// A scene is what one caption says: a colour, a shape and a direction.
#[derive(Clone, Copy)]
pub struct Scene {
    colour: (&'static str, [f32; 3]),
    shape: (&'static str, Outline),
    direction: (&'static str, [f32; 2]),
}

impl Scene {
    /// Lists every scene.
    pub fn all() -> impl Iterator<Item = Self> {
        COLOURS.into_iter().flat_map(|colour| {
            SHAPES.into_iter().flat_map(move |shape| {
                DIRECTIONS.into_iter().map(move |direction| Self { colour, shape, direction })
            })
        })
    }

    /// Says in words what the scene shows.
    pub fn caption(self) -> String {
        format!("a {} {} moves {}", self.colour.0, self.shape.0, self.direction.0)
    }

    /// Draws a clip of the scene. The path is placed by its middle, so a clip played backwards is a
    /// clip of the opposite direction, and only the order of the frames tells the two apart.
    pub fn film(self, size: usize, random: &mut impl Rng) -> Vec<Image> {
        let radius = random.random_range(RADIUS);
        let travel = random.random_range(TRAVEL);
        let brightness = random.random_range(BRIGHTNESS);
        let path = self.direction.1.map(|sign| sign * travel);
        let middle = path.map(|length| {
            let slack = (0.5 - radius - length.abs() / 2.0).min(OFF_CENTRE);
            0.5 + random.random_range(-slack..slack)
        });
        let image = |frame: usize| {
            let progress = frame as f32 / (FRAMES - 1) as f32 - 0.5;
            let centre = [0, 1].map(|axis| middle[axis] + progress * path[axis]);
            self.draw(size, centre, radius, brightness)
        };
        (0..FRAMES).map(image).collect()
    }

    fn draw(self, size: usize, centre: [f32; 2], radius: f32, brightness: f32) -> Image {
        let side = size as f32;
        let offset = |pixel: usize, centre: f32| ((pixel as f32 + 0.5) / side - centre) / radius;
        let mut rgb = Vec::with_capacity(size * size * 3);
        for y in 0..size {
            for x in 0..size {
                let outside = self.shape.1(offset(x, centre[0]), offset(y, centre[1]));
                // Edges fade over one pixel, so that motion is smooth.
                let cover = (0.5 - outside * radius * side).clamp(0.0, 1.0);
                let blend = |colour: f32| (GROUND + cover * (colour * brightness - GROUND)) as u8;
                rgb.extend(self.colour.1.map(blend));
            }
        }
        Image { width: size, height: size, rgb }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, generator};

    #[test]
    fn opposite_directions_differ_only_in_the_order_of_frames() {
        let scenes: Vec<_> = Scene::all().collect();
        for pair in scenes.chunks(2) {
            let film = |scene: Scene| scene.film(32, &mut generator(1, Purpose::Shapes, [0; 3]));
            let (forwards, backwards) = (film(pair[0]), film(pair[1]));
            assert_ne!(forwards[0], backwards[0]);
            for (a, b) in forwards.iter().zip(backwards.iter().rev()) {
                assert!(a.rgb.iter().zip(&b.rgb).all(|(a, b)| a.abs_diff(*b) <= 1));
            }
        }
    }
}
