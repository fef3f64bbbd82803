//! What each kind of model gives the shared commands. A new one implements [`Family`] and
//! [`Task`], and is listed in [`READERS`].

use std::any::Any;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_runtime::{Model, Optimizer};
use serde_json::Value;
use tch::Kind;

use super::section::Section;
use super::{Config, PipelineConfig, StorageConfig, TrainerConfig};
use crate::setup::Workload;
use crate::train::Task;

pub const READERS: [Reader; 4] =
    [super::frozen::READER, crate::bert::READER, crate::gnmt::READER, crate::diffusion::READER];

/// Reads one dialect.
pub struct Reader {
    /// Of its model, for messages.
    pub name: &'static str,
    /// Top-level keys, of which any one marks a config as of this dialect.
    pub marks: &'static [&'static str],
    /// Bare configs, in reading which every key of the dialect is asked for. They give the schema.
    pub specimens: fn() -> Vec<Value>,
    /// Notes faults in the sections. It fails only with one that leaves nothing else worth reading.
    pub read: fn(Blocks) -> Result<Reading, String>,
    /// For a config and a run's folder: each key that the run's own [`Task::files`] stand in for,
    /// with the path that it is to have.
    pub run_files: fn(&Value, &Path) -> Vec<(String, PathBuf)>,
    /// Fits a training config to a use of the trained model. It drops the places of data that this
    /// does not read, since they may name a variable that is not set here.
    pub fit_for: fn(&mut Value, Inference),
}

/// What a trained model is used for.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Inference {
    Eval,
    Embed,
    Translate,
    Sample,
    /// Of latents into frames.
    Decode,
    /// For inputs that no dataset lists.
    Files,
}

/// A config's top level, and the blocks that every dialect has.
pub struct Blocks<'a, 'b> {
    pub document: &'a Value,
    pub root: &'b Section<'a>,
    /// Its `micro_batches` are the block's own. A dialect that has a key for them multiplies them.
    pub pipeline: &'b mut PipelineConfig,
    pub storage: &'b StorageConfig,
}

#[derive(Debug)]
pub struct Reading {
    pub family: Box<dyn Family>,
    pub trainer: TrainerConfig,
    /// Of matrix products, on a device that is fast at it.
    pub precision: Kind,
    /// The run's folder, if the dialect has a key for it. `trainer.save_dir` wins.
    pub run_dir: Option<PathBuf>,
}

/// What a config is opened for.
#[derive(Clone, Copy, PartialEq)]
pub enum Use {
    NewRun,
    /// Needs no first weights.
    ResumedRun,
    /// Needs the validation set alone, and is an error without one.
    Evaluation,
}

/// How long captions or sentences usually are, in tokens. `None` is the most that the config allows.
pub type Tokens = Option<RangeInclusive<usize>>;

/// A model without data or weights: all that planning and benchmarking need.
pub struct Outline {
    pub model: Model,
    /// An update of each phase.
    pub training: Vec<Workload>,
    /// The forward runs of validation, or what those would be. There is at least one.
    pub inference: Vec<Workload>,
    /// Whether a run has those forward runs.
    pub validates: bool,
    /// False if data that is not here could make a run's inputs larger.
    pub bounds_the_inputs: bool,
}

/// What a config says of its model and its data.
pub trait Family: Any + std::fmt::Debug {
    /// The keys whose files or folders must exist, with those.
    fn paths(&self, purpose: Use) -> Vec<(String, PathBuf)>;

    /// Opens the data, and reads what the model's sizes come from.
    fn open<'a>(&'a self, config: &'a Config, purpose: Use) -> Result<Box<dyn Task + 'a>>;

    fn outline(&self, config: &Config, tokens: &Tokens) -> Result<Outline>;

    /// That of the first phase, at any of its learning rates. For timing.
    fn optimizer(&self) -> Optimizer;

    /// How many samples each phase of a whole run trains on, at most.
    fn run_samples(&self, config: &Config) -> Result<Vec<f64>>;

    /// Keys and blocks that cannot change a resumed run's result, besides those of the shared blocks:
    /// they set speed, logs, places or the run's length, or act only on a new run. A name without a
    /// dot counts at any depth.
    fn harmless_keys(&self) -> Vec<String>;

    /// The key and the path of a checkpoint that a new run starts from.
    fn first_checkpoint(&self) -> Option<(&str, &Path)> {
        None
    }

    /// The config's JSON with the same batch cut into micro-batches of other sizes, where that
    /// changes only rounding and dropout.
    fn recuts(&self, _config: &Config) -> Vec<Value> {
        Vec::new()
    }
}
