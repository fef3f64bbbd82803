//! BERT pre-training: its config, and its task for the training loop.

mod config;
mod deepspeed;
mod schedule;
mod task;
#[cfg(test)]
mod tests;
mod validation;

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::corpus::{Masked, Sampling, WordPieces};
use baton_runtime::{Batch, Model, Optimizer};
use baton_stages::bert::{self, Sequence};
pub use config::READER;
use config::{BertConfig, GENERATED, LOAD_CHECKPOINT, MODEL_FILE, PhaseConfig, TOKEN_FILE};
pub use deepspeed::deepspeed_override;
use task::BertTask;

use crate::config::{Config, Family, Outline, Tokens, Use};
use crate::fault::bad_input;
use crate::setup::{Example, Workload, scatter};
use crate::train::Task;

/// Of a batch's fields: five indices, a flag, and a share of the masks.
const INPUT_BYTES_PER_TOKEN: u64 = 48;

impl Family for BertConfig {
    fn paths(&self, purpose: Use) -> Vec<(String, PathBuf)> {
        let phases = self.phases.iter().filter(|_| purpose != Use::Evaluation);
        let sources = phases.flat_map(|phase| &phase.corpora).chain(&self.validation);
        sources.filter_map(|source| Some((source.key.clone(), source.path.clone()?))).collect()
    }

    fn open<'a>(&'a self, config: &'a Config, purpose: Use) -> Result<Box<dyn Task + 'a>> {
        Ok(Box::new(BertTask::open(config, self, purpose)?))
    }

    fn outline(&self, config: &Config, tokens: &Tokens) -> Result<Outline> {
        let (pieces, longest) = (self.pieces(config)?, self.phases[self.phases.len() - 1].length);
        if let Some(tokens) = tokens.as_ref().filter(|tokens| *tokens.end() > longest) {
            return Err(bad_input!(
                "--tokens goes up to {}, but the longest phase has {longest}",
                tokens.end()
            ));
        }
        let workloads = |trains| {
            self.phases
                .iter()
                .map(|phase| phase.workload(config, &pieces, tokens, trains))
                .collect()
        };
        Ok(Outline {
            model: self.model(&pieces)?,
            training: workloads(true),
            inference: workloads(false),
            validates: self.validation.is_some(),
            bounds_the_inputs: true,
        })
    }

    fn optimizer(&self) -> Optimizer {
        self.phases[0].engine.optimizer.clone()
    }

    fn run_samples(&self, _: &Config) -> Result<Vec<f64>> {
        let samples = |phase: &PhaseConfig| phase.schedule.steps as f64 * phase.engine.batch as f64;
        Ok(self.phases.iter().map(samples).collect())
    }

    fn harmless_keys(&self) -> Vec<String> {
        let places = [
            "mixed_seq_datasets",
            "data_path_prefix",
            "validation_data_path_prefix",
            "validation.path",
        ];
        let others = ["num_workers", "async_worker", "steps_per_print"];
        let keys = [&[TOKEN_FILE, MODEL_FILE, LOAD_CHECKPOINT][..], &places, &others].concat();
        // An earlier phase's length decides where the next begins.
        let length =
            self.phases.last().map(|last| format!("mixed_seq_training.{}.num_epochs", last.length));
        keys.into_iter().map(String::from).chain(length).collect()
    }

    fn first_checkpoint(&self) -> Option<(&str, &Path)> {
        Some((LOAD_CHECKPOINT, self.load_checkpoint.as_deref()?))
    }
}

impl BertConfig {
    fn pieces(&self, config: &Config) -> Result<WordPieces> {
        match self.vocabulary.eq_ignore_ascii_case(GENERATED) {
            true => Ok(WordPieces::generated()),
            false => {
                WordPieces::open(&self.vocabulary).map_err(|error| config.fault(TOKEN_FILE, error))
            }
        }
    }

    fn model(&self, pieces: &WordPieces) -> Result<Model> {
        let mut sizes = self.model.clone();
        sizes.vocabulary = pieces.size().next_multiple_of(8) as i64;
        Ok(bert::model(&sizes)?)
    }
}

impl PhaseConfig {
    fn sampling(&self, seed: u64) -> Sampling {
        Sampling::new(seed, self.length, self.most_masks)
    }

    /// An update, or one call of a validation.
    fn workload(
        &self,
        config: &Config,
        pieces: &WordPieces,
        tokens: &Tokens,
        trains: bool,
    ) -> Workload {
        let (sampling, rows, vocabulary) = (self.sampling(0), self.engine.rows, pieces.size());
        let usual = tokens.clone().unwrap_or(self.length..=self.length);
        let generate = move |example| {
            let sequence = |row: usize| {
                let length = match example {
                    Example::Largest => sampling.length,
                    Example::Typical(number) => {
                        usual.start() + scatter(number * rows + row, usual.clone().count())
                    }
                };
                let length = length.min(sampling.length);
                let ids: Vec<_> =
                    (0..length).map(|at| scatter(row * length + at, vocabulary) as u32).collect();
                let masks =
                    ids.iter().copied().enumerate().take(sampling.masks_in(length)).collect();
                Sequence { ids, second_start: length / 2, masks, is_random: row % 2 == 1 }
            };
            Ok(bert::batch(&(0..rows).map(sequence).collect::<Vec<_>>())?)
        };
        let (graph, micro_batches) = match trains {
            true => (bert::training_graph(self.length), self.engine.batch.div_ceil(rows)),
            false => {
                (bert::scoring_graph(self.length), config.pipeline.inference_micro_batches_per_call)
            }
        };
        let input_bytes = INPUT_BYTES_PER_TOKEN * (rows * self.length) as u64;
        Workload { graph, trains, micro_batches, rows, input_bytes, generate: Box::new(generate) }
    }

    fn micro_batches(&self, samples: &[Masked]) -> Result<Vec<Batch>> {
        let sequence = |Masked { ids, second_start, masks, is_random }| Sequence {
            ids,
            second_start,
            masks,
            is_random,
        };
        let batch = |rows: &[Masked]| {
            Ok(bert::batch(&rows.iter().cloned().map(sequence).collect::<Vec<_>>())?)
        };
        samples.chunks(self.engine.rows).map(batch).collect()
    }
}
