//! Cuts an update into micro-batches of another size than `batch_size`, with the same loss.

use std::num::NonZeroU32;

use baton_stages::frozen_in_time::Negatives;
use baton_trainer::Job;
use baton_trainer::config::{MAX_MICRO_BATCHES, Override, PipelineConfig, Section};
use serde_json::Value;

use super::{Dialect, FrozenInTimeConfig};

pub const MICRO_BATCH_SIZE: &str = "micro_batch_size";

impl FrozenInTimeConfig {
    /// Applies the training loader's `micro_batch_size`, if it has one.
    pub(super) fn recut(&mut self, root: &Section, pipeline: &mut PipelineConfig) {
        let [loader] = &mut self.training[..] else {
            for loader in self.training.iter().filter(|it| it.micro_batch_size.is_some()) {
                let problem = "is for a single loader. Lower each `batch_size`, and raise `gradientAccumulation`";
                root.fault(&format!("{}.{MICRO_BATCH_SIZE}", loader.key), problem);
            }
            return;
        };
        let Some(rows) = loader.micro_batch_size else { return };
        if self.model.negatives == Negatives::MicroBatch {
            let run = NonZeroU32::new(loader.batch_size as u32).expect("a batch has rows");
            self.model.negatives = Negatives::RunInBatch(run);
        }
        loader.update_samples = loader.batch_size * pipeline.micro_batches;
        (loader.batch_size, pipeline.micro_batches) =
            (rows.min(loader.update_samples), loader.update_samples.div_ceil(rows));
        if pipeline.micro_batches > MAX_MICRO_BATCHES {
            let limit = format!("makes more than the limit of {MAX_MICRO_BATCHES} micro-batches");
            root.fault(&format!("{}.{MICRO_BATCH_SIZE}", loader.key), limit);
        }
    }

    /// Does what [`Task::with_batch`](baton_trainer::Task::with_batch) says. No micro-batch splits a run of
    /// negatives, since the loss would then wait for them all.
    pub fn with_batch(&self, job: &Job, samples: usize, rows: usize) -> Option<Value> {
        let [loader] = &self.training[..] else { return None };
        let is_same_batch =
            samples == loader.update_samples.min(job.pipeline.micro_batches * loader.batch_size);
        let run = match self.model.negatives {
            Negatives::RunInMicroBatch(run) => Some(run.get() as usize),
            Negatives::RunInBatch(run) if loader.micro_batch_size.is_some() => {
                Some(run.get() as usize)
            }
            Negatives::MicroBatch if is_same_batch => Some(loader.batch_size),
            _ => None,
        };
        let mut document = job.document.clone();
        let mut set = |key: &str, value: Value| Override::new(key, value).apply(&mut document).ok();
        let [batch_key, micro_batch_key] =
            ["batch_size", MICRO_BATCH_SIZE].map(|key| format!("{}.{key}", loader.key));
        if !rows.is_multiple_of(run.unwrap_or(1)) {
            return None;
        } else if is_same_batch
            && (!samples.is_multiple_of(rows)
                || self.dialect == Dialect::Original
                || run == Some(1))
        {
            set(&micro_batch_key, rows.into())?;
        } else if self.dialect == Dialect::Original {
            set(&micro_batch_key, rows.into())?;
            set(&batch_key, samples.into())?;
            job.pipeline.write_micro_batches(&mut document, 1);
        } else {
            set(&micro_batch_key, Value::Null)?;
            set(&batch_key, rows.into())?;
            run.map_or(Some(()), |run| set("loss.args.negatives", run.into()))?;
            job.pipeline.write_micro_batches(&mut document, samples / rows);
        }
        Some(document)
    }
}
