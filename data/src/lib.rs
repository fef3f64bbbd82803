//! Reads datasets, decodes videos, tokenises text, and prefetches samples in order.
//!
//! A [`Dataset`] lists items, each a file with its captions. A [`Loader`] turns them into plain
//! vectors of pixels and token ids. Every sample is a pure function of the seed, the epoch and its
//! position, so neither the number of workers nor a resume changes a result.
//!
//! This crate knows no tensor library, device, schedule or model. It serves Baton's other crates, and
//! is not an interface for users' programs.

mod antialias;
mod binary;
mod check;
mod dataset;
mod error;
mod fingerprint;
pub mod frames;
mod hub;
mod image;
mod jitter;
mod loader;
mod location;
pub mod media;
mod pixels;
mod prefetch;
pub mod prepare;
pub mod random;
mod scene;
#[cfg(feature = "video")]
pub mod shapes;
pub mod storage;
pub mod text;
mod tokenizer;
mod transform;
#[cfg(feature = "video")]
mod video;
pub mod word_list;

pub use antialias::Filter;
pub use check::check_file;
pub use dataset::{Columns, Dataset, DroppedRow, Item, Source, Split, is_coco, is_json_list};
pub use error::{Error, Result};
pub use fingerprint::Fingerprint;
pub use hub::{WEIGHTS_FILES, is_hub_name, model_file, model_weights};
pub use image::Image;
pub use jitter::ColourJitter;
pub use loader::{Draw, Epoch, Loaded, Loader, LoaderOptions, Loading, Sample, Skipped};
pub use location::{Location, Member, Segment};
pub use pixels::Pixels;
pub use prefetch::{Prefetcher, Stream};
pub use scene::Scene;
pub use tokenizer::{Tokenizer, TokenizerFile, vocabulary_size};
pub use transform::{Resize, Transform};
