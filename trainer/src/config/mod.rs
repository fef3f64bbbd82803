//! Reads a config's JSON, and the blocks that every model has.
//!
//! A [`Recipe`](crate::Recipe) reads its own keys through a [`Section`].

mod document;
mod learning_rate;
mod pipeline;
mod section;
mod storage;
mod trainer;

pub use document::Override;
pub(crate) use document::read_with_faults;
pub use learning_rate::{Curve, Decay, Ramp, RateSchedule};
pub use pipeline::PipelineConfig;
pub use section::{BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, Section};
pub use storage::StorageConfig;
pub(crate) use trainer::Monitor;
pub use trainer::TrainerConfig;
#[doc(hidden)]
pub use {
    document::{literal_path, read as read_document, refuse, remove_key},
    pipeline::{BLOCK_NAMES, MAX_DEVICES, MAX_MICRO_BATCHES, SCHEDULES, parse_bytes},
    section::{ANY_KEY, Notes, as_choice, as_count, as_list, as_text},
};
