//! `baton train`: checks everything that can be checked, builds the pipeline, and runs the loop.

mod epochs;
mod journal;
mod task;
mod trace;

use std::path::Path;

use anyhow::Result;
use baton_runtime::{Checkpoint, Error, Model, Optimizer, Options, Pipeline, Plan, Split};
use bytesize::ByteSize;
use epochs::Trainer;
use journal::Journal;
use serde_json::{Value, json};
pub use task::{Inputs, Task, Validation};
use tracing::{debug, info, warn};

use crate::args::RunArguments;
use crate::config::Config;
use crate::console::{self, counted};
use crate::fault::{OrBadInput, bad_input};
use crate::frozen::FrozenTask;
use crate::run_folder::{self, RunFolder, RunState};
use crate::{Outcome, machine};

pub fn run(config: Config, arguments: &RunArguments, resume: bool) -> Result<Outcome> {
    console::set_verbosity(config.trainer.verbosity);
    let path = arguments.out.clone().unwrap_or_else(|| config.trainer.save_dir.join(&config.name));
    let (checkpoint, mut state) = starting_point(&path, resume)?;
    config.check_paths(checkpoint.is_some())?;
    state.threads = threads(arguments, checkpoint.as_ref().map(|_| state.threads));
    baton_torch_ext::device::set_kernel_threads(state.threads);

    let task = FrozenTask::open(&config)?;
    let model = task.model()?;
    let split = machine::split(&config, arguments, &model, state.threads)?;
    let epoch_samples = task.samples().min(config.trainer.max_samples_per_epoch);
    let plan = plan(&config, &task, &model, &split, epoch_samples)?;
    let devices = describe_devices(&model, &split, &plan)?;

    let update_samples = task.micro_batch_rows() * config.pipeline.micro_batches;
    let updates_per_epoch = epoch_samples.div_ceil(update_samples) as u64;
    let all_updates = updates_per_epoch.saturating_mul(config.trainer.epochs);
    let last_update = arguments.max_updates.unwrap_or(u64::MAX).min(all_updates);
    let optimizer = config.optimizer.build(updates_per_epoch, config.trainer.epochs);
    announce(&config, &model, &split, &optimizer, state.threads);
    info!(
        "{} of {} ({} of {}), {updates_per_epoch} to an epoch",
        counted(last_update, "update"),
        counted(update_samples, "sample"),
        counted(config.pipeline.micro_batches, "micro-batch"),
        task.micro_batch_rows()
    );

    let mut options = Options::default();
    options.seed = config.seed;
    options.compute = machine::compute_kind(
        config.frozen.precision,
        split.devices[0],
        config.pipeline.force_precision,
    );
    options.threads = state.threads;
    options.check_finite = config.pipeline.check_finite;
    options.trace = arguments.trace.is_some();
    let pipeline = build_pipeline(&task, model, split, &options, checkpoint.as_ref())?;

    let folder = RunFolder::open(&path, &state)?;
    folder.write("config.json", format!("{:#}\n", config.document).as_bytes())?;
    for (name, contents) in task.files()? {
        folder.write(&name, &contents)?;
    }
    let journal = Journal::new(
        &folder,
        arguments.trace.as_deref(),
        pipeline.progress().updates(),
        last_update,
    )?;
    let mut trainer = Trainer {
        config: &config,
        task: &task,
        optimizer,
        pipeline,
        state,
        folder: &folder,
        journal,
    };
    let saved = trainer.run(epoch_samples, arguments.max_updates.unwrap_or(u64::MAX))?;
    Ok(summary(&trainer, &saved, devices))
}

fn starting_point(path: &Path, resume: bool) -> Result<(Option<Checkpoint>, RunState)> {
    if !resume && RunFolder::is_used(path) {
        let fixes = "Add --resume to go on with it, or give a new folder with --out";
        return Err(bad_input!("{} already holds a run. {fixes}", path.display()));
    }
    let Some(folder) = run_folder::newest(path) else { return Ok((None, RunState::default())) };
    info!("Resuming from {}", folder.display());
    let checkpoint = Checkpoint::open(&folder).or_bad_input()?;
    let state = checkpoint.caller_state().or_bad_input()?;
    Ok((Some(checkpoint), state))
}

fn threads(arguments: &RunArguments, recorded: Option<usize>) -> usize {
    let given = arguments.threads.map(|threads| usize::from(threads.get()));
    if let Some((given, recorded)) =
        given.zip(recorded).filter(|(given, recorded)| given != recorded)
    {
        warn!(
            "the run used --threads {recorded}; with {given} it will differ by rounding from an unbroken run"
        );
    }
    given.or(recorded).unwrap_or_else(machine::default_threads)
}

/// Plans the largest update now, so that one that cannot fit is refused before anything is loaded.
fn plan(
    config: &Config,
    task: &dyn Task,
    model: &Model,
    split: &Split,
    epoch_samples: usize,
) -> Result<Plan> {
    let rows = task.micro_batch_rows().min(epoch_samples);
    let micro_batches = config.pipeline.micro_batches.min(epoch_samples.div_ceil(rows));
    Plan::new(model, split, task.training_graph(), micro_batches, rows).map_err(|error| match error {
        Error::DoesNotFit { device, needed, budget } => bad_input!(
            "logical device {device} needs {} of temporary memory and has {}. Raise --device-memory, lower \
             `batch_size`, move layers off it, or leave `schedule` and `recompute` at \"auto\"",
            ByteSize(needed),
            ByteSize(budget)
        ),
        other => other.into(),
    })
}

fn describe_devices(model: &Model, split: &Split, plan: &Plan) -> Result<Value> {
    if plan.recomputed_share() > 0.0 {
        info!(
            "{:.0}% of the forward passes run twice, to save memory",
            100.0 * plan.recomputed_share()
        );
    }
    let (folding, budgets) = (split.folding(model)?, split.budgets.iter().flatten());
    let describe = |(index, (&budget, &predicted)): (usize, (&u64, &u64))| {
        let (physical, planned, allowed) = (folding[index], ByteSize(predicted), ByteSize(budget));
        debug!(
            "Logical device {index} is on physical device {physical}, and plans for {planned} of {allowed}"
        );
        json!({"index": index, "physical": physical, "budget_bytes": budget, "predicted_bytes": predicted})
    };
    Ok(budgets.zip(plan.peak_bytes()).enumerate().map(describe).collect())
}

fn announce(config: &Config, model: &Model, split: &Split, optimizer: &Optimizer, threads: usize) {
    let parameters: i64 =
        model.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>()).sum();
    let physical = match split.devices[0].is_cuda() {
        true => counted(split.devices.len(), "GPU"),
        false => format!(
            "{} of {}",
            counted(split.devices.len(), "CPU device"),
            counted(threads, "thread")
        ),
    };
    let logical = counted(split.placement.device_count(), "logical device");
    info!("{}: {} on {logical}, run by {physical}", config.name, counted(parameters, "parameter"));
    if !config.without_effect.is_empty() {
        info!("Keys with no effect: {}", config.without_effect.join(", "));
    }
    let (beta1, beta2) = optimizer.betas;
    if beta1 * beta1 > beta2 {
        warn!(
            "betas ({beta1}, {beta2}) are used as given, but with beta1² above beta2 one gradient can move a \
             rarely used weight very far. ({beta2}, {beta1}) is the usual order"
        );
    }
}

fn build_pipeline(
    task: &dyn Task,
    model: Model,
    split: Split,
    options: &Options,
    checkpoint: Option<&Checkpoint>,
) -> Result<Pipeline> {
    let first_weights = if checkpoint.is_none() { task.first_weights(&model)? } else { Vec::new() };
    let mut pipeline = Pipeline::new(model, split, options)?;
    for (name, weight) in first_weights {
        pipeline.set_weight(&name, &weight)?;
    }
    if let Some(checkpoint) = checkpoint {
        checkpoint.restore(&mut pipeline).or_bad_input()?;
    }
    Ok(pipeline)
}

fn summary(trainer: &Trainer, checkpoint: &Path, devices: Value) -> Outcome {
    let (state, updates) = (&trainer.state, trainer.pipeline.progress().updates());
    let samples_per_second = trainer.journal.samples_per_second();
    let mut text = format!("Trained for {}", counted(updates, "update"));
    text.extend(state.last_loss.map(|loss| format!(", to a loss of {loss:.4}")));
    text.extend(samples_per_second.map(|speed| format!(", at {speed:.1} samples a second")));
    text.extend(
        state.metrics.as_ref().map(|metrics| format!("\n{}", journal::metrics_table(metrics))),
    );
    text += &format!("\nThe checkpoint is {}", checkpoint.display());
    let json = json!({
        "updates": updates,
        "loss": state.last_loss,
        "samples_per_second": samples_per_second,
        "run_dir": trainer.folder.path().to_string_lossy(),
        "checkpoint": checkpoint.to_string_lossy(),
        "metrics": state.metrics,
        "skipped_samples": state.skipped_samples,
        "devices": devices,
    });
    Outcome { json, text }
}
