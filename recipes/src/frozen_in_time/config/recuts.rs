//! Cuts a config's batch into micro-batches of other sizes, for `tune` to try.

use baton_stages::frozen_in_time::Negatives;
use baton_trainer::Job;
use baton_trainer::config::{Override, remove_key};
use serde_json::Value;

use super::{Dialect, FrozenInTimeConfig};

/// This many micro-batch sizes are tried on each side of the config's.
const NEIGHBOURING_SIZES: usize = 2;

impl FrozenInTimeConfig {
    /// Returns configs with other sizes of micro-batch. There are none if that size decides the
    /// negatives, and so the loss, or in the original dialect, where `n_gpu` cuts a batch.
    pub fn recuts(&self, job: &Job) -> Vec<Value> {
        if self.model.negatives == Negatives::MicroBatch || self.dialect == Dialect::Original {
            return Vec::new();
        }
        let rows = self.training.batch_size;
        let batch = rows * job.pipeline.micro_batches;
        let run = match self.model.negatives {
            Negatives::RunInMicroBatch(run) => run.get() as usize,
            _ => 1,
        };
        let divides = |size: &usize| batch.is_multiple_of(*size) && size.is_multiple_of(run);
        let smaller = (rows.div_ceil(4)..rows).rev().filter(divides).take(NEIGHBOURING_SIZES);
        let larger = (rows + 1..=4 * rows).filter(divides).take(NEIGHBOURING_SIZES);
        let with_rows = |rows: usize| {
            let mut document = job.document.clone();
            let key = format!("{}.batch_size", self.training.key);
            Override::new(&key, rows.into()).apply(&mut document).ok()?;
            let block = &mut document[job.pipeline.block];
            remove_key(block, "replication_factor");
            remove_key(&mut block["training"], "replication_factor");
            block["training"]["gradientAccumulation"] = (batch / rows).into();
            Some(document)
        };
        smaller.chain(larger).filter_map(with_rows).collect()
    }
}
