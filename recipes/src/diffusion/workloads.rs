//! Describes the work of either model by its shapes, and puts a trained one on the devices.

use anyhow::Result;
use baton_runtime::Pipeline;
use baton_stages::diffusion::{PREDICT, TRAIN};
use baton_stages::weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::setup::scatter;
use baton_trainer::trained::{Trained, on_devices};
use baton_trainer::{Example, Job, Workload, bad_input};
use serde_json::{Value, json};
use tracing::info;

use super::config::DiffusionConfig;
use super::network::values;

impl DiffusionConfig {
    /// Returns the config with that batch, if its even cut gives micro-batches of up to `rows`.
    pub fn with_batch(&self, job: &Job, samples: usize, rows: usize) -> Option<Value> {
        let (micro_batches, mut document) = (samples.div_ceil(rows), job.document.clone());
        job.pipeline.write_micro_batches(&mut document, 1);
        let section = &mut document[self.section];
        let mesh = &mut section["dist_manager"]["mesh_shape"];
        let depth = mesh[1].as_u64().or(job.pipeline.device_count.map(|count| count as u64));
        *mesh = json!([micro_batches, depth.unwrap_or(1), 1]);
        section["data_loader"]["batch_size"] = samples.into();
        (samples.div_ceil(micro_batches) == rows).then_some(document)
    }

    pub fn loader_key(&self, key: &str) -> String {
        format!("{}.data_loader.{key}", self.section)
    }

    /// Returns the rows of the largest micro-batch.
    pub fn rows(&self, job: &Job) -> usize {
        self.loader.batch_size.div_ceil(job.pipeline.micro_batches)
    }

    pub fn update(&self, job: &Job) -> Workload {
        self.workload(TRAIN, job.pipeline.micro_batches, self.rows(job), job)
            .of_at_most(self.loader.batch_size)
    }

    /// Describes the micro-batches of one scoring call, for a set of this many `examples`.
    pub fn scoring(&self, job: &Job, examples: usize) -> Workload {
        let (rows, per_call) =
            (self.rows(job).min(examples), job.pipeline.inference_micro_batches_per_call);
        self.workload(PREDICT, per_call.min(examples.div_ceil(rows)), rows, job)
    }

    fn workload(&self, graph: &str, micro_batches: usize, rows: usize, job: &Job) -> Workload {
        let (network, tokens) = (self.network, job.usual_tokens.clone());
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
        // A batch has the clean values, the noisy ones and the noise.
        let values = 3 * rows * values(&network.shape());
        Workload::new(graph, [micro_batches, rows], 4 * values as u64, generate)
    }

    pub fn announce_backend(&self) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        if self.asks_for_a_tpu {
            ONCE.call_once(|| {
                info!("`backend` is \"tpu\", which libtorch lacks, so this runs on the accelerator present");
            });
        }
    }

    /// Puts the trained model on the devices, ready for a forward run.
    pub fn pipeline(&self, trained: &Trained, work: Workload) -> Result<Pipeline> {
        self.announce_backend();
        let Some(file) = &trained.weights else {
            let run = trained.job.run_dir.display();
            return Err(bad_input!(
                "{run} has no checkpoint. Train first, or give one with --checkpoint"
            ));
        };
        let mut model = self.network.model()?;
        model.skip_initialisation();
        let weights = weights::find_exactly(&model, file).or_bad_input()?;
        on_devices(&trained.job, model, vec![work], weights)
    }
}
