//! `baton train`: checks everything that can be checked, builds the pipeline, and runs the loop.

mod epochs;
mod failures;
mod journal;
mod pace;
mod phase;
mod recipe;
mod saver;
mod summary;
mod survey;
mod task;
mod trace;

use std::path::Path;

use anyhow::Result;
use baton_runtime::{Checkpoint, Optimizer, Pipeline};
use epochs::Trainer;
use failures::Failures;
use journal::Journal;
pub use journal::{metrics_table, rounded};
use pace::Pace;
pub use phase::{Phase, Rate};
use saver::Saver;
use serde_json::json;
use survey::{Survey, TRACED_UPDATES};
pub use task::{Epoch, Inputs, Task, Validation};
use tracing::{debug, info, warn};

use crate::args::RunArguments;
use crate::config::{Config, TrainerConfig, Use};
use crate::console;
use crate::fault::{OrBadInput, bad_input};
use crate::fingerprints;
use crate::run_folder::{Claim, RunFolder, RunState, open_checkpoint};
use crate::setup::{Purpose, Setup};
use crate::{Outcome, ranks, signals};

pub fn run(mut config: Config, arguments: &RunArguments, resume: bool) -> Result<Outcome> {
    console::set_verbosity(config.trainer.verbosity);
    let path = arguments.out.clone().unwrap_or_else(|| config.run_dir.clone());
    let start_up = signals::watch({
        let path = path.clone();
        move |signal| summary::before_training(&path, signal)
    })?;
    let asked =
        json!({"the command": "train", "--resume": resume, "--max-updates": arguments.max_updates});
    ranks::join(&config, &arguments.machine, asked)?;
    let trace = arguments.trace.as_ref().map(|file| match ranks::rank() {
        0 => file.clone(),
        rank => file.with_extension(format!("rank-{rank}.json")),
    });
    trace.iter().try_for_each(|file| trace::TraceFile::check_target(file, &path))?;
    let mut claim = ranks::is_leader().then(|| Claim::new(&path, resume)).transpose()?;
    let (checkpoint, mut state) = starting_point(claim.as_mut(), &path)?;
    if checkpoint.is_some() {
        state.forget_best_unless_of(config.trainer.monitor.as_ref());
        config = config.with_files_of(&path)?;
    }
    state.threads = threads(arguments, checkpoint.as_ref().map(|_| state.threads));
    let task = config.open(if checkpoint.is_some() { Use::ResumedRun } else { Use::NewRun })?;
    let other_contents = state.take_fingerprints(fingerprints::agreed(&*task)?);
    let (task, model, workloads) = (&*task, task.model()?, task.workloads()?);
    let mut setup =
        Setup::new(&config, &arguments.machine, model, workloads, state.threads, Purpose::Run)?;
    setup.options.traced_updates =
        if arguments.trace.is_some() { u64::MAX } else { TRACED_UPDATES };
    info!("{}: {}", config.name, setup.describe());
    let plans = setup.checked_plans()?;
    state.threads = setup.options.threads;
    state.physical_devices = plans[0].idle_shares().len();
    debug!("The plan is for {} an update", console::seconds(plans[0].seconds()));

    let (phases, max_updates) = (task.phases(), arguments.max_updates.unwrap_or(u64::MAX));
    if checkpoint.is_some() {
        let found = phases.iter().position(|phase| phase.name == state.phase_name);
        let name = state.phase_name.as_deref().unwrap_or("a phase without a name");
        state.phase.index = found
            .ok_or_else(|| bad_input!("the run is at {name}, and the config has no such phase"))?;
    }
    state.phase_name.clone_from(&phases[state.phase.index].name);
    announce(&config, &phases[0].optimizer, setup.workloads.iter().any(|work| !work.trains));
    let mut last_update = state.phase.updates;
    for (phase, work) in phases.iter().zip(&setup.workloads).skip(state.phase.index) {
        info!("{}", phase.describe(work, max_updates.saturating_sub(last_update)));
        last_update = last_update.saturating_add(phase.most_updates(work)).min(max_updates);
    }
    let pipeline = build_pipeline(task, &setup, checkpoint.as_ref())?;

    let recipe = recipe::of(&config, task.data_sizes(), &setup.options, setup.split.replicas);
    let changes = checkpoint
        .as_ref()
        .map_or(Vec::new(), |_| recipe::report(&state.recipe, &recipe, other_contents));
    if let Some(last) = state.last_rate {
        phases[state.phase.index].warn_of_another_rate(last, state.phase, pipeline.progress());
    }
    state.recipe = recipe;

    start_up.end();
    let open = |claim: Claim| {
        let folder = claim.open(&state, pipeline.progress().updates(), &config.document)?;
        task.files()?.iter().try_for_each(|(name, contents)| folder.write(name, contents))?;
        anyhow::Ok(folder)
    };
    let folder = RunFolder::share(&path, claim.map(open).transpose()?)?;
    let (done, print_every) = (pipeline.progress().updates(), config.trainer.print_every_updates);
    let journal = Journal::new(&folder, trace.as_deref(), done, last_update, print_every)?;
    let mut trainer = Trainer {
        config: &config,
        task,
        phases: &phases,
        saver: Saver::new(&folder, config.trainer.keep_last, checkpoint, &state),
        survey: Survey::new(&folder, setup.view(&plans)?)?,
        pace: Pace::new(&config.trainer, pipeline.progress().updates()),
        failures: Failures::new(config.trainer.max_failed_share),
        pipeline,
        state,
        journal,
    };
    let saved = trainer.run(max_updates)?;
    ranks::agree("the logs", folder.close())?;
    Ok(summary::after_training(&trainer, &path, &saved, &changes))
}

/// The leader, which has the claim, chooses for all.
fn starting_point(claim: Option<&mut Claim>, run: &Path) -> Result<(Option<Checkpoint>, RunState)> {
    let mut checkpoint = None;
    let (name, state) = ranks::from_leader("the starting point", || {
        let (found, state) = claim.expect("the leader has it").starting_point()?;
        checkpoint = found;
        Ok((
            checkpoint
                .as_ref()
                .and_then(|found| Some(found.folder().strip_prefix(run).ok()?.to_owned())),
            state,
        ))
    })?;
    if let (None, Some(folder)) = (&checkpoint, name.map(|name| run.join(name))) {
        RunFolder::check_shared(&folder)?;
        checkpoint = Some(open_checkpoint(&folder).or_bad_input()?);
    }
    Ok((checkpoint, state))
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

fn announce(config: &Config, optimizer: &Optimizer, validates: bool) {
    let TrainerConfig { monitor, early_stop, .. } = &config.trainer;
    if monitor.is_some() && !validates {
        warn!("there is no validation set, so `monitor` and `early_stop` have no effect");
    } else if early_stop.is_some() && monitor.is_none() {
        warn!("`early_stop` has no effect without `monitor`");
    }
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
        if checkpoint.is_none() { task.first_weights(&setup.model)? } else { Default::default() };
    let mut pipeline = setup.pipeline(&setup.split)?;
    for (name, weight) in first_weights {
        pipeline.set_weight(&name, &weight)?;
    }
    if let Some(checkpoint) = checkpoint {
        checkpoint.restore(&mut pipeline).or_bad_input()?;
    }
    Ok(pipeline)
}
