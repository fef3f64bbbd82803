//! `baton train`: checks everything that can be checked, builds the pipeline, and runs the loop.

mod epochs;
mod journal;
mod task;
mod trace;

use std::path::Path;

use anyhow::Result;
use baton_runtime::{Checkpoint, Optimizer, Pipeline};
use epochs::Trainer;
use journal::Journal;
pub use journal::metrics_table;
use serde_json::{Value, json};
pub use task::{Inputs, Task, Validation};
use tracing::{debug, info, warn};

use crate::Outcome;
use crate::args::RunArguments;
use crate::config::Config;
use crate::console::{self, counted};
use crate::fault::OrBadInput;
use crate::frozen::FrozenTask;
use crate::run_folder::{self, Claim, RunState};
use crate::setup::{Purpose, Setup};

pub fn run(config: Config, arguments: &RunArguments, resume: bool) -> Result<Outcome> {
    console::set_verbosity(config.trainer.verbosity);
    let path = arguments.out.clone().unwrap_or_else(|| config.trainer.save_dir.join(&config.name));
    let claim = Claim::new(&path, resume)?;
    let (checkpoint, mut state) = starting_point(&config, &path)?;
    config.check_paths(checkpoint.is_some())?;
    state.threads = threads(arguments, checkpoint.as_ref().map(|_| state.threads));
    let task = FrozenTask::open(&config)?;
    let epoch_samples = task.samples().min(config.trainer.max_samples_per_epoch);
    let (model, workloads) = (task.model()?, task.workloads(epoch_samples)?);
    let mut setup =
        Setup::new(&config, &arguments.machine, model, workloads, state.threads, Purpose::Run)?;
    setup.options.trace = arguments.trace.is_some();
    info!("{}: {}", config.name, setup.describe());
    let plans = setup.checked_plans()?;
    state.physical_devices = plans[0].idle_shares().len();
    debug!("The plan is for {} an update", console::seconds(plans[0].seconds()));

    let (rows, micro_batches) = (setup.workloads[0].rows, setup.workloads[0].micro_batches);
    let update_samples = (rows * micro_batches).min(epoch_samples);
    let updates_per_epoch = epoch_samples.div_ceil(update_samples) as u64;
    let all_updates = updates_per_epoch.saturating_mul(config.trainer.epochs);
    let last_update = arguments.max_updates.unwrap_or(u64::MAX).min(all_updates);
    let optimizer = config.optimizer.build(updates_per_epoch, config.trainer.epochs);
    announce(&config, &optimizer);
    info!(
        "{} of {} ({} of up to {rows}), {updates_per_epoch} to an epoch",
        counted(last_update, "update"),
        counted(update_samples, "sample"),
        counted(micro_batches, "micro-batch"),
    );
    let pipeline = build_pipeline(&task, &setup, checkpoint.as_ref())?;

    let folder = claim.open(&state, &config.document)?;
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
    let devices = setup.devices_json(&plans, Some(&trainer.pipeline))?;
    Ok(summary(&trainer, &saved, devices.into()))
}

fn starting_point(config: &Config, path: &Path) -> Result<(Option<Checkpoint>, RunState)> {
    let Some(folder) = run_folder::newest(path) else { return Ok((None, RunState::default())) };
    info!("Resuming from {}", folder.display());
    let checkpoint = Checkpoint::open(&folder).or_bad_input()?;
    let mut state: RunState = checkpoint.caller_state().or_bad_input()?;
    let monitor = config.trainer.monitor.as_ref().map(ToString::to_string);
    if let Some(best) = state.best.take_if(|best| Some(&best.monitor) != monitor.as_ref()) {
        warn!("the run monitored \"{}\", so its best score no longer counts", best.monitor);
        state.epochs_since_best = 0;
    }
    Ok((Some(checkpoint), state))
}

fn threads(arguments: &RunArguments, recorded: Option<usize>) -> usize {
    let given = arguments.machine.threads.map(|threads| usize::from(threads.get()));
    if let Some((given, recorded)) =
        given.zip(recorded).filter(|(given, recorded)| given != recorded)
    {
        warn!(
            "the run used --threads {recorded}; with {given} it will differ by rounding from an unbroken run"
        );
    }
    given.or(recorded).unwrap_or_else(crate::setup::default_threads)
}

fn announce(config: &Config, optimizer: &Optimizer) {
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
    setup: &Setup,
    checkpoint: Option<&Checkpoint>,
) -> Result<Pipeline> {
    let first_weights =
        if checkpoint.is_none() { task.first_weights(&setup.model)? } else { Vec::new() };
    let mut pipeline = setup.pipeline(&setup.split)?;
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
