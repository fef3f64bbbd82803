//! Teaches a small network a sine wave, with Baton's resume, signals, budgets, tuning and report.
//!
//! `own-trainer train|plan|tune|report CONFIG [a.b=VALUE]...`

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, bail};
use baton_runtime::{Batch, Context, Graph, Layer, LayerError, Model, Optimizer, Pipeline};
use baton_stages::nn::{Linear, LinearInit};
use baton_trainer::config::{Curve, RateSchedule, TrainerConfig};
use baton_trainer::{
    ConfigInput, Epoch, Inputs, Job, JobLoader, Outcome, ParsedConfig, Phase, Recipe, Session,
    Task, TaskSpec, TrainOptions, Updates, Workload,
};
use tch::Tensor;

const SAMPLES: usize = 2048;
const ROWS: usize = 16;

pub const RECIPE: Recipe =
    Recipe::new("the sine", &["sine"], read, |job, _| Ok(Box::new(Sine(job))));

#[derive(Debug)]
struct Settings {
    blocks: usize,
    epochs: u64,
}

/// Reads the config's `sine` and `trainer` blocks. Any other key is reported as unknown.
pub fn read(ConfigInput { root, .. }: ConfigInput) -> Result<ParsedConfig, String> {
    let block = root.section("sine");
    let (blocks, epochs) = (block.count("blocks", 2..=64), block.steps("epochs", 1));
    let mut parsed = ParsedConfig::new(TrainerConfig::read(&root.section("trainer"), &[]));
    parsed.keys_safe_to_change.push("sine.epochs".to_owned());
    Ok(parsed.with_model(Settings { blocks: blocks.unwrap_or(4), epochs: epochs.unwrap_or(1) }))
}

struct Dense(Linear);

impl Layer for Dense {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![self.0.apply(context, &inputs[0]).tanh()])
    }
}

/// Sums over the micro-batch. The runtime divides that by the rows of the whole update.
struct SquaredError;

impl Layer for SquaredError {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![(&inputs[0] - &inputs[1]).square().sum(None)])
    }
}

/// A sample depends on its position alone, so a resumed run sees what an unbroken one would.
fn micro_batch(first: usize) -> Batch {
    let at = |position: usize| (position as f32 * 0.618_034).fract() * 6.0 - 3.0;
    let x = Tensor::from_slice(&Vec::from_iter((first..first + ROWS).map(at))).view([-1, 1]);
    Batch::new(ROWS).with("y", x.sin() * 0.8).with("x", x)
}

pub struct Sine<'a>(pub &'a Job);

impl Task for Sine<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let &Settings { blocks, epochs } = self.0.model(RECIPE.name)?;
        let (mut model, mut graph) = (Model::default(), Graph::new("train", &["x", "y"]));
        for index in 0..blocks {
            let shape = [index + 1, index].map(|end| if end % blocks == 0 { 1 } else { 32 });
            let (name, init) = (format!("dense.{index}"), LinearInit::FanIn);
            let layer =
                model.layer("dense", |scope| Dense(Linear::new(scope, &name, &shape, init)));
            graph = graph.then(layer, &["x"], &["x"]);
        }
        let loss = model.loss(|_| SquaredError);
        model.graph(graph.summed_loss(loss, &["x", "y"], &[|batch| batch.rows() as f64]))?;

        let size = [self.0.pipeline.micro_batches, ROWS];
        let update = Workload::new("train", size, 8 * ROWS as u64, |_| Ok(micro_batch(0)));
        let mut phase =
            Phase::new(update, Optimizer::adamw(0.0), RateSchedule::new(0.003, Curve::Constant));
        (phase.epochs, phase.epoch_samples) = (epochs, Some(SAMPLES));
        Ok(TaskSpec::new(model, vec![phase]))
    }

    fn updates(&self, _: Epoch, from: usize, _: &Pipeline) -> Result<Updates<'_>> {
        let size = self.0.pipeline.micro_batches * ROWS;
        let update = move |first| (first..SAMPLES.min(first + size)).step_by(ROWS).map(micro_batch);
        let inputs = (from..SAMPLES)
            .step_by(size)
            .map(move |first| Ok(Inputs::new(update(first).collect())));
        Ok(Updates::new(SAMPLES, inputs))
    }
}

fn run(session: &Session, arguments: &[String]) -> Result<Outcome> {
    let [command, config, changes @ ..] = arguments else { bail!("give a command and a config") };
    let mut loader = JobLoader::new(session, &[RECIPE]);
    for change in changes {
        loader.overrides.push(change.parse().map_err(anyhow::Error::msg)?);
    }
    let (job, mut options) = (loader.load(Path::new(config))?, TrainOptions::default());
    options.resume = true;
    match command.as_str() {
        "train" => baton_trainer::train(job, &options),
        "plan" => baton_trainer::plan(&job, &Default::default()),
        "tune" => baton_trainer::tune(&job, Path::new("tuned.json"), Default::default()),
        "report" => baton_trainer::report(&[job.run_dir], None, &[]),
        _ => bail!("the commands are train, plan, tune and report"),
    }
}

fn main() -> ExitCode {
    let session = Session::owning_the_process();
    session.finish(run(&session, &Vec::from_iter(std::env::args().skip(1))))
}
