//! Makes a phase's micro-batches, from real sequences or from stand-ins.

use anyhow::Result;
use baton_runtime::Batch;
use baton_stages::bert::{self, Sequence};
use baton_trainer::setup::scatter;
use baton_trainer::{Example, Job, Workload};

use super::config::PhaseConfig;
use super::corpus::{Sampling, WordPieces};

/// A batch's fields have five indices, a flag, and a share of the masks for each token.
const INPUT_BYTES_PER_TOKEN: u64 = 48;

impl PhaseConfig {
    pub fn sampling(&self, seed: u64) -> Sampling {
        Sampling::new(seed, self.length, self.most_masks)
    }

    /// Describes an update, or one call of a validation.
    pub fn workload(&self, job: &Job, pieces: &WordPieces, trains: bool) -> Workload {
        let (sampling, rows, vocabulary) = (self.sampling(0), self.engine.rows, pieces.size());
        let usual = job.usual_tokens.clone().unwrap_or(self.length..=self.length);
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
                (bert::scoring_graph(self.length), job.pipeline.inference_micro_batches_per_call)
            }
        };
        let input_bytes = INPUT_BYTES_PER_TOKEN * (rows * self.length) as u64;
        let work = Workload::new(&graph, [micro_batches, rows], input_bytes, generate);
        if trains { work.of_at_most(self.engine.batch) } else { work }
    }

    pub fn micro_batches(&self, samples: &[Sequence]) -> Result<Vec<Batch>> {
        Ok(samples.chunks(self.engine.rows).map(bert::batch).collect::<Result<_, _>>()?)
    }
}
