//! Makes streams of samples from a dataset.

mod epoch;
mod frames;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

pub use epoch::Epoch;

use crate::{Dataset, Error, Pixels, Split, Tokenizer, Transform};

/// Says what to do about a file that is missing or cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Loading {
    /// Strict loading fails, and names the file.
    Strict,
    /// Lax loading lists the file as skipped. Training takes another item in its place, and inference
    /// leaves it out.
    Lax,
}

/// Describes how a [`Loader`] samples its dataset.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LoaderOptions {
    /// Training draws frames and one caption. Inference takes middle frames and every caption.
    pub split: Split,
    /// A sample has this many frames. Shorter clips, and images, repeat theirs.
    pub num_frames: usize,
    /// The transform is applied to each frame.
    pub transform: Transform,
    /// This says what to do about bad files.
    pub loading: Loading,
    /// If it is set, each training epoch has its own order. Inference is always in dataset order.
    pub shuffle: bool,
    /// The seed decides the order and every draw.
    pub seed: u64,
    /// Each stream has this many background threads. With 0, the consumer's thread decodes. The
    /// number never changes a result.
    pub workers: usize,
    /// With a stride, inference starts a window of `num_frames` at every so many frames of the first
    /// segment, in place of the one window of middle frames.
    pub window_stride: Option<NonZeroUsize>,
}

impl LoaderOptions {
    /// Makes options that load strictly and shuffle for training, with seed 0 and no workers or windows.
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

/// Holds one clip with its text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sample {
    /// This is the item's index in the dataset.
    pub item: usize,
    /// The shape is `[windows, num_frames, 3, input_res, input_res]`. Without a stride there is one
    /// window.
    pub frames: Pixels,
    /// These are token ids without padding. Training draws one caption, and inference has all of the
    /// item's.
    pub captions: Vec<Vec<u32>>,
}

/// A draw is a [`Sample`] without its frames, so no file is opened for it.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Draw {
    /// This is the item's index in the dataset.
    pub item: usize,
    /// These are token ids, as in [`Sample::captions`].
    pub captions: Vec<Vec<u32>>,
}

/// Names a file that lax loading skipped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Skipped {
    /// This is the file's path.
    pub path: PathBuf,
    /// The reason says what is wrong with the file, and does not repeat its name.
    pub reason: String,
}

impl Skipped {
    /// Returns the error with which strict loading refuses the file.
    pub(crate) fn refusal(&self) -> Error {
        let fix = "repair or remove it, or set `loading: \"lax\"` to skip such files";
        Error::in_file(&self.path, format!("{}; {fix}", self.reason))
    }
}

/// Holds what one position of an epoch gave.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Loaded {
    /// It is `None` only when lax inference left the item out.
    pub sample: Option<Sample>,
    /// These files failed at this position.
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

    /// Returns the dataset that [`Sample::item`] refers to.
    pub fn dataset(&self) -> &Dataset {
        &self.0.dataset
    }

    /// Shuffles an epoch once, after which each of its positions is cheap to look up.
    pub fn epoch(&self, number: u64) -> Epoch {
        Epoch::new(Arc::clone(&self.0), number)
    }

    /// Yields one result for each of the `positions`, in their order, working at most `ahead` in
    /// advance. A position gives the same result whichever others are asked for.
    ///
    /// An epoch has as many positions as the dataset has items; one past that is an error.
    pub fn stream(
        &self,
        epoch: u64,
        positions: impl IntoIterator<Item = usize, IntoIter: Send + 'static>,
        ahead: usize,
    ) -> crate::Stream<Loaded> {
        let epoch = self.epoch(epoch);
        let load = move |position, stop: &AtomicBool| epoch.load(position, stop);
        let workers = self.0.options.workers;
        crate::Stream::interruptible(Arc::new(load), positions.into_iter(), workers, ahead)
    }
}
