//! Loads images, latents and captioned videos, for the diffusion models.
//!
//! A frame is `[height, width, 3]` with values from -0.5 to 0.5. A caption's tokens are its UTF-8
//! bytes. Every [`Example`] comes with its own time and noise, which depend on the seed, the pass
//! over the data and the item alone.

mod examples;
mod generated;
mod latents;
mod numpy;
mod videos;

use std::path::{Path, PathBuf};

use baton_data::random::{Purpose, generator};
use baton_data::{Error, Result, storage};
pub use examples::{Example, Examples, Form, Prefetch, Sequences};
pub use latents::Latents;
use rand::Rng;
pub use videos::{Clip, Videos};

/// Returns a caption's tokens.
pub fn tokens(caption: &str) -> Vec<u32> {
    caption.trim().bytes().map(u32::from).collect()
}

/// Returns standard normal values for a sampler to start from. Each seed and number has its own.
pub fn starting_noise(seed: u64, number: usize, count: usize) -> Vec<f32> {
    normal(&mut generator(seed, Purpose::Noise, [0, number as u64, 2]), count)
}

/// Draws standard normal values by Box and Muller's method.
fn normal(random: &mut impl Rng, count: usize) -> Vec<f32> {
    let pairs = std::iter::repeat_with(|| {
        let radius = (-2.0 * (1.0 - random.random::<f32>()).ln()).sqrt();
        let (sine, cosine) = (std::f32::consts::TAU * random.random::<f32>()).sin_cos();
        [radius * cosine, radius * sine]
    });
    pairs.flatten().take(count).collect()
}

/// Tells whether a path has one of the `endings`, which are separated by spaces, in any letter case.
fn has_ending(path: &Path, endings: &str) -> bool {
    let ending = path.extension().unwrap_or_default();
    endings.split(' ').any(|known| ending.eq_ignore_ascii_case(known))
}

/// Returns the files in and under a folder that have one of the `endings`, and then all others. Both
/// are sorted, and there is at least one of the first.
fn list(folder: &Path, endings: &str) -> Result<(Vec<PathBuf>, Vec<PathBuf>)> {
    if storage::exists(&folder.join(Latents::UNFINISHED)).is_ok_and(|exists| exists) {
        let problem = "`baton embed` has not finished this folder; run that again";
        return Err(Error::in_file(folder, problem));
    }
    let files = storage::files(folder).map_err(|error| Error::in_file(folder, error))?;
    let (wanted, others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|file| has_ending(file, endings));
    if wanted.is_empty() {
        let (endings, others) = (endings.replace(' ', ", "), others.len());
        let problem = format!("none of its {others} files has one of the endings {endings}");
        return Err(Error::in_file(folder, problem));
    }
    Ok((wanted, others))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn noise_is_standard_normal_and_its_own_for_each_seed_and_number() {
        let noise = starting_noise(1, 0, 100_001);
        let mean = |values: &mut dyn Iterator<Item = f32>| values.sum::<f32>() / 100_001.0;
        for (power, expected, margin) in [(1, 0.0, 0.01), (2, 1.0, 0.02), (4, 3.0, 0.1)] {
            let moment = mean(&mut noise.iter().map(|value| value.powi(power)));
            assert!((moment - expected).abs() < margin, "{power}: {moment}");
        }
        for other in
            [starting_noise(2, 0, 100_001), starting_noise(1, 1, 100_001), noise[1..].into()]
        {
            assert!(mean(&mut noise.iter().zip(other).map(|(a, b)| a * b)).abs() < 0.01);
        }
    }
}
