//! What the shared commands ask of a GNMT config.

use std::path::PathBuf;

use anyhow::Result;
use baton_data::parallel::MARKS;
use baton_data::storage;
use baton_runtime::Optimizer;
use baton_stages::gnmt;
use tracing::warn;

use super::blueprint::{Blueprint, Shapes};
use super::config::{GnmtConfig, Mode, Source, Vocabularies};
use super::task::GnmtTask;
use crate::config::{Config, Family, Outline, Tokens, Use};
use crate::console::count;
use crate::fault::bad_input;
use crate::train::Task;

/// Data may move; its size is compared instead.
const HARMLESS: [&str; 14] = [
    "data_root",
    "source_file",
    "target_file",
    "src_vocab_file",
    "tgt_vocab_file",
    "logdir",
    "dtype",
    "num_epochs",
    "eval_steps",
    "save_checkpoint_steps",
    "print_loss_steps",
    "print_samples_steps",
    "eval_params.batch_size_per_gpu",
    "infer_params",
];

impl GnmtConfig {
    /// The keys of the vocabularies, with their files.
    pub fn vocabulary_files(&self) -> Vec<(String, PathBuf)> {
        match &self.vocabularies {
            Vocabularies::Files { files, .. } => files.to_vec(),
            Vocabularies::Reversal(_) => Vec::new(),
        }
    }
}

impl Family for GnmtConfig {
    fn paths(&self, purpose: Use) -> Vec<(String, PathBuf)> {
        let training = (purpose != Use::Evaluation).then_some(&self.training);
        let texts = training.into_iter().chain(&self.validation).flat_map(|mode| mode.data.files());
        texts.cloned().chain(self.vocabulary_files()).collect()
    }

    fn open<'a>(&'a self, config: &'a Config, purpose: Use) -> Result<Box<dyn Task + 'a>> {
        Ok(Box::new(GnmtTask::open(config, self, purpose)?))
    }

    fn outline(&self, config: &Config, tokens: &Tokens) -> Result<Outline> {
        let mut absent = None;
        for (_, path) in self.vocabulary_files() {
            absent = absent.or((!storage::exists(&path)?).then_some(path));
        }
        let blueprint = match &absent {
            None => Blueprint::open(config, self)?.0,
            Some(path) => {
                let (path, ids) = (path.display(), count(self.model.decoder.vocabulary));
                warn!("{path} does not exist, so both vocabularies count as {ids} ids");
                Blueprint { sizes: self.model.clone() }
            }
        };
        let most = self.training.data.max_length;
        if let Some(tokens) = tokens.as_ref().filter(|tokens| *tokens.end() > most) {
            let given = tokens.end();
            return Err(bad_input!("--tokens goes up to {given}, but `max_length` is {most}"));
        }
        let workload = |graph, mode: &Mode, micro_batches| {
            let longest = mode.data.max_length - MARKS;
            let pieces = |tokens: &usize| tokens.saturating_sub(MARKS).min(longest);
            let usual = match (tokens, &mode.data.source) {
                (Some(tokens), _) => pieces(tokens.start())..=pieces(tokens.end()),
                (None, Some(Source::Reversal(reversal))) => reversal.lengths.clone(),
                (None, _) => longest..=longest,
            };
            let (longest, usual) = ([longest; 2], [usual.clone(), usual]);
            vec![
                blueprint
                    .workload(graph, Shapes { micro_batches, rows: mode.rows, longest, usual }),
            ]
        };
        let (pipeline, scored) =
            (&config.pipeline, self.validation.as_ref().unwrap_or(&self.training));
        Ok(Outline {
            model: blueprint.model()?,
            training: workload(gnmt::TRAIN, &self.training, pipeline.micro_batches),
            inference: workload(gnmt::SCORE, scored, pipeline.inference_micro_batches_per_call),
            validates: self.validation.is_some(),
            bounds_the_inputs: absent.is_none(),
        })
    }

    fn optimizer(&self) -> Optimizer {
        self.optimizer.clone()
    }

    fn run_samples(&self, config: &Config) -> Result<Vec<f64>> {
        let batch = (self.training.rows * config.pipeline.micro_batches) as f64;
        let by_steps = self.max_steps.map_or(f64::INFINITY, |steps| steps as f64 * batch);
        let Some(epochs) = self.epochs else { return Ok(vec![by_steps]) };
        let task = GnmtTask::open(config, self, Use::NewRun);
        let pairs =
            task.map_err(|error| bad_input!("{error}\nOr give --samples"))?.training_pairs();
        Ok(vec![by_steps.min(pairs as f64 * epochs as f64)])
    }

    fn harmless_keys(&self) -> Vec<String> {
        HARMLESS
            .into_iter()
            .chain((!self.schedule.spans_the_run).then_some("max_steps"))
            .map(String::from)
            .collect()
    }
}
