//! Implements torchvision's `ColorJitter`, without contrast, which the published trainer never changes.

use rand::Rng;
use rand::seq::SliceRandom;

/// Says how far training may change a clip's colours. With all at zero, it changes and draws nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ColourJitter {
    /// The brightness factor is drawn within this much of 1. Neither this nor the factor is negative.
    pub brightness: f32,
    /// The saturation factor is drawn within this much of 1. Neither this nor the factor is negative.
    pub saturation: f32,
    /// The hue shifts either way by up to this share of the colour wheel, which is from 0 to 0.5.
    pub hue: f32,
}

#[derive(Clone, Copy)]
enum Change {
    Brightness(f32),
    Saturation(f32),
    Hue(f32),
}

impl ColourJitter {
    /// Jitters the red, green and blue planes of one frame. Equal generators give equal changes.
    pub(crate) fn apply(self, planes: &mut [u8], random: &mut impl Rng) {
        if self == Self::default() {
            return;
        }
        let mut factor = |most: f32| random.random_range((1.0 - most).max(0.0)..=1.0 + most);
        let mut changes = [
            Change::Brightness(factor(self.brightness)),
            Change::Saturation(factor(self.saturation)),
            Change::Hue(factor(self.hue) - 1.0),
        ];
        changes.shuffle(random);
        let area = planes.len() / 3;
        for pixel in 0..area {
            let places = [pixel, area + pixel, 2 * area + pixel];
            let colour = places.map(|at| f32::from(planes[at]));
            let colour = changes.iter().fold(colour, |colour, change| change.of(colour));
            places.into_iter().zip(colour).for_each(|(at, value)| planes[at] = (value + 0.5) as u8);
        }
    }
}

impl Change {
    /// Applies the change to one colour, on a scale of 0 to 255.
    fn of(self, colour @ [red, green, blue]: [f32; 3]) -> [f32; 3] {
        let away_from = |grey: f32, factor: f32| {
            colour.map(|value| (grey + factor * (value - grey)).clamp(0.0, 255.0))
        };
        match self {
            Self::Brightness(factor) => away_from(0.0, factor),
            Self::Saturation(factor) => {
                away_from(0.2989 * red + 0.587 * green + 0.114 * blue, factor)
            }
            Self::Hue(turns) => turned(colour, turns),
        }
    }
}

/// Shifts a colour's hue by `turns`, and keeps its saturation and value in HSV.
fn turned(colour @ [red, green, blue]: [f32; 3], turns: f32) -> [f32; 3] {
    let most = red.max(green).max(blue);
    let range = most - red.min(green).min(blue);
    let sixths = match () {
        () if range == 0.0 => return colour,
        () if most == red => (green - blue) / range,
        () if most == green => 2.0 + (blue - red) / range,
        () => 4.0 + (red - green) / range,
    };
    [5.0, 3.0, 1.0].map(|offset| {
        let place = (offset + sixths + 6.0 * turns).rem_euclid(6.0);
        most - range * place.min(4.0 - place).clamp(0.0, 1.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random::{Purpose, generator};

    #[test]
    fn each_change_gives_the_colour_worked_out_by_hand() {
        for (change, expected) in [
            (Change::Brightness(1.5), [255, 150, 60]),
            (Change::Saturation(0.0), [123; 3]),
            (Change::Saturation(2.0), [255, 77, 0]),
            (Change::Hue(0.0), [200, 100, 40]),
            (Change::Hue(1.0 / 3.0), [40, 200, 100]),
            (Change::Hue(-0.5), [40, 140, 200]),
        ] {
            assert_eq!(change.of([200.0, 100.0, 40.0]).map(|it| it.round() as u8), expected);
        }
    }

    #[test]
    fn brightness_is_drawn_from_its_whole_range_once_for_a_frame() {
        let jitter = ColourJitter { brightness: 0.4, ..ColourJitter::default() };
        let grey = |seed| {
            let mut planes = [100; 6];
            jitter.apply(&mut planes, &mut generator(seed, Purpose::Crop, [0; 3]));
            assert_eq!(planes, [planes[0]; 6]);
            planes[0]
        };
        let greys = (0..1000).map(grey);
        assert_eq!((greys.clone().min(), greys.max()), (Some(60), Some(140)));
    }
}
