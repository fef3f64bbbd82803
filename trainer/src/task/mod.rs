//! Says what the trainer needs from a model and its data.

mod phase;
mod workload;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use baton_data::Skipped;
use baton_runtime::{Batch, Model, Pipeline, TensorFile, UpdateReport};
use baton_stages::weights::{self, Unread};
pub use phase::Phase;
use serde_json::Value;
pub use workload::{Example, Workload};

use crate::error::OrBadInput;

/// A task is a model with its data. Every rank makes the same calls, and must get the same answers.
pub trait Task {
    /// Builds the model, and describes how it is trained.
    fn spec(&self) -> Result<TaskSpec>;

    /// Yields an epoch's updates from the sample at position `from` on. For a resume to be exact, they
    /// depend on those two alone. They may lack the fields that this rank's layers do not
    /// [read](Pipeline::reads).
    fn updates(&self, epoch: Epoch, from: usize, pipeline: &Pipeline) -> Result<Updates<'_>>;

    /// Yields a whole epoch's updates as [`Self::updates`] would, if that can be done with no pipeline.
    /// [`bench_loader`](crate::bench_loader()) then builds none.
    fn updates_without_pipeline(&self, _epoch: Epoch) -> Result<Option<Updates<'_>>> {
        Ok(None)
    }

    /// Says in a sentence how to load faster. A run shows it when its devices wait for data.
    fn loading_advice(&self) -> String {
        "`baton bench --loader` times the loader alone".to_owned()
    }

    /// Scores the model as that phase does, or as all do for `None`. It returns `None` if there is no
    /// validation set.
    fn validate(&self, _phase: Option<usize>, _: &mut Pipeline) -> Result<Option<Validation>> {
        Ok(None)
    }

    /// Identifies the data, so that a resume and other ranks can tell whether theirs differs.
    fn data(&self) -> Result<DataSummary> {
        Ok(DataSummary::default())
    }

    /// Finds the model's weights in a checkpoint's `file`. Without a file, it finds those that a new run
    /// does not draw at random. Each rank then reads only its own.
    fn find_weights(&self, model: &Model, file: Option<&TensorFile>) -> Result<Unread> {
        file.map_or(Ok(Unread::default()), |file| weights::find_exactly(model, file).or_bad_input())
    }

    /// Returns the config whose first phase has updates of this many `samples`, in micro-batches of up to
    /// this many `rows`, for [`tune`](crate::tune()) to try. If the samples stay the same, so must the
    /// loss, but for rounding and dropout. It returns `None` where that cannot be.
    fn with_batch(&self, _samples: usize, _rows: usize) -> Option<Value> {
        None
    }

    /// Returns further figures for an update's line in the log, each with its key.
    fn figures(&self, _: &UpdateReport) -> Vec<(&'static str, f64)> {
        Vec::new()
    }

    /// Hears of each update when it has ended. An error ends the run, with a checkpoint.
    #[doc(hidden)]
    fn observe(&self, _: &UpdateReport) -> Result<()> {
        Ok(())
    }

    /// Shows what the model makes of the sample at this position, for people to read.
    fn example(&self, _position: usize, _: &mut Pipeline) -> Result<Option<String>> {
        Ok(None)
    }
}

/// Holds all that planning needs: a model, and the shapes of the work that it does.
#[non_exhaustive]
pub struct TaskSpec {
    /// The model has no weights yet.
    pub model: Model,
    /// A run goes through these in order. An evaluation does not use them.
    pub phases: Vec<Phase>,
    /// These are the largest forward runs of validation.
    pub inference: Vec<Workload>,
    /// Set it to false if a run has no validation set, and `inference` only serves a benchmark.
    pub validates: bool,
}

impl TaskSpec {
    /// Describes a task that does not validate.
    pub fn new(model: Model, phases: Vec<Phase>) -> Self {
        Self { model, phases, inference: Vec::new(), validates: true }
    }

    /// Lists an update of each phase, and then the forward runs of validation.
    pub(crate) fn workloads(&self) -> Result<Vec<Workload>> {
        let names = BTreeSet::from_iter(self.phases.iter().map(|phase| &phase.name));
        ensure!(!names.is_empty(), "the task has no phase to train");
        ensure!(
            names.len() == self.phases.len(),
            "each of the task's phases needs a name of its own"
        );
        let inference = self.inference.iter().filter(|_| self.validates);
        let all =
            Vec::from_iter(self.phases.iter().map(|phase| &phase.update).chain(inference).cloned());
        ensure!(
            all.iter().all(|work| work.samples() > 0),
            "one of the task's workloads has no rows"
        );
        Ok(all)
    }
}

/// Identifies a task's data. Each entry has a name, by which messages refer to it.
#[derive(Default)]
#[non_exhaustive]
pub struct DataSummary {
    /// A message quotes these sizes where they differ.
    pub sizes: Vec<(String, usize)>,
    /// These are hashes of the training data's contents.
    pub fingerprints: Vec<(String, String)>,
    /// This hashes the validation set and its scoring. The best score counts until it changes.
    pub validation_fingerprint: Option<String>,
    /// The run's folder keeps these files, such as a tokenizer. Each name is a relative path in that
    /// folder, under `text/`.
    pub files: Vec<(String, Vec<u8>)>,
}

/// Names one pass over a phase's data.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Epoch {
    /// This is an index into [`TaskSpec::phases`].
    pub phase: usize,
    /// It counts from 0 within the phase.
    pub number: u64,
}

/// Holds the rest of an epoch.
pub struct Updates<'a> {
    pub(crate) epoch_samples: usize,
    pub(crate) inputs: Box<dyn Iterator<Item = Result<Inputs>> + 'a>,
}

impl<'a> Updates<'a> {
    /// Makes the rest of an epoch that has `epoch_samples` positions in all. The `inputs` must cover
    /// that rest.
    pub fn new(epoch_samples: usize, inputs: impl Iterator<Item = Result<Inputs>> + 'a) -> Self {
        Self { epoch_samples, inputs: Box::new(inputs) }
    }
}

/// Holds the inputs of one update.
#[derive(Default)]
#[non_exhaustive]
pub struct Inputs {
    /// These are its micro-batches.
    pub batches: Vec<Batch>,
    /// They cover this many of the epoch's positions.
    pub positions: usize,
    /// These files could not be read on the way.
    #[doc(hidden)]
    pub skipped: Vec<Skipped>,
}

impl Inputs {
    /// Makes inputs in which each row of the micro-batches is one position.
    pub fn new(batches: Vec<Batch>) -> Self {
        Self { positions: batches.iter().map(Batch::rows).sum(), batches, skipped: Vec::new() }
    }
}

/// Holds the result of a validation.
#[non_exhaustive]
pub struct Validation {
    /// It has the form `{group: {name: figure}}`. Each group's first figure is its headline.
    pub metrics: Value,
    /// This many items were scored.
    pub items: usize,
    /// These files could not be read.
    #[doc(hidden)]
    pub skipped: Vec<Skipped>,
    /// The run's folder keeps this object, for the model's own section of the report.
    #[doc(hidden)]
    pub details: Option<Value>,
}

impl Validation {
    /// Takes the `metrics` of so many `items`.
    pub fn new(metrics: Value, items: usize) -> Self {
        Self { metrics, items, skipped: Vec::new(), details: None }
    }
}
