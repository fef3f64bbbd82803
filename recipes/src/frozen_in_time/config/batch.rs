//! Rewrites a config for another cut or size of its batch, for `tune` to try.

use baton_stages::frozen_in_time::Negatives;
use baton_trainer::Job;
use baton_trainer::config::Override;
use serde_json::Value;

use super::{Dialect, FrozenInTimeConfig};

impl FrozenInTimeConfig {
    /// There is no such config if it would split a run of negatives, or in the original dialect, where
    /// `n_gpu` cuts a batch.
    pub fn with_batch(&self, job: &Job, micro_batches: usize, rows: usize) -> Option<Value> {
        let own_rows = self.training.batch_size;
        let is_same_batch = micro_batches * rows == job.pipeline.micro_batches * own_rows;
        let run = match self.model.negatives {
            Negatives::RunInMicroBatch(run) => Some(run.get() as usize),
            Negatives::MicroBatch if is_same_batch => Some(own_rows),
            _ => None,
        };
        if self.dialect == Dialect::Original || !rows.is_multiple_of(run.unwrap_or(1)) {
            return None;
        }
        let mut document = job.document.clone();
        let key = format!("{}.batch_size", self.training.key);
        Override::new(&key, rows.into()).apply(&mut document).ok()?;
        if let Some(run) = run {
            Override::new("loss.args.negatives", run.into()).apply(&mut document).ok()?;
        }
        job.pipeline.write_micro_batches(&mut document, micro_batches);
        Some(document)
    }
}
