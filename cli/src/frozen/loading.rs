//! From a video-text dataset to micro-batches.

use std::ops::Range;

use anyhow::Result;
use baton_data::{Dataset, Loader, LoaderOptions, Loading, Split, Tokenizer};
use baton_runtime::Batch;
use baton_stages::frozen;
use tch::Tensor;
use tracing::warn;

use super::feed::Feed;
use crate::config::LoaderConfig;
use crate::console::counted;
use crate::train::Inputs;

/// The most samples that wait, decoded, for the next micro-batches to be put together.
const MOST_SAMPLES_AHEAD: usize = 512;

const CAPTIONS_TO_AVERAGE: usize = 256;

pub struct Batches {
    /// The usual length of a caption.
    pub mean_tokens: usize,
    pub batch_size: usize,
    pub clip_shape: ClipShape,
    loader: Loader,
    most_ahead: usize,
    has_windows: bool,
    /// Whether a file that fails is replaced by another, and not left out.
    replaces: bool,
}

/// `[frames, 3, size, size]`.
#[derive(Clone, Copy)]
pub struct ClipShape([i64; 4]);

impl Batches {
    pub fn open(config: &LoaderConfig, tokenizer: Tokenizer, seed: u64) -> Result<Self> {
        let dataset = Dataset::open(&config.source, config.split)?;
        if let dropped @ [first, ..] = dataset.dropped_rows() {
            let rows = counted(dropped.len(), "row");
            warn!("left out {rows}, which `baton check` lists. The first is in {first}");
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
        Ok(Self { mean_tokens, ..Self::new(config, dataset, Some(tokenizer), seed) })
    }

    /// Samples any dataset as `config` says.
    pub fn new(
        config: &LoaderConfig,
        dataset: Dataset,
        tokenizer: Option<Tokenizer>,
        seed: u64,
    ) -> Self {
        let mut options =
            LoaderOptions::new(config.sampling, config.frames, config.transform.clone());
        (options.loading, options.shuffle, options.seed) = (config.loading, config.shuffle, seed);
        options.workers = config.workers.min(num_cpus::get());
        options.window_stride = config.window_stride;
        let side = config.transform.input_res as i64;
        Self {
            mean_tokens: 1,
            batch_size: config.batch_size,
            clip_shape: ClipShape([config.frames as i64, 3, side, side]),
            // A sample with windows may fill many micro-batches by itself.
            most_ahead: config.window_stride.map_or(MOST_SAMPLES_AHEAD, |_| options.workers),
            has_windows: config.window_stride.is_some(),
            replaces: config.sampling == Split::Training,
            loader: Loader::new(dataset, tokenizer, options),
        }
    }

    pub fn dataset(&self) -> &Dataset {
        self.loader.dataset()
    }

    pub fn len(&self) -> usize {
        self.dataset().len()
    }

    /// For calls or updates of `micro_batches`, each of `batch_size` positions. `reads` says for each
    /// replica whether this rank needs its clips.
    pub fn feed(
        &self,
        epoch: u64,
        positions: Range<usize>,
        micro_batches: usize,
        reads: &[bool],
    ) -> Feed {
        // With windows, only decoding tells which micro-batches a clip falls in.
        let reads = if self.has_windows { vec![reads.contains(&true)] } else { reads.to_vec() };
        let (first, batch_size) = (positions.start, self.batch_size);
        let decodes =
            move |position| reads[(position - first) / batch_size % micro_batches % reads.len()];
        let ahead = (batch_size * micro_batches).min(self.most_ahead);
        Feed::new(&self.loader, epoch, positions, decodes, ahead, self.clip_shape.values())
    }

    /// These positions of an epoch, in updates of `micro_batches`. The last may be short.
    pub fn updates(
        &self,
        epoch: u64,
        positions: Range<usize>,
        micro_batches: usize,
        reads: &[bool],
    ) -> impl Iterator<Item = Result<Inputs>> + use<> {
        let (batch_size, shape) = (self.batch_size, self.clip_shape);
        // A micro-batch that is left out whole would shift the later ones to other replicas.
        let reads = if self.replaces { reads } else { &[reads.contains(&true)] };
        let mut feed = self.feed(epoch, positions, micro_batches, reads);
        let mut next_update = move || -> Result<Option<Inputs>> {
            let mut inputs = Inputs::default();
            for _ in 0..micro_batches {
                let (mut pixels, mut captions) = (Vec::new(), Vec::new());
                for _ in 0..batch_size {
                    let Some(fed) = feed.next()? else { break };
                    inputs.positions += 1;
                    inputs.skipped.extend(fed.skipped);
                    if let Some(clip) = fed.clip {
                        pixels.reserve_exact(batch_size * clip.frames.len() - pixels.len());
                        pixels.extend(clip.frames);
                        captions.extend(clip.captions.into_iter().next());
                    }
                }
                if !captions.is_empty() {
                    inputs.batches.push(shape.micro_batch(captions.len(), &pixels, &captions)?);
                }
            }
            Ok((inputs.positions > 0).then_some(inputs))
        };
        std::iter::from_fn(move || next_update().transpose())
    }
}

impl ClipShape {
    pub fn values(self) -> usize {
        self.0.iter().product::<i64>() as usize
    }

    /// `pixels` holds the clips one after the other, or nothing on a rank that does not read them.
    pub fn micro_batch(self, rows: usize, pixels: &[f32], captions: &[Vec<u32>]) -> Result<Batch> {
        let [frames, channels, height, width] = self.0;
        let frames = if pixels.is_empty() { 0 } else { frames };
        let clips =
            Tensor::f_from_slice(pixels)?.f_view([rows as i64, frames, channels, height, width])?;
        Ok(frozen::batch(captions, clips)?)
    }
}
