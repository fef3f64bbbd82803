//! Joins a checked config with its recipe and its session.

mod loader;
mod recipe;

use std::any::Any;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::storage::exists;
pub use loader::JobLoader;
pub use recipe::{ConfigInput, ParsedConfig, Recipe, Use};
use serde_json::{Value, json};

use crate::bad_input;
use crate::config::{Override, PipelineConfig, TrainerConfig, refuse};
use crate::session::Session;
use crate::task::Task;

/// A job is a checked config, with the session in which it runs.
pub struct Job {
    /// The job runs here.
    pub session: Session,
    /// Messages name this file.
    pub file: PathBuf,
    /// This is the config's JSON, with the overrides applied.
    pub document: Value,
    /// This is the config's `name`, or else that of its file.
    pub name: String,
    /// All of the run's random numbers depend on this.
    pub seed: u64,
    /// A run is kept in this folder, unless its options name another.
    pub run_dir: PathBuf,
    /// This is the config's `pipeline` block.
    pub pipeline: PipelineConfig,
    /// Plans and benchmarks take text to be this long. With `None` it is the longest that the config allows.
    pub usual_tokens: Option<RangeInclusive<usize>>,
    /// These keys were accepted, and do nothing.
    pub without_effect: Vec<String>,
    /// The recipe has read this.
    pub parsed: ParsedConfig,
    recipe: Recipe,
}

impl Job {
    /// Returns what the recipe gave to [`ParsedConfig::with_model`]. The error for a config of another
    /// model says that `name` was expected.
    pub fn model<T: Any>(&self, name: &str) -> Result<&T> {
        (&*self.parsed.model as &dyn Any).downcast_ref().ok_or_else(|| self.is_not_for(name))
    }

    #[doc(hidden)]
    pub fn is_not_for(&self, name: &str) -> anyhow::Error {
        let (file, found) = (self.file.display(), self.recipe.name);
        bad_input!("this command is for {name}, and {file} describes {found}")
    }

    /// Makes an error about one key, for a fault that is found after the config was read.
    pub fn fault(&self, key: &str, what: impl Display) -> anyhow::Error {
        bad_input!("{}: `{key}`: {what}", self.file.display())
    }

    /// Opens the task, after naming every path that it needs and that does not exist.
    pub fn open(&self, purpose: Use) -> Result<Box<dyn Task + '_>> {
        self.check_paths(purpose)?;
        (self.recipe.open)(self, purpose)
    }

    #[doc(hidden)]
    pub fn check_paths(&self, purpose: Use) -> Result<()> {
        let ParsedConfig {
            training_paths: training, shared_paths: shared, first_checkpoint, ..
        } = &self.parsed;
        let mut paths = match purpose {
            Use::Plan => Vec::new(),
            Use::Evaluation => shared.clone(),
            Use::ResumedRun => [&training[..], shared].concat(),
            Use::NewRun | Use::Check => [training, shared, first_checkpoint.as_slice()].concat(),
        };
        // Two sets may have the same keys.
        paths.sort();
        paths.dedup();
        self.refuse_absent(&paths)
    }

    /// Names every one of these keys whose path does not exist.
    #[doc(hidden)]
    pub fn refuse_absent(&self, paths: &[(String, PathBuf)]) -> Result<()> {
        let fault = |(key, path): &(String, PathBuf)| {
            let (found, path) = (exists(path), path.display().to_string());
            let what = match found {
                Ok(true) => return None,
                _ if path.contains('<') && path.contains('>') => "is a placeholder",
                Ok(false) => "does not exist",
                Err(error) => return Some(format!("`{key}`: {path}: {error}")),
            };
            let is_optional =
                self.parsed.first_checkpoint.as_ref().is_some_and(|(first, _)| first == key);
            let or_none = if is_optional { ", or leave PATH empty for none" } else { "" };
            Some(format!("`{key}`: {path} {what}. Give yours with --set {key}=PATH{or_none}"))
        };
        refuse(&self.file, &Vec::from_iter(paths.iter().filter_map(fault)))
    }

    /// Returns the `trainer` block.
    pub fn trainer(&self) -> &TrainerConfig {
        &self.parsed.trainer
    }

    pub(crate) fn replicas(&self) -> usize {
        let given = self.session.machine.replicas.map(|replicas| replicas.get().into());
        given.or(self.pipeline.replicas).unwrap_or(1)
    }

    /// Makes the same job from another config, with these changes.
    pub(crate) fn with_document(&self, document: Value, overrides: Vec<Override>) -> Result<Self> {
        let mut loader = JobLoader::new(&self.session, &[self.recipe]);
        loader.overrides = overrides;
        Ok(Self {
            usual_tokens: self.usual_tokens.clone(),
            ..loader.load_document(document, &self.file)?
        })
    }

    /// Makes the same job, but reading the files that a run keeps. The document stays as it is.
    pub(crate) fn with_files_of(self, run: &Path) -> Result<Self> {
        let job =
            self.with_document(self.document.clone(), self.recipe.files_of(&self.document, run)?)?;
        Ok(Self { document: self.document, ..job })
    }

    /// Waits for the other ranks, and refuses to go on unless all were asked for the same. `command`
    /// has the arguments that must agree besides the machine's.
    #[doc(hidden)]
    pub fn join_ranks(&self, command: Value) -> Result<()> {
        let Session { ranks, machine, .. } = &self.session;
        ranks.join(self.pipeline.timeout, self.session.owns_the_process())?;
        let mut asked = json!({
            "Baton's version": env!("CARGO_PKG_VERSION"),
            "the nccl feature": cfg!(feature = "nccl"),
            "--replicas": self.replicas(),
            "--threads": machine.threads,
            "--schedule": machine.schedule.map(|schedule| format!("{schedule:?}")),
            "--device-memory": machine.device_memory,
        });
        for more in [&command, &self.document] {
            for (key, value) in more.as_object().into_iter().flatten() {
                asked[key] = value.clone();
            }
        }
        ranks.same(asked)
    }
}
