//! From a video-text dataset to micro-batches.

use std::ops::Range;

use anyhow::Result;
use baton_data::{Dataset, Loader, LoaderOptions, Loading, Sample, Tokenizer};
use baton_runtime::Batch;
use baton_stages::frozen;
use tch::Tensor;
use tracing::warn;

use crate::config::LoaderConfig;
use crate::console::counted;
use crate::train::Inputs;

/// The most samples that wait, decoded, for the next group to be put together.
const MOST_SAMPLES_AHEAD: usize = 512;

const CAPTIONS_TO_AVERAGE: usize = 256;

pub struct Batches {
    /// The usual length of a caption.
    pub mean_tokens: usize,
    loader: Loader,
    batch_size: usize,
    /// Of one clip.
    shape: [i64; 4],
}

/// The micro-batches of one update or one forward run.
pub struct Group {
    pub inputs: Inputs,
    /// How many captions each clip has in them.
    pub caption_counts: Vec<usize>,
}

impl Batches {
    pub fn open(config: &LoaderConfig, tokenizer: Tokenizer, seed: u64) -> Result<Self> {
        let dataset = Dataset::open(&config.source, config.split)?;
        if let (dropped @ 1.., Some((key, _))) = (dataset.dropped_rows(), config.folders.first()) {
            warn!(
                "left out {} with an empty cell, in the table under `{key}`",
                counted(dropped, "row")
            );
        }
        let dataset = config.subsampled(dataset, seed);
        let items = (0..dataset.len()).step_by(dataset.len().div_ceil(CAPTIONS_TO_AVERAGE));
        let captions = items.filter_map(|item| dataset.captions(item).next());
        let lengths = captions
            .map(|caption| Ok(tokenizer.encode(caption)?.len()))
            .collect::<Result<Vec<_>>>()?;
        let mean_tokens = lengths.iter().sum::<usize>().div_ceil(lengths.len()).max(1);
        if config.loading == Loading::Strict {
            dataset.check_files_exist()?;
        }
        let mut options = LoaderOptions::new(config.split, config.frames, config.transform.clone());
        (options.loading, options.shuffle, options.seed) = (config.loading, config.shuffle, seed);
        options.workers = config.workers.min(num_cpus::get());
        let side = config.transform.input_res as i64;
        let shape = [config.frames as i64, 3, side, side];
        Ok(Self {
            mean_tokens,
            loader: Loader::new(dataset, tokenizer, options),
            batch_size: config.batch_size,
            shape,
        })
    }

    pub fn len(&self) -> usize {
        self.loader.dataset().len()
    }

    pub fn most_captions_per_clip(&self) -> usize {
        super::blueprint::most_captions(self.loader.dataset())
    }

    /// These positions of an epoch, in groups of `micro_batches`. The last may be short.
    pub fn groups(
        &self,
        epoch: u64,
        positions: Range<usize>,
        micro_batches: usize,
        most_captions: usize,
    ) -> impl Iterator<Item = Result<Group>> + use<> {
        let (batch_size, shape) = (self.batch_size, self.shape);
        let ahead = (batch_size * micro_batches).min(MOST_SAMPLES_AHEAD);
        let mut stream = self.loader.stream(epoch, positions, ahead);
        let mut next_group = move || -> Result<Option<Group>> {
            let (mut inputs, mut caption_counts) = (Inputs::default(), Vec::new());
            for _ in 0..micro_batches {
                let mut samples = Vec::new();
                for loaded in stream.by_ref().take(batch_size) {
                    let loaded = loaded?;
                    inputs.positions += 1;
                    inputs.skipped.extend(loaded.skipped);
                    samples.extend(loaded.sample);
                }
                for sample in &mut samples {
                    sample.captions.truncate(most_captions);
                    caption_counts.push(sample.captions.len());
                }
                if !samples.is_empty() {
                    inputs.batches.push(micro_batch(samples, shape)?);
                }
            }
            Ok((inputs.positions > 0).then_some(Group { inputs, caption_counts }))
        };
        std::iter::from_fn(move || next_group().transpose())
    }
}

fn micro_batch(samples: Vec<Sample>, shape: [i64; 4]) -> Result<Batch> {
    let clips: Vec<_> =
        samples.iter().map(|sample| Tensor::from_slice(&sample.frames).view(shape)).collect();
    let captions: Vec<_> = samples.into_iter().flat_map(|sample| sample.captions).collect();
    Ok(frozen::batch(&captions, Tensor::f_stack(&clips, 0)?)?)
}
