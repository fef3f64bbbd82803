//! Says how one model's configs are read.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Debug;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;
use tch::Kind;

use super::Job;
use crate::config::{
    Notes, Override, PipelineConfig, Section, StorageConfig, TrainerConfig, literal_path,
};
use crate::run_folder;
use crate::task::Task;
type Read = fn(ConfigInput) -> Result<ParsedConfig, String>;
type Open = fn(&Job, Use) -> Result<Box<dyn Task + '_>>;

/// A recipe knows one model's configs, and opens its [`Task`].
#[derive(Clone, Copy)]
pub struct Recipe {
    /// Messages call the model by this name.
    pub name: &'static str,
    /// Any one of these top-level keys marks a config as this recipe's.
    pub marks: &'static [&'static str],
    /// Messages refer to this page for the config's keys.
    pub manual: &'static str,
    /// Lists the keys of a config that a run's own [files](crate::DataSummary::files) stand in for, each
    /// with its path in the run's folder. With those, a resume needs no hub and no other folder.
    pub kept_files: fn(&Value, &Path) -> Vec<(String, PathBuf)>,
    read: Read,
    pub(super) open: Open,
}

impl Recipe {
    /// Makes a recipe. `read` notes faults in the config's sections, and fails only with one that
    /// leaves nothing else worth reading. `open` opens the data that a [`Use`] needs.
    pub const fn new(
        name: &'static str,
        marks: &'static [&'static str],
        read: Read,
        open: Open,
    ) -> Self {
        Self { name, marks, manual: "Its manual", kept_files: |_, _| Vec::new(), read, open }
    }

    #[doc(hidden)]
    pub fn reads(&self, document: &Value) -> bool {
        self.marks.iter().any(|key| document.get(key).is_some())
    }

    /// Returns all that a document says, which may be used only if the `notes` have no fault.
    #[doc(hidden)]
    pub fn parse(&self, document: &Value, notes: &RefCell<Notes>) -> Result<Parts, String> {
        let root = Section::root(document, notes);
        // Only editors use this key.
        root.text("$schema");
        let name = root.text("name");
        let (mut pipeline, storage) = (PipelineConfig::read(&root), StorageConfig::read(&root));
        let seed = root.count("seed", 0..=usize::MAX).or(pipeline.random_seed).unwrap_or(0) as u64;
        let input =
            ConfigInput { document, root: &root, pipeline: &mut pipeline, storage: &storage };
        let parsed = (self.read)(input)?;
        Ok(Parts { name, seed, pipeline, storage, parsed })
    }

    /// Returns the changes with which a config reads the files that a run keeps.
    pub(crate) fn files_of(&self, document: &Value, run: &Path) -> Result<Vec<Override>> {
        let change = |(key, path): (String, PathBuf)| {
            Some(Override::new(&key, literal_path(&path).ok()?.into()))
        };
        let files = (self.kept_files)(document, &run_folder::with_text(run)?);
        Ok(files.into_iter().filter_map(change).collect())
    }
}

/// A recipe reads its keys from this. The trainer has read `name`, `seed`, `pipeline`, `s3` and `gcp`.
#[non_exhaustive]
pub struct ConfigInput<'a, 'b> {
    /// This is the whole config.
    pub document: &'a Value,
    /// This is its top level, in which every key that nothing reads is a fault.
    pub root: &'b Section<'a>,
    /// A dialect that has a key of its own for the micro-batches multiplies this block's.
    pub pipeline: &'b mut PipelineConfig,
    /// It finds the paths that lie in buckets.
    pub storage: &'b StorageConfig,
}

/// Holds what a recipe has read.
#[derive(Debug)]
pub struct ParsedConfig {
    /// Matrix products use this type, on a device that is fast at it.
    pub precision: Kind,
    /// This is the run's folder, if the dialect has a key for it. `trainer.save_dir` wins.
    pub run_dir: Option<PathBuf>,
    /// Training needs the files or folders that these keys name.
    pub training_paths: Vec<(String, PathBuf)>,
    /// Training and evaluation both need these.
    pub shared_paths: Vec<(String, PathBuf)>,
    /// This key names a checkpoint that a new run starts from.
    pub first_checkpoint: Option<(String, PathBuf)>,
    /// A resume warns of every change to the config but in these keys and blocks. They set speed, logs,
    /// places or the run's length, or act only on a new run. A name without a dot counts at any depth.
    pub keys_safe_to_change: Vec<String>,
    /// The error for a model with nothing to train names this key.
    pub freeze_key: &'static str,
    pub(super) trainer: TrainerConfig,
    pub(super) model: Box<dyn ModelConfig>,
}

pub(super) trait ModelConfig: Any + Debug {}

impl<T: Any + Debug> ModelConfig for T {}

impl ParsedConfig {
    /// Starts from the `trainer` block, for a model that computes in f32.
    pub fn new(trainer: TrainerConfig) -> Self {
        Self {
            precision: Kind::Float,
            run_dir: None,
            training_paths: Vec::new(),
            shared_paths: Vec::new(),
            first_checkpoint: None,
            keys_safe_to_change: Vec::new(),
            freeze_key: "freeze",
            trainer,
            model: Box::new(()),
        }
    }

    /// Adds the recipe's own settings, which [`Job::model`] gives back.
    pub fn with_model(self, model: impl Any + Debug) -> Self {
        Self { model: Box::new(model), ..self }
    }
}

/// Says what a task is opened for.
#[derive(Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Use {
    /// A new run needs all of its data, and its first weights.
    NewRun,
    /// A resumed run needs no first weights.
    ResumedRun,
    /// An evaluation needs the validation set alone, and is an error without one.
    Evaluation,
    /// A plan needs no data. Only [`Task::spec`] is asked, and describes a run on full-sized sets.
    Plan,
    /// A check opens all that a new run does, and also reads whatever a run would read later.
    Check,
}

#[doc(hidden)]
#[derive(Debug)]
pub struct Parts {
    pub(super) name: Option<String>,
    pub(super) seed: u64,
    pub(super) pipeline: PipelineConfig,
    pub(super) storage: StorageConfig,
    pub parsed: ParsedConfig,
}
