//! Generates data that needs no file: the demo's moving shapes, as frames and as stand-ins for latents.

use baton_data::frames::Size;
use baton_data::random::{Purpose, generator};
use baton_data::{Image, Scene, frames};
use rand::seq::IndexedRandom;

use super::{Latents, normal, tokens};

/// Stand-in latents are made from frames of this size.
const SMALL: Size = Size { width: 8, height: 8 };
/// A frame's root mean square is about this.
const TYPICAL_VALUE: f32 = 0.4;

/// Returns the caption and the square frames of the clip with this number, large enough to fill `size`.
pub(super) fn clip(number: usize, size: Size) -> (String, Vec<Image>) {
    let mut random = generator(0, Purpose::Shapes, [2, number as u64, 0]);
    let scene = *Vec::from_iter(Scene::all()).choose(&mut random).expect("there are scenes");
    (scene.caption(), scene.film(size.width.max(size.height), &mut random))
}

/// Returns a fixed random map from a small frame to `width` values of about unit size.
pub(super) fn projection(width: usize) -> Vec<f32> {
    let scale = (TYPICAL_VALUE * (SMALL.values() as f32).sqrt()).recip();
    let weights = normal(&mut generator(0, Purpose::Shapes, [3, 0, 0]), width * SMALL.values());
    weights.into_iter().map(|weight| weight * scale).collect()
}

/// Makes one latent for each frame of a clip, by a [`projection`].
pub(super) fn latents(number: usize, map: &[f32]) -> Latents {
    let (caption, images) = clip(number, SMALL);
    let mut values = Vec::new();
    for frame in images.iter().map(|image| frames::fitted(image, SMALL)) {
        let dot = |row: &[f32]| row.iter().zip(&frame).map(|(a, b)| a * b).sum::<f32>();
        values.extend(map.chunks_exact(frame.len()).map(dot));
    }
    let shape = vec![images.len(), values.len() / images.len()];
    Latents { prompt: tokens(&caption), shape, values }
}
