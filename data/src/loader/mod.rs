//! Streams of samples from a dataset.

mod epoch;
mod frames;
mod stream;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use crate::{Dataset, Pixels, Split, Tokenizer, Transform};
pub use epoch::Epoch;
pub use stream::Stream;

/// What to do about a file that is missing or cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loading {
    /// Fail, naming the file.
    Strict,
    /// List it as skipped. Training takes another item in its place; inference leaves it out.
    Lax,
}

/// How a [`Loader`] samples its dataset.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// Training draws frames and one caption. Inference takes middle frames and every caption.
    pub split: Split,
    /// Frames in a sample. Shorter clips, and images, repeat theirs.
    pub num_frames: usize,
    /// Applied to each frame.
    pub transform: Transform,
    /// What to do about bad files.
    pub loading: Loading,
    /// Whether each training epoch has its own order. Inference is always in dataset order.
    pub shuffle: bool,
    /// Keys the order and every draw.
    pub seed: u64,
    /// Background threads per stream. With 0, the consumer's thread decodes. Never changes a result.
    pub workers: usize,
    /// For inference: a window of `num_frames` starts at every so many frames of the first segment,
    /// in place of the one window of middle frames.
    pub window_stride: Option<NonZeroUsize>,
}

impl LoaderOptions {
    /// Strict, shuffled if for training, with seed 0, and with no workers or windows.
    pub fn new(split: Split, num_frames: usize, transform: Transform) -> Self {
        Self {
            split,
            num_frames,
            transform,
            loading: Loading::Strict,
            shuffle: true,
            seed: 0,
            workers: 0,
            window_stride: None,
        }
    }
}

/// One clip with its text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// The item's number in the dataset.
    pub item: usize,
    /// `[windows, num_frames, 3, input_res, input_res]`. Without a stride there is one window.
    pub frames: Pixels,
    /// Token ids without padding. Training: the one caption drawn. Inference: all of the item's.
    pub captions: Vec<Vec<u32>>,
}

/// A [`Sample`] but for its frames, so no file is opened for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Draw {
    /// As [`Sample::item`].
    pub item: usize,
    /// As [`Sample::captions`].
    pub captions: Vec<Vec<u32>>,
}

/// A file that lax loading passed over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// The file.
    pub path: PathBuf,
    /// What is wrong with it, without its name.
    pub reason: String,
}

/// What one position of an epoch gave.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Loaded {
    /// `None` only when lax inference left the item out.
    pub sample: Option<Sample>,
    /// The files that failed at this position.
    pub skipped: Vec<Skipped>,
}

/// Makes streams of samples. Clones share the dataset.
#[derive(Clone)]
pub struct Loader(Arc<Shared>);

struct Shared {
    dataset: Dataset,
    tokenizer: Option<Tokenizer>,
    options: LoaderOptions,
    synthetic_frames: OnceLock<Pixels>,
}

impl Loader {
    /// Starts no thread and opens no file. Options out of range are an error of each sample.
    /// Without a tokenizer, samples have no captions.
    pub fn new(
        dataset: Dataset,
        tokenizer: impl Into<Option<Tokenizer>>,
        options: LoaderOptions,
    ) -> Self {
        let tokenizer = tokenizer.into();
        Self(Arc::new(Shared { dataset, tokenizer, options, synthetic_frames: OnceLock::new() }))
    }

    /// The dataset that [`Sample::item`] refers to.
    pub fn dataset(&self) -> &Dataset {
        &self.0.dataset
    }

    /// Shuffles an epoch once, after which each of its positions is cheap to look up.
    pub fn epoch(&self, number: u64) -> Epoch {
        Epoch::new(Arc::clone(&self.0), number)
    }

    /// Yields one result for each of the `positions`, in their order, working at most `ahead` in
    /// advance. A position gives the same whichever others are asked for.
    ///
    /// An epoch has as many positions as the dataset has items; one past that is an error.
    pub fn stream(
        &self,
        epoch: u64,
        positions: impl IntoIterator<Item = usize, IntoIter: Send + 'static>,
        ahead: usize,
    ) -> Stream {
        let epoch = self.epoch(epoch);
        let load = move |position, stop: &AtomicBool| epoch.load(position, stop);
        Stream::start(Arc::new(load), positions.into_iter(), self.0.options.workers, ahead)
    }
}
