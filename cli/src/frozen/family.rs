//! What the shared commands ask of a FrozenInTime config.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Dataset;
use baton_runtime::Optimizer;
use baton_stages::frozen::Negatives;
use serde_json::Value;
use tracing::warn;

use super::{Blueprint, FrozenTask};
use crate::config::frozen::{FrozenConfig, LOAD_CHECKPOINT, TEXT_MODEL};
use crate::config::{Config, Dialect, Family, Outline, Override, Tokens, Use, remove_key};
use crate::fault::bad_input;
use crate::train::Task;

/// How many micro-batch sizes are tried on each side of the config's.
const NEIGHBOURING_SIZES: usize = 2;

/// Data may move; its fingerprint is compared instead.
const HARMLESS: [&str; 11] = [
    "arch.precision",
    LOAD_CHECKPOINT,
    "arch.args.load_temporal_fix",
    "arch.args.video_params.pretrained",
    "arch.args.video_params.weights",
    "arch.args.text_params.pretrained",
    TEXT_MODEL,
    "val_batch_size",
    "num_workers",
    "data_dir",
    "metadata_dir",
];

impl Family for FrozenConfig {
    fn paths(&self, purpose: Use) -> Vec<(String, PathBuf)> {
        let loaders = self.loaders().skip(usize::from(purpose == Use::Evaluation));
        loaders.flat_map(|loader| loader.folders.clone()).collect()
    }

    fn open<'a>(&'a self, config: &'a Config, purpose: Use) -> Result<Box<dyn Task + 'a>> {
        Ok(Box::new(match purpose {
            Use::Evaluation => FrozenTask::for_inference(config, usize::MAX)?,
            Use::NewRun | Use::ResumedRun => FrozenTask::open(config)?,
        }))
    }

    fn outline(&self, config: &Config, tokens: &Tokens) -> Result<Outline> {
        Blueprint::open(config)?.outline(tokens)
    }

    fn optimizer(&self) -> Optimizer {
        self.optimizer.adamw()
    }

    fn run_samples(&self, config: &Config) -> Result<Vec<f64>> {
        let (loader, most) = (&self.training, self.max_samples_per_epoch);
        let per_epoch = match Dataset::open(&loader.source, loader.split) {
            Ok(dataset) => loader.subsampled(dataset, config.seed).len().min(most),
            Err(error) if most == usize::MAX => {
                return Err(bad_input!("{error}\nOr give --samples"));
            }
            Err(_) => {
                warn!(
                    "the training set cannot be read, so an epoch counts as `max_samples_per_epoch`"
                );
                most
            }
        };
        Ok(vec![per_epoch as f64 * self.epochs as f64])
    }

    fn harmless_keys(&self) -> Vec<String> {
        let epochs = (!self.optimizer.spans_the_run()).then_some("trainer.epochs");
        let own_block = self.inference.iter().filter(|loader| loader.key != self.training.key);
        let batch = own_block.map(|loader| format!("{}.batch_size", loader.key));
        HARMLESS.into_iter().chain(epochs).map(String::from).chain(batch).collect()
    }

    fn first_checkpoint(&self) -> Option<(&str, &Path)> {
        Some((LOAD_CHECKPOINT, self.load_checkpoint.as_deref()?))
    }

    /// The size of a micro-batch leaves the loss alone unless it decides the negatives.
    /// In the original dialect it is `n_gpu` that cuts a batch.
    fn recuts(&self, config: &Config) -> Vec<Value> {
        if self.model.negatives == Negatives::MicroBatch || self.dialect == Dialect::Original {
            return Vec::new();
        }
        let rows = self.training.batch_size;
        let batch = rows * config.pipeline.micro_batches;
        let run = match self.model.negatives {
            Negatives::RunInMicroBatch(run) => run.get() as usize,
            _ => 1,
        };
        let divides = |size: &usize| batch.is_multiple_of(*size) && size.is_multiple_of(run);
        let smaller = (rows.div_ceil(4)..rows).rev().filter(divides).take(NEIGHBOURING_SIZES);
        let larger = (rows + 1..=4 * rows).filter(divides).take(NEIGHBOURING_SIZES);
        let with_rows = |rows: usize| {
            let mut document = config.document.clone();
            let key = format!("{}.batch_size", self.training.key);
            Override::new(&key, rows.into()).apply(&mut document).ok()?;
            let block = &mut document[config.pipeline.block];
            remove_key(block, "replication_factor");
            remove_key(&mut block["training"], "replication_factor");
            block["training"]["gradientAccumulation"] = (batch / rows).into();
            Some(document)
        };
        smaller.chain(larger).filter_map(with_rows).collect()
    }
}
