//! Turns a video-text dataset into micro-batches.

use std::ops::Range;

use anyhow::Result;
use baton_data::{Dataset, Loader, LoaderOptions, Loading, Pixels, Split, Tokenizer, Transform};
use baton_trainer::text::{counted, printable};
use baton_trainer::{Inputs, Job, Ranks};
use tracing::warn;

use super::clips::{ClipShape, Clips};
use super::config::LoaderConfig;
use super::crews::Crews;
use super::feed::Feed;

/// At most this many samples wait, decoded, for the next micro-batches to be put together.
const MOST_SAMPLES_AHEAD: usize = 512;
/// A sample with windows may fill many micro-batches by itself. All ranks must agree on this number.
const MOST_WINDOWED_AHEAD: usize = 16;

const CAPTIONS_TO_AVERAGE: usize = 256;

pub struct Batches {
    /// This is the dotted path of the loader's block.
    pub key: String,
    /// This is the usual length of a caption.
    pub mean_tokens: usize,
    pub batch_size: usize,
    update_samples: usize,
    pub clip_shape: ClipShape,
    pub transform: Transform,
    ranks: Ranks,
    loader: Loader,
    most_ahead: usize,
    has_windows: bool,
    /// It is set if a file that fails is replaced by another, and not left out.
    replaces: bool,
}

/// Opens a loader's items for a run. It warns of what is left out, and under strict loading refuses that.
pub fn checked_dataset(job: &Job, config: &LoaderConfig) -> Result<Dataset> {
    let dataset = config.dataset(job.seed)?;
    if config.loading == Loading::Strict {
        dataset.check_files_exist()?;
    }
    if let Some((what, first)) = left_out(&dataset) {
        warn!("left out {what}, which `baton check` lists. The first is in {first}");
    }
    warn_of_unused_times(&dataset, config);
    Ok(dataset)
}

/// Says how much of a dataset was left out as it was opened, and what first.
pub fn left_out(dataset: &Dataset) -> Option<(String, String)> {
    let (first, count) = (dataset.dropped_rows().first()?, dataset.dropped_rows().len());
    let what = match first.line() {
        Some(_) => counted(count, "row"),
        None => format!("data for {}", counted(count, "fault")),
    };
    Some((what, printable(first)))
}

pub fn warn_of_unused_times(dataset: &Dataset, LoaderConfig { key, .. }: &LoaderConfig) {
    if let Some(table) = dataset.unused_times() {
        warn!(
            "{} has `start` and `end`, but each file is used whole. Set `{key}.segments` to true to \
             cut each row's stretch, or to false to say that this is meant",
            printable(table.display())
        );
    }
}

impl Batches {
    /// Among `several` loaders, one of images gives one frame of each.
    pub fn open(
        job: &Job,
        config: &LoaderConfig,
        several: bool,
        tokenizer: Tokenizer,
    ) -> Result<Self> {
        let (dataset, mut config) = (checked_dataset(job, config)?, config.clone());
        if several && dataset.has_only_images() {
            config.frames = 1;
        }
        let items = (0..dataset.len()).step_by(dataset.len().div_ceil(CAPTIONS_TO_AVERAGE));
        let lengths = items
            .map(|item| Ok(tokenizer.encode(&dataset.item(item)?.captions[0])?.len()))
            .collect::<Result<Vec<_>>>()?;
        let mean_tokens = lengths.iter().sum::<usize>().div_ceil(lengths.len()).max(1);
        Ok(Self { mean_tokens, ..Self::new(job, &config, dataset, Some(tokenizer)) })
    }

    /// Samples any dataset as `config` says.
    pub fn new(
        job: &Job,
        config: &LoaderConfig,
        dataset: Dataset,
        tokenizer: Option<Tokenizer>,
    ) -> Self {
        let mut options =
            LoaderOptions::new(config.sampling, config.frames, config.transform.clone());
        (options.loading, options.shuffle, options.seed) =
            (config.loading, config.shuffle, job.seed);
        options.workers = config.workers.min(num_cpus::get());
        options.window_stride = config.window_stride;
        Self {
            ranks: job.session.ranks.clone(),
            key: config.key.clone(),
            mean_tokens: 1,
            batch_size: config.batch_size,
            update_samples: config.update_samples,
            clip_shape: ClipShape::new(config.frames, config.transform.input_res),
            transform: config.transform.clone(),
            most_ahead: config
                .window_stride
                .map_or(MOST_SAMPLES_AHEAD, |_| config.workers.min(MOST_WINDOWED_AHEAD)),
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

    /// Returns the most rows that a micro-batch can have.
    pub fn most_rows(&self) -> usize {
        if self.has_windows { self.batch_size } else { self.batch_size.min(self.len()) }
    }

    /// Starts a feed for calls or updates of `micro_batches`, each of `batch_size` positions.
    /// `reads` says for each replica whether this rank needs its clips.
    pub fn feed(
        &self,
        epoch: u64,
        positions: Range<usize>,
        micro_batches: usize,
        reads: &[bool],
    ) -> Result<Feed> {
        // With windows, only decoding tells which micro-batches a clip falls in.
        let reads = if self.has_windows { vec![reads.contains(&true)] } else { reads.to_vec() };
        let in_update = self.update_samples.min(self.batch_size * micro_batches);
        let sizes = [positions.start, self.batch_size, in_update];
        let crews = Crews::gather(&self.ranks, self.dataset(), reads, sizes)?;
        let ahead = (self.batch_size * micro_batches).min(self.most_ahead);
        let window_values = self.clip_shape.values();
        Ok(Feed::new(&self.ranks, &self.loader, epoch, positions, crews, ahead, window_values))
    }

    /// Yields these positions of an epoch, in updates of `micro_batches`. The last may be short.
    pub fn updates(
        &self,
        epoch: u64,
        positions: Range<usize>,
        micro_batches: usize,
        reads: &[bool],
    ) -> Result<impl Iterator<Item = Result<Inputs>> + use<>> {
        let (batch_size, most_rows, shape) = (self.batch_size, self.most_rows(), self.clip_shape);
        // A micro-batch that is left out whole would shift the later ones to other replicas.
        let reads = if self.replaces { reads } else { &[reads.contains(&true)] };
        let (mut feed, update_samples) =
            (self.feed(epoch, positions, micro_batches, reads)?, self.update_samples);
        let mut next_update = move || -> Result<Option<Inputs>> {
            let mut inputs = Inputs::default();
            for _ in 0..micro_batches {
                let (mut clips, mut captions) = (Clips::new(shape, most_rows), Vec::new());
                for _ in 0..batch_size.min(update_samples - inputs.positions) {
                    let Some(fed) = feed.next()? else { break };
                    inputs.positions += 1;
                    inputs.skipped.extend(fed.skipped);
                    if let Some(clip) = fed.clip {
                        match &clip.frames {
                            Pixels::Bytes(bytes) => clips.push(bytes)?,
                            Pixels::Normalised(values) => clips.push(values)?,
                        }
                        captions.extend(clip.captions.into_iter().next());
                    }
                }
                if !captions.is_empty() {
                    inputs.batches.push(clips.with_captions(&captions)?);
                }
            }
            Ok((inputs.positions > 0).then_some(inputs))
        };
        Ok(std::iter::from_fn(move || next_update().transpose()))
    }
}
