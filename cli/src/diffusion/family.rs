//! What the shared commands ask of a diffusion config.

use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{Batch, Optimizer, Pipeline};
use baton_stages::diffusion::{PREDICT, TRAIN};
use baton_stages::weights;
use serde_json::{Value, json};
use tracing::info;

use super::config::{AUTO_ENCODER, DiffusionConfig, HeldOut, Source, TRANSFORMER};
use super::network::values;
use super::task::DiffusionTask;
use crate::args::MachineArguments;
use crate::config::{Config, Family, Outline, Tokens, Use, remove_key};
use crate::fault::{OrBadInput, bad_input};
use crate::inference::trained::{Trained, on_devices};
use crate::setup::{Example, Workload, scatter};
use crate::train::Task;

/// Data may move; its size is compared instead. The number of micro-batches is compared too.
const HARMLESS: [&str; 12] = [
    "fs_type",
    "data_root_directory",
    "held_out_directory",
    "workers_per_node",
    "queue_depth",
    "dist_manager",
    "checkpoints",
    "ckpt_freq",
    "log_freq",
    "precision",
    "sample",
    "embed",
];

impl Family for DiffusionConfig {
    fn paths(&self, purpose: Use) -> Vec<(String, PathBuf)> {
        let mut paths = Vec::new();
        if let Some(HeldOut::Folder(folder)) = &self.loader.held_out {
            paths.push((self.loader_key("held_out_directory"), folder.clone()));
        }
        let takes_held_out = matches!(self.loader.held_out, Some(HeldOut::Examples(_)));
        if let (Source::Folder(folder), true) =
            (&self.loader.source, purpose != Use::Evaluation || takes_held_out)
        {
            paths.push((self.loader_key("data_root_directory"), folder.clone()));
        }
        paths
    }

    fn open<'a>(&'a self, config: &'a Config, purpose: Use) -> Result<Box<dyn Task + 'a>> {
        self.announce_backend();
        Ok(Box::new(DiffusionTask::open(config, self, purpose)?))
    }

    fn outline(&self, config: &Config, tokens: &Tokens) -> Result<Outline> {
        self.announce_backend();
        Ok(Outline {
            model: self.network.model()?,
            training: vec![self.update(config, tokens)],
            inference: vec![self.scoring(config, tokens, usize::MAX)],
            validates: self.loader.held_out.is_some(),
            bounds_the_inputs: true,
        })
    }

    fn optimizer(&self) -> Optimizer {
        let mut adam = Optimizer::adamw(self.training.learning_rate);
        adam.weight_decay = 0.0;
        adam
    }

    fn run_samples(&self, _: &Config) -> Result<Vec<f64>> {
        Ok(vec![self.training.steps as f64 * self.loader.batch_size as f64])
    }

    fn harmless_keys(&self) -> Vec<String> {
        let other = if self.section == AUTO_ENCODER { TRANSFORMER } else { AUTO_ENCODER };
        let length = (self.training.decay == 0).then_some("total_steps");
        HARMLESS.into_iter().chain([other]).chain(length).map(String::from).collect()
    }

    /// Half and twice as many micro-batches.
    fn recuts(&self, config: &Config) -> Vec<Value> {
        let with_parts = |parts: usize| {
            let mut document = config.document.clone();
            if let Some(block) = document.get_mut(config.pipeline.block) {
                for key in ["gradientAccumulation", "replication_factor"] {
                    remove_key(block, key);
                    block.get_mut("training").into_iter().for_each(|inner| remove_key(inner, key));
                }
            }
            let mesh = &mut document[self.section]["dist_manager"]["mesh_shape"];
            let depth = mesh[1].as_u64().or(config.pipeline.device_count.map(|count| count as u64));
            *mesh = json!([parts, depth?, 1]);
            Some(document)
        };
        let parts = config.pipeline.micro_batches;
        let fits = |parts: &usize| (1..=self.loader.batch_size.min(4096)).contains(parts);
        [parts / 2, 2 * parts].into_iter().filter(fits).filter_map(with_parts).collect()
    }
}

impl DiffusionConfig {
    pub fn loader_key(&self, key: &str) -> String {
        format!("{}.data_loader.{key}", self.section)
    }

    /// Of the largest micro-batch.
    pub fn rows(&self, config: &Config) -> usize {
        self.loader.batch_size.div_ceil(config.pipeline.micro_batches)
    }

    pub fn update(&self, config: &Config, tokens: &Tokens) -> Workload {
        self.workload(TRAIN, config.pipeline.micro_batches, self.rows(config), tokens)
    }

    /// One call's micro-batches, of no more than `examples`.
    pub fn scoring(&self, config: &Config, tokens: &Tokens, examples: usize) -> Workload {
        let (rows, per_call) =
            (self.rows(config).min(examples), config.pipeline.inference_micro_batches_per_call);
        self.workload(PREDICT, per_call.min(examples.div_ceil(rows)), rows, tokens)
    }

    fn workload(
        &self,
        graph: &str,
        micro_batches: usize,
        rows: usize,
        tokens: &Tokens,
    ) -> Workload {
        let (network, tokens) = (self.network, tokens.clone());
        let generate = move |example| {
            let stand_in = |row: usize| match (example, &tokens) {
                (Example::Typical(number), Some(usual)) => {
                    let number = number * rows + row;
                    network.stand_in(number, usual.start() + scatter(number, usual.size_hint().0))
                }
                _ => network.stand_in(row, usize::MAX),
            };
            let examples = (0..rows).map(stand_in).collect::<Result<Vec<_>>>()?;
            network.batch(&examples, &examples)
        };
        // The clean values, the noisy ones and the noise.
        let values = 3 * rows * values(&network.shape());
        Workload {
            trains: graph == TRAIN,
            ..forward_workload(graph, micro_batches, rows, values, generate)
        }
    }

    pub fn announce_backend(&self) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        if self.asks_for_a_tpu {
            ONCE.call_once(|| {
                info!("`backend` is \"tpu\", which libtorch lacks, so this runs on the accelerator present");
            });
        }
    }

    /// The trained model, ready for a forward run.
    pub fn pipeline(
        &self,
        trained: &Trained,
        machine: &MachineArguments,
        work: Workload,
    ) -> Result<Pipeline> {
        self.announce_backend();
        let Some(file) = &trained.weights else {
            let run = trained.config.run_dir.display();
            return Err(bad_input!(
                "{run} has no checkpoint. Train first, or give one with --checkpoint"
            ));
        };
        let mut model = self.network.model()?;
        model.skip_initialisation();
        let weights = weights::exactly(&model, file).or_bad_input()?;
        on_devices(&trained.config, machine, model, vec![work], weights)
    }
}

/// `values` are the f32 inputs of one micro-batch.
pub fn forward_workload(
    graph: &str,
    micro_batches: usize,
    rows: usize,
    values: usize,
    generate: impl Fn(Example) -> Result<Batch> + 'static,
) -> Workload {
    Workload {
        graph: graph.to_owned(),
        trains: false,
        micro_batches,
        rows,
        input_bytes: 4 * values as u64,
        generate: Box::new(generate),
    }
}
