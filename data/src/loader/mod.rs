//! Streams of samples from a dataset.

mod epoch;
mod frames;
mod stream;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use crate::{Dataset, Split, Tokenizer, Transform};
use epoch::Epoch;
pub use stream::Stream;

/// What to do about a file that is missing or cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loading {
    /// Fail, naming the file.
    Strict,
    /// List it as skipped. Training takes another item in its place; inference leaves it out.
    Lax,
}

/// How a [`Loader`] samples its dataset.
#[derive(Clone, Debug, PartialEq)]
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
}

/// One clip with its text.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// The item's number in the dataset.
    pub item: usize,
    /// `[num_frames, 3, input_res, input_res]`, normalised.
    pub frames: Vec<f32>,
    /// Token ids without padding. Training: the one caption drawn. Inference: all of the item's.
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
    tokenizer: Tokenizer,
    options: LoaderOptions,
    synthetic_frames: OnceLock<Vec<f32>>,
}

impl Loader {
    /// Starts no thread and opens no file. Options out of range are an error of each sample.
    pub fn new(dataset: Dataset, tokenizer: Tokenizer, options: LoaderOptions) -> Self {
        Self(Arc::new(Shared { dataset, tokenizer, options, synthetic_frames: OnceLock::new() }))
    }

    /// The dataset that [`Sample::item`] refers to.
    pub fn dataset(&self) -> &Dataset {
        &self.0.dataset
    }

    /// Yields one result per position, in order, working at most `ahead` positions in advance.
    ///
    /// An epoch has as many positions as the dataset has items; one past that is an error.
    pub fn stream(&self, epoch: u64, positions: Range<usize>, ahead: usize) -> Stream {
        let epoch = Epoch::new(Arc::clone(&self.0), epoch);
        let load = move |position, stop: &AtomicBool| epoch.load(position, stop);
        Stream::start(Arc::new(load), positions, self.0.options.workers, ahead)
    }
}
