//! Trains a job: checks everything that can be checked, builds the pipeline, and runs the loop.

mod changes;
mod data_wait;
mod epochs;
mod failures;
mod live_log;
mod logger;
mod save_policy;
mod saver;
mod split_recorder;
mod starting_point;
mod summary;
mod trace;

use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{Checkpoint, Optimizer, Pipeline};
pub(crate) use data_wait::is_starved;
use epochs::Trainer;
use failures::Failures;
use live_log::LiveLog;
use logger::Logger;
use save_policy::SavePolicy;
use saver::Saver;
use serde_json::json;
use split_recorder::{SplitRecorder, TRACED_UPDATES};
use tracing::{debug, info, warn};

use crate::config::TrainerConfig;
use crate::error::OrBadInput;
use crate::job::{Job, Use};
use crate::run_folder::{Claim, RunFolder};
use crate::session::{Outcome, Ranks};
use crate::setup::{Purpose, Setup};
use crate::task::{Phase, Task};
use crate::{bad_input, fingerprints, text};

/// Says how [`train`] starts and when it stops.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct TrainOptions {
    /// The run goes on from its newest checkpoint, or starts if it has none.
    pub resume: bool,
    /// It replaces [`Job::run_dir`].
    pub out: Option<PathBuf>,
    /// The run stops after this many updates, counted from its start.
    pub max_updates: Option<u64>,
    /// The devices' measured actions go to this file, which Perfetto opens.
    pub trace: Option<PathBuf>,
}

/// Trains a job to its end or to a stop, and leaves its logs and checkpoints in the run's folder.
pub fn train(mut job: Job, options: &TrainOptions) -> Result<Outcome> {
    let (session, resume) = (job.session.clone(), options.resume);
    let (ranks, path) =
        (&session.ranks, options.out.clone().unwrap_or_else(|| job.run_dir.clone()));
    session.set_verbosity(job.trainer().verbosity);
    session.watch_signals({
        let path = path.clone();
        move |signal| summary::before_training(&path, signal)
    })?;
    job.join_ranks(
        json!({"the command": "train", "--resume": resume, "--max-updates": options.max_updates}),
    )?;
    let trace = options.trace.as_ref().map(|file| match ranks.rank() {
        0 => file.clone(),
        rank => file.with_extension(format!("rank-{rank}.json")),
    });
    trace.iter().try_for_each(|file| trace::TraceFile::check_target(file, &path))?;
    let claim = ranks.is_leader().then(|| Claim::new(&path, resume)).transpose();
    let mut claim = ranks.agree("the run's folder", claim)?;
    let (checkpoint, mut state) = starting_point::find(ranks, claim.as_mut(), &path)?;
    if checkpoint.is_some() {
        state.forget_best_unless_of(job.trainer().monitor.as_ref());
        job = job.with_files_of(&path)?;
    }
    let recorded_threads = checkpoint.as_ref().map(|_| state.threads);
    if let Some((given, recorded)) = session.machine.threads.zip(recorded_threads)
        && usize::from(given.get()) != recorded
    {
        warn!(
            "the run used --threads {recorded}; with {given} it will differ by rounding from an unbroken run"
        );
    }
    let task = &*job.open(if checkpoint.is_some() { Use::ResumedRun } else { Use::NewRun })?;
    let (data, fingerprints) = fingerprints::agreed(ranks, task)?;
    claim.iter().try_for_each(|claim| claim.check_files(&data.files))?;
    let (other_contents, spec) = (state.take_fingerprints(fingerprints), task.spec()?);
    let (workloads, phases) = (spec.workloads()?, spec.phases);
    phases.iter().try_for_each(Phase::check_schedule)?;
    let mut setup = Setup::new(&job, spec.model, workloads, recorded_threads, Purpose::Run)?;
    setup.options.traced_updates = if options.trace.is_some() { u64::MAX } else { TRACED_UPDATES };
    info!("{}: {}", job.name, setup.describe());
    let plans = setup.checked_plans()?;
    state.threads = setup.options.threads;
    state.physical_devices = plans[0].idle_shares().len();
    debug!("The plan is for {} an update", text::seconds(plans[0].seconds()));

    let max_updates = options.max_updates.unwrap_or(u64::MAX);
    if checkpoint.is_some() {
        let found = phases.iter().position(|phase| phase.name == state.phase_name);
        let name = state.phase_name.as_deref().unwrap_or("a phase without a name");
        state.phase.index = found
            .ok_or_else(|| bad_input!("the run is at {name}, and the config has no such phase"))?;
    }
    state.phase_name.clone_from(&phases[state.phase.index].name);
    announce(&job, &phases[0].optimizer, setup.workloads.iter().any(|work| !work.trains));
    let mut last_update = state.phase.updates;
    for phase in &phases[state.phase.index..] {
        info!("{}", phase.describe(max_updates.saturating_sub(last_update)));
        last_update = last_update.saturating_add(phase.most_updates()).min(max_updates);
    }
    let pipeline = build_pipeline(ranks, task, &setup, checkpoint.as_ref())?;

    let settings = changes::settings(&job, &data.sizes, &setup.options, setup.split.replicas);
    let changes = checkpoint
        .as_ref()
        .map_or(Vec::new(), |_| changes::report(&state.settings, &settings, other_contents));
    if let Some(last) = state.last_rate {
        phases[state.phase.index].warn_of_another_rate(last, state.phase, pipeline.progress());
    }
    state.settings = settings;

    let project = job.trainer().wandb_project.as_ref();
    let project = project.filter(|_| job.trainer().logs_live && ranks.is_leader());
    let live = project.map(|project| LiveLog::start(project, &job.name)).transpose();
    let live = ranks.agree("the live log", live)?;

    session.begin_writing();
    let open = |claim: Claim| {
        let folder = claim.open(&state, pipeline.progress().updates(), &job.document)?;
        data.files.iter().try_for_each(|(name, contents)| folder.write(name, contents))?;
        anyhow::Ok(folder)
    };
    let folder = RunFolder::share(ranks, &path, claim.map(open).transpose()?)?;
    let done = pipeline.progress().updates();
    let mut trainer = Trainer {
        job: &job,
        logger: Logger::new(
            &job,
            task.loading_advice(),
            &folder,
            (trace.as_deref(), live),
            done,
            last_update,
        )?,
        task,
        phases: &phases,
        saver: Saver::new(ranks, &folder, job.trainer(), checkpoint, &state),
        split_recorder: SplitRecorder::new(ranks, &folder, setup.view(&plans)?)?,
        save_policy: SavePolicy::new(&job, done),
        failures: Failures::new(job.trainer().max_failed_share),
        pipeline,
        state,
    };
    let saved = trainer.run(max_updates)?;
    ranks.agree("the logs", folder.close())?;
    Ok(summary::after_training(&trainer, &path, &saved, &changes))
}

fn announce(job: &Job, optimizer: &Optimizer, validates: bool) {
    let TrainerConfig { monitor, early_stop, .. } = job.trainer();
    if monitor.is_some() && !validates {
        warn!("there is no validation set, so `monitor` and `early_stop` have no effect");
    } else if early_stop.is_some() && monitor.is_none() {
        warn!("`early_stop` has no effect without `monitor`");
    }
    if !job.without_effect.is_empty() {
        info!("Keys with no effect: {}", job.without_effect.join(", "));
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
    ranks: &Ranks,
    task: &dyn Task,
    setup: &Setup,
    checkpoint: Option<&Checkpoint>,
) -> Result<Pipeline> {
    let first_weights =
        checkpoint.is_none().then(|| task.find_weights(&setup.model, None)).transpose()?;
    let mut pipeline = setup.pipeline_with(first_weights.unwrap_or_default())?;
    if let Some(checkpoint) = checkpoint {
        ranks.agree("the checkpoint", checkpoint.restore(&mut pipeline).or_bad_input())?;
    }
    Ok(pipeline)
}
