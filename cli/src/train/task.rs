//! What the training loop needs from a model and its data.

use std::ops::Range;

use anyhow::Result;
use baton_data::Skipped;
use baton_runtime::{Batch, Model, Pipeline, TensorFile};
use serde_json::Value;
use tch::Tensor;

use crate::setup::Workload;

pub trait Task {
    fn model(&self) -> Result<Model>;

    fn training_graph(&self) -> &str;

    /// The weights that a new run does not draw at random.
    fn first_weights(&self, model: &Model) -> Result<Vec<(String, Tensor)>>;

    /// The model's weights in a checkpoint's file, or an error that lists what does not fit.
    fn weights_in(&self, model: &Model, file: &TensorFile) -> Result<Vec<(String, Tensor)>>;

    /// What the run's folder keeps so that its weights can be used later, by relative path.
    fn files(&self) -> Result<Vec<(String, Vec<u8>)>>;

    /// The size of the training set, or 0 for a task that was opened for inference.
    fn samples(&self) -> usize;

    /// The largest update of an epoch of this size, then the largest forward run, if there are any.
    fn workloads(&self, epoch_samples: usize) -> Result<Vec<Workload>>;

    /// The updates that these positions of an epoch make. They depend on those two alone, but
    /// may lack the fields that this rank's part of the pipeline does not read.
    fn updates(
        &self,
        epoch: u64,
        positions: Range<usize>,
        pipeline: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>>>>;

    /// `None` if there is no validation set.
    fn validate(&self, pipeline: &mut Pipeline) -> Result<Option<Validation>>;
}

#[derive(Default)]
pub struct Inputs {
    pub batches: Vec<Batch>,
    /// How many of the epoch's positions they cover.
    pub positions: usize,
    /// The files that could not be read on the way.
    pub skipped: Vec<Skipped>,
}

pub struct Validation {
    /// `{group: {name: figure}}`.
    pub metrics: Value,
    pub items: usize,
    pub skipped: Vec<Skipped>,
}
