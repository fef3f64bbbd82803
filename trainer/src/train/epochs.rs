//! Runs the training loop. Among several ranks every failure in it is made common to all, so that
//! they can still save together.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use baton_runtime::Pipeline;
use tracing::info;

use super::failures::Failures;
use super::logger::Logger;
use super::save_policy::{Next, SavePolicy};
use super::saver::{Saver, Write};
use super::split_recorder::SplitRecorder;
use crate::job::Job;
use crate::run_folder::{PhaseStart, RunState};
use crate::session::{Stopped, or_stopped};
use crate::task::{Epoch, Inputs, Phase, Task, Updates};
use crate::text::counted;

pub struct Trainer<'a> {
    pub job: &'a Job,
    pub task: &'a dyn Task,
    pub phases: &'a [Phase],
    pub pipeline: Pipeline,
    pub state: RunState,
    pub saver: Saver<'a>,
    pub save_policy: SavePolicy<'a>,
    pub failures: Failures,
    pub logger: Logger<'a>,
    pub split_recorder: SplitRecorder<'a>,
}

impl<'a> Trainer<'a> {
    /// Trains to the end, to `max_updates` or to a signal, and returns the last checkpoint's folder.
    /// A run that fails keeps the updates that it finished.
    pub fn run(&mut self, max_updates: u64) -> Result<PathBuf> {
        let first_update = self.updates();
        let saved = or_stopped(self.run_phases(max_updates)).and_then(|()| self.save_and_score());
        if let Err(failure) = &saved
            && self.updates() > first_update
        {
            self.saver.rescue(&self.pipeline, &self.state, failure);
        }
        let checkpoint = saved?;
        // Without a score, only a second update shows that the settings of this start do not diverge.
        if self.state.metrics.is_some() || self.updates() > first_update + 1 {
            self.saver.prune();
        }
        self.split_recorder.refresh(&self.pipeline)?;
        self.logger.finish();
        self.job.session.share_signals(())?;
        Ok(checkpoint)
    }

    /// Scores the weights of a run that stopped within an epoch. That comes after the save and does
    /// not count towards the best, so that a stop and a resume change nothing.
    fn save_and_score(&mut self) -> Result<PathBuf> {
        let checkpoint = self.saver.save(&self.pipeline, &self.state, Write::Now)?;
        if self.state.metrics.is_none() {
            or_stopped(self.validate())?;
        }
        Ok(checkpoint)
    }

    fn run_phases(&mut self, max_updates: u64) -> Result<()> {
        let trainer = self.job.trainer();
        if trainer.keeps_start && self.updates() == 0 {
            self.score()?;
        }
        if trainer.init_val && self.updates() == 0 && self.state.metrics.is_none() {
            self.validate()?;
        }
        loop {
            self.score_if_due()?;
            let has_stalled = self.has_stalled() && !self.phase_is_over();
            if has_stalled {
                let validations = counted(self.state.epochs_since_best, "validation");
                info!("Stopping early: no better score in {validations}");
            }
            if has_stalled || self.phase_is_over() {
                if self.state.phase.index + 1 == self.phases.len() {
                    return self.score();
                }
                self.start_next_phase()?;
                continue;
            }
            if self.updates() >= max_updates && self.state.position == 0 {
                return Ok(());
            }
            let (ranks, task) = (&self.job.session.ranks, self.task);
            let updates = task.updates(self.epoch(), self.state.position, &self.pipeline);
            let Updates { epoch_samples, inputs } = ranks.agree("the epoch", updates)?;
            ranks.same(serde_json::json!({"the samples in this epoch": epoch_samples}))?;
            ensure!(epoch_samples > 0, "the task's epoch has no samples");
            self.run_updates(inputs, epoch_samples, max_updates)?;
            if self.state.position >= epoch_samples {
                self.end_epoch()?;
            } else if self.updates() >= max_updates && self.steps_left() > 0 {
                return self.score_if_due();
            }
        }
    }

    /// Runs the rest of the epoch, in calls of up to `batches_per_step` updates.
    fn run_updates(
        &mut self,
        mut updates: impl Iterator<Item = Result<Inputs>>,
        epoch_samples: usize,
        max_updates: u64,
    ) -> Result<()> {
        let goes_on = |trainer: &Self| {
            trainer.state.position < epoch_samples
                && trainer.updates() < max_updates
                && trainer.steps_left() > 0
                && !trainer.has_stalled()
        };
        let (task, trainer, pipeline) = (self.task, self.job.trainer(), &self.job.pipeline);
        self.logger.start_clock();
        while goes_on(self) {
            let (first, position) = (self.updates(), self.state.position);
            let pauses = [trainer.validate_every_updates, trainer.example_every_updates];
            let pauses =
                pauses.into_iter().flatten().map(|every| (first + 1).next_multiple_of(every));
            let per_call = self.steps_left().min(pipeline.updates_per_call as u64);
            let last = pauses.fold(max_updates.min(first + per_call), u64::min);
            let next = self.call(&mut updates, last, epoch_samples)?;
            self.split_recorder.refresh(&self.pipeline)?;
            match next {
                Next::Train | Next::Fail => self.saver.check(&self.pipeline)?,
                Next::Save => {
                    self.save_in_background()?;
                    self.logger.start_clock();
                }
                Next::Stop => return Err(Stopped.into()),
            }
            if self.updates() > first && self.is_due(trainer.example_every_updates) {
                let example = task.example(position, &mut self.pipeline)?;
                example.iter().for_each(|text| info!("{text}"));
                self.logger.start_clock();
            }
            // A checkpoint's name counts the epochs, so one that has ended is closed first.
            if self.state.position < epoch_samples {
                self.score_if_due()?;
            }
        }
        Ok(())
    }

    /// Runs updates up to number `last`, or to the epoch's end, or until [`SavePolicy`] wants a pause.
    fn call(
        &mut self,
        updates: &mut dyn Iterator<Item = Result<Inputs>>,
        last: u64,
        epoch_samples: usize,
    ) -> Result<Next> {
        // The host is an update ahead, so what it knows of each waits here for that one's report.
        let submitted = RefCell::new(VecDeque::new());
        let (fault, phase) = (OnceCell::new(), self.phase());
        let optimizer = phase.optimizer_from(self.state.phase);
        let (mut next, mut position) = (Next::Train, self.state.position);
        let inputs = (self.updates()..last).map_while(|before| {
            if position >= epoch_samples {
                return None;
            }
            let (is_writing, has_fault) = (self.saver.is_writing(), fault.get().is_some());
            next = match self.save_policy.next(before, is_writing, has_fault) {
                Ok(next) => next,
                Err(error) => return Some(Err(error)),
            };
            if next != Next::Train {
                return None;
            }
            let too_few =
                || Err(anyhow!("the task's updates end at sample {position} of {epoch_samples}"));
            let inputs = updates.next().unwrap_or_else(too_few);
            Some(inputs.map(|Inputs { batches, positions, skipped }| {
                position += positions;
                submitted.borrow_mut().push_back((positions, skipped));
                batches
            }))
        });
        let Self { task, pipeline, state, logger, failures, split_recorder, .. } = self;
        pipeline.train(&phase.update.graph, &optimizer, inputs, |report| {
            let (positions, skipped) =
                submitted.borrow_mut().pop_front().expect("it was submitted");
            state.position += positions;
            state.last_loss = Some(report.loss).filter(|loss| loss.is_finite());
            (state.metrics, state.last_rate) = (None, Some(report.learning_rate));
            state.skipped_samples += skipped.len() as u64;
            let (figures, epoch) = (task.figures(&report), state.epochs_done + 1);
            let logged = logger.update(&report, &figures, phase, epoch, &skipped);
            let logged = logged.and_then(|()| task.observe(&report));
            if let Err(error) = logged.and(failures.in_training(report.rows, &skipped)) {
                fault.get_or_init(|| error);
            }
            split_recorder.see(report);
        })?;
        self.job.session.ranks.agree("the end of a call", fault.into_inner().map_or(Ok(next), Err))
    }

    fn end_epoch(&mut self) -> Result<()> {
        let trainer = self.job.trainer();
        let is_scored = trainer.validate_every_updates.is_none();
        if is_scored && self.state.metrics.is_none() {
            self.validate()?;
        }
        (self.state.epochs_done, self.state.position) = (self.state.epochs_done + 1, 0);
        let is_best = is_scored && self.judge();
        if self.phase_is_over() { self.score() } else { self.score_if_due() }?;
        let epochs = self.state.epochs_done;
        if is_best || trainer.save_period.is_some_and(|period| epochs.is_multiple_of(period)) {
            self.save_in_background()?;
        }
        Ok(())
    }

    fn start_next_phase(&mut self) -> Result<()> {
        if self.state.position > 0 {
            self.end_epoch()?;
        }
        self.score()?;
        let progress = self.pipeline.progress();
        self.state.phase = PhaseStart {
            index: self.state.phase.index + 1,
            epochs: self.state.epochs_done,
            updates: progress.updates(),
            applied: progress.applied(),
        };
        self.state.phase_name.clone_from(&self.phase().name);
        (self.state.epochs_since_best, self.state.last_rate) = (0, None);
        self.phase().name.iter().for_each(|name| info!("Going on at {name}"));
        Ok(())
    }

    fn score_if_due(&mut self) -> Result<()> {
        if self.is_due(self.job.trainer().validate_every_updates) { self.score() } else { Ok(()) }
    }

    /// Validates these weights unless that is done, and saves them if they are the best.
    fn score(&mut self) -> Result<()> {
        if self.state.metrics.is_none() {
            self.validate()?;
            if self.judge() {
                self.save_in_background()?;
            }
            self.logger.start_clock();
        }
        Ok(())
    }

    /// Records the last validation, and tells whether it is the best so far.
    fn judge(&mut self) -> bool {
        let checkpoint = self.saver.name_of_weights(&self.pipeline, &self.state);
        let monitor = self.job.trainer().monitor.as_ref();
        monitor.is_some_and(|monitor| self.state.judge(monitor, checkpoint))
    }

    fn save_in_background(&mut self) -> Result<()> {
        self.saver.save(&self.pipeline, &self.state, Write::InBackground)?;
        self.save_policy.saved(self.updates());
        Ok(())
    }

    fn validate(&mut self) -> Result<()> {
        self.job.session.check_for_stop()?;
        let validation = self.task.validate(Some(self.state.phase.index), &mut self.pipeline)?;
        let Some(mut validation) = validation else { return Ok(()) };
        // Another kind of CPU may round otherwise, and then keep another checkpoint as the best.
        validation.metrics =
            self.job.session.ranks.on_leader("the metrics", || Ok(validation.metrics.take()))?;
        self.logger.list_skipped(&validation.skipped, self.updates(), "validation");
        self.state.skipped_samples += validation.skipped.len() as u64;
        self.failures.in_validation(validation.items, &validation.skipped)?;
        self.state.metrics = Some(validation.metrics.clone());
        let epoch = self.state.epochs_done + u64::from(self.state.position > 0);
        let logged = self.logger.validation(validation, self.updates(), epoch);
        self.job.session.ranks.agree("the validation", logged)
    }

    fn phase_is_over(&self) -> bool {
        self.epoch().number >= self.phase().epochs || self.steps_left() == 0
    }

    fn has_stalled(&self) -> bool {
        let patience = self.job.trainer().early_stop;
        patience.is_some_and(|patience| self.state.epochs_since_best > patience)
    }

    fn is_due(&self, every: Option<u64>) -> bool {
        self.updates() > 0 && every.is_some_and(|every| self.updates().is_multiple_of(every))
    }

    fn phase(&self) -> &'a Phase {
        &self.phases[self.state.phase.index]
    }

    fn epoch(&self) -> Epoch {
        let PhaseStart { index, epochs, .. } = self.state.phase;
        Epoch { phase: index, number: self.state.epochs_done - epochs }
    }

    fn steps_left(&self) -> u64 {
        self.phase().steps_left(self.state.phase, self.pipeline.progress())
    }

    fn updates(&self) -> u64 {
        self.pipeline.progress().updates()
    }
}
