//! Embeds videos and pictures that no dataset lists.

use anyhow::Result;
use baton_data::{Dataset, Loading, Location, Skipped, Split, media};
use baton_runtime::Pipeline;
use baton_stages::frozen_in_time::Config;
use baton_trainer::Job;

use crate::frozen_in_time::config::{FrozenInTimeConfig, LoaderConfig};
use crate::frozen_in_time::embedding;
use crate::frozen_in_time::loading::Batches;

/// Returns a loader that samples as the config does for inference, but is lax, since nobody has
/// checked the files.
pub fn loader(settings: &FrozenInTimeConfig) -> LoaderConfig {
    let mut loader = LoaderConfig::with_most_frames(settings.inference_or_training()).clone();
    [loader.sampling, loader.transform.split] = [Split::Inference; 2];
    (loader.loading, loader.workers) = (Loading::Lax, loader.workers.max(num_cpus::get()));
    loader
}

/// Tells whether one frame of this file will do. A picture's copies add nothing to a mean of frames.
pub fn needs_one_frame(model: &Config, location: &Location) -> bool {
    model.towers.are_image_text()
        && !model.video.attends_over_time
        && media::is_image(&location.file)
}

/// Hands `take` the number and the unit embedding of each location that can be read, and returns the others.
pub fn embed(
    job: &Job,
    pipeline: &mut Pipeline,
    locations: &[Location],
    mut take: impl FnMut(usize, &[f32]) -> Result<()>,
) -> Result<Vec<Skipped>> {
    let (settings, mut skipped) = (FrozenInTimeConfig::of(job)?, Vec::new());
    let (pictures, clips): (Vec<_>, Vec<_>) =
        (0..locations.len()).partition(|&at| needs_one_frame(&settings.model, &locations[at]));
    let mut loader = loader(settings);
    for (numbers, frames) in [(pictures, 1), (clips, loader.frames)] {
        let listed = numbers.iter().map(|&at| locations[at].clone()).collect();
        let Some(dataset) = Dataset::of_paths(listed) else { continue };
        loader.frames = frames;
        let set = Batches::new(job, &loader, dataset, None);
        skipped.extend(embedding::embed(job, pipeline, &set, 0, |it| {
            take(numbers[it.item], &it.video)
        })?);
    }
    Ok(skipped)
}
