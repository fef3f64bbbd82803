//! What the training loop needs from a model and its data.

use std::ops::Range;

use anyhow::Result;
use baton_data::{Fingerprint, Skipped};
use baton_runtime::{Batch, Model, Pipeline, TensorFile};
use baton_stages::weights::{self, Weights};
use serde_json::Value;

use super::phase::Phase;
use crate::fault::OrBadInput;
use crate::run_folder::exhibits::Query;
use crate::setup::Workload;

/// Every rank makes the same calls, and must get the same answers.
pub trait Task {
    fn model(&self) -> Result<Model>;

    /// The weights that a new run does not draw at random.
    fn first_weights(&self, _model: &Model) -> Result<Weights> {
        Ok(Weights::new())
    }

    /// The model's weights in a checkpoint's file, or an error that lists what does not fit.
    fn weights_in(&self, model: &Model, file: &TensorFile) -> Result<Weights> {
        weights::exactly(model, file).or_bad_input()
    }

    /// What the run's folder keeps so that its weights can be used later, by relative path.
    fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        Ok(Vec::new())
    }

    /// For `baton check`, and to tell how far the data of a resume or of another rank differs.
    fn data_sizes(&self) -> Vec<(String, Value)>;

    /// Of each set that is open, by name. The best score counts for as long as that of
    /// [`VALIDATION_SET`](crate::fingerprints::VALIDATION_SET) stays the same.
    fn fingerprints(&self) -> Result<Vec<(String, Fingerprint)>>;

    /// Reads whatever opening the task has not, and fails at the first fault. For `baton check`.
    fn check(&self) -> Result<()> {
        Ok(())
    }

    /// At least one. Asked only of a task that was opened for a run.
    fn phases(&self) -> Vec<Phase>;

    /// The largest update of each phase, if it was opened for a run. Then the largest forward runs.
    fn workloads(&self) -> Result<Vec<Workload>>;

    /// How many positions the epoch has: at least one.
    fn epoch_samples(&self, epoch: Epoch) -> Result<usize>;

    /// The updates that these positions of an epoch make. They depend on those two alone, but
    /// may lack the fields that this rank's part of the pipeline does not read.
    fn updates(
        &self,
        epoch: Epoch,
        positions: Range<usize>,
        pipeline: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + '_>>;

    /// As in that phase, or for `None` as in all. Gives `None` if there is no validation set.
    fn validate(&self, phase: Option<usize>, pipeline: &mut Pipeline)
    -> Result<Option<Validation>>;

    /// What the model makes of one sample, for people to read. The run is at this position.
    fn example(&self, _at: Epoch, _position: usize, _: &mut Pipeline) -> Result<Option<String>> {
        Ok(None)
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Epoch {
    pub phase: usize,
    /// Within the phase, from 0.
    pub number: u64,
}

#[derive(Default)]
pub struct Inputs {
    pub batches: Vec<Batch>,
    /// How many of the epoch's positions they cover.
    pub positions: usize,
    /// The files that could not be read on the way.
    pub skipped: Vec<Skipped>,
}

#[derive(Default)]
pub struct Validation {
    /// `{group: {name: figure}}`. Each group's first is its headline.
    pub metrics: Value,
    pub items: usize,
    pub skipped: Vec<Skipped>,
    /// For a model that finds clips.
    pub queries: Vec<Query>,
}
