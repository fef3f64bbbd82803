//! Datasets, video decoding, tokenising and ordered prefetching.
//!
//! A [`Dataset`] lists items, each a file with its captions. A [`Loader`] turns them into plain
//! vectors of pixels and token ids. Every sample is a pure function of the seed, the epoch and its
//! position, so neither the number of workers nor a resume changes a result.
//!
//! This crate knows no tensor library, device, schedule or model.

mod binary;
mod check;
pub mod corpus;
mod dataset;
mod error;
mod fingerprint;
pub mod generative;
mod hub;
mod image;
mod jitter;
mod loader;
pub mod media;
pub mod parallel;
mod pixels;
mod random;
mod scene;
#[cfg(feature = "video")]
pub mod shapes;
pub mod storage;
mod text;
mod tokenizer;
mod transform;
#[cfg(feature = "video")]
mod video;
mod word_list;

pub use check::check_file;
pub use dataset::{Dataset, DroppedRow, Source, Split, is_json_list};
pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use hub::model_file;
pub use jitter::ColourJitter;
pub use loader::{Draw, Epoch, Loaded, Loader, LoaderOptions, Loading, Sample, Skipped, Stream};
pub use pixels::Pixels;
pub use tokenizer::{Tokenizer, TokenizerFile};
pub use transform::Transform;
