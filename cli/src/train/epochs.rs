//! The one training loop. Among several ranks every failure in it is made common to all, so that
//! they can still save together.

use std::cell::{OnceCell, RefCell};
use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{Optimizer, Pipeline};
use tracing::info;

use super::failures::Failures;
use super::journal::Journal;
use super::pace::{Next, Pace};
use super::saver::{Saver, Write};
use super::task::{Inputs, Task};
use crate::config::{Config, Monitor};
use crate::console::counted;
use crate::ranks;
use crate::run_folder::{Best, RunState, checkpoint_name};
use crate::signals::{self, Stopped};

pub struct Trainer<'a> {
    pub config: &'a Config,
    pub task: &'a dyn Task,
    pub optimizer: Optimizer,
    pub pipeline: Pipeline,
    pub state: RunState,
    pub saver: Saver<'a>,
    pub pace: Pace<'a>,
    pub failures: Failures,
    pub journal: Journal<'a>,
}

impl Trainer<'_> {
    /// Trains to the end, to `max_updates` or to a signal, and returns the last checkpoint's folder.
    /// A run that fails keeps the updates that it finished.
    pub fn run(&mut self, epoch_samples: usize, max_updates: u64) -> Result<PathBuf> {
        let first_update = self.updates();
        let saved = signals::or_stopped(self.run_epochs(epoch_samples, max_updates))
            .and_then(|()| self.saver.save(&self.pipeline, &self.state, Write::Now));
        if saved.is_err() && self.updates() > first_update {
            self.saver.rescue(&self.pipeline, &self.state);
        }
        let checkpoint = saved?;
        // Scores the weights of a run that stopped within an epoch. This comes after the save and
        // does not count towards the best, so that a stop and a resume change nothing.
        if self.state.metrics.is_none() {
            signals::or_stopped(self.validate())?;
        }
        self.journal.finish();
        signals::share()?;
        Ok(checkpoint)
    }

    fn run_epochs(&mut self, epoch_samples: usize, max_updates: u64) -> Result<()> {
        let trainer = &self.config.trainer;
        if trainer.init_val && self.updates() == 0 && self.state.metrics.is_none() {
            self.validate()?;
        }
        while self.state.epochs_done < trainer.epochs {
            if trainer.early_stop.is_some_and(|patience| self.state.epochs_since_best > patience) {
                info!(
                    "Stopping early: no better score in {}",
                    counted(self.state.epochs_since_best, "epoch")
                );
                break;
            }
            self.run_updates(epoch_samples, max_updates)?;
            if self.state.position < epoch_samples {
                break;
            }
            self.end_epoch()?;
        }
        Ok(())
    }

    /// Runs the rest of the epoch, in calls of up to `batches_per_step` updates.
    fn run_updates(&mut self, epoch_samples: usize, max_updates: u64) -> Result<()> {
        if self.state.position >= epoch_samples || self.updates() >= max_updates {
            return Ok(());
        }
        let mut updates = self.task.updates(
            self.state.epochs_done,
            self.state.position..epoch_samples,
            &self.pipeline,
        )?;
        self.journal.start_clock();
        while self.state.position < epoch_samples && self.updates() < max_updates {
            let per_call = self.config.pipeline.updates_per_call as u64;
            let last = max_updates.min(self.updates() + per_call);
            match self.call(&mut updates, last, epoch_samples)? {
                Next::Train | Next::Fail => self.saver.check()?,
                Next::Save => {
                    self.save_in_background()?;
                    self.journal.start_clock();
                }
                Next::Stop => return Err(Stopped.into()),
            }
        }
        Ok(())
    }

    /// Runs updates up to number `last`, or to the epoch's end, or until [`Pace`] wants a pause.
    fn call(
        &mut self,
        updates: &mut dyn Iterator<Item = Result<Inputs>>,
        last: u64,
        epoch_samples: usize,
    ) -> Result<Next> {
        // The host is an update ahead, so what it knows of each waits here for that one's report.
        let submitted = RefCell::new(VecDeque::new());
        let fault = OnceCell::new();
        let (mut next, mut position) = (Next::Train, self.state.position);
        let inputs = (self.updates()..last).map_while(|before| {
            if position >= epoch_samples {
                return None;
            }
            next = match self.pace.next(before, self.saver.is_writing(), fault.get().is_some()) {
                Ok(next) => next,
                Err(error) => return Some(Err(error)),
            };
            let inputs = if next == Next::Train { updates.next()? } else { return None };
            Some(inputs.map(|Inputs { batches, positions, skipped }| {
                position += positions;
                submitted.borrow_mut().push_back((positions, skipped));
                batches
            }))
        });
        let (state, journal, failures) = (&mut self.state, &mut self.journal, &mut self.failures);
        self.pipeline.train(self.task.training_graph(), &self.optimizer, inputs, |report| {
            let (positions, skipped) =
                submitted.borrow_mut().pop_front().expect("it was submitted");
            state.position += positions;
            state.last_loss = Some(report.loss).filter(|loss| loss.is_finite());
            state.metrics = None;
            state.skipped_samples += skipped.len() as u64;
            let logged = journal.update(&report, state.epochs_done + 1, &skipped);
            if let Err(error) = logged.and(failures.in_training(report.rows, &skipped)) {
                fault.get_or_init(|| error);
            }
        })?;
        ranks::agree("the end of a call", fault.into_inner().map_or(Ok(next), Err))
    }

    fn end_epoch(&mut self) -> Result<()> {
        if self.state.metrics.is_none() {
            self.validate()?;
        }
        let (trainer, state) = (&self.config.trainer, &mut self.state);
        (state.epochs_done, state.position) = (state.epochs_done + 1, 0);
        let mut is_best = false;
        if let (Some(monitor @ Monitor { maximises, group, name }), Some(metrics)) =
            (&trainer.monitor, &state.metrics)
        {
            // A figure that is not finite is null, and is never the best.
            let score = metrics[group][name].as_f64().unwrap_or(f64::NAN);
            // As published, a tie counts as an improvement.
            is_best = !score.is_nan()
                && state.best.as_ref().is_none_or(|best| {
                    if *maximises { score >= best.score } else { score <= best.score }
                });
            state.epochs_since_best = if is_best { 0 } else { state.epochs_since_best + 1 };
            if is_best {
                state.best = Some(Best {
                    score,
                    monitor: monitor.to_string(),
                    checkpoint: checkpoint_name(&self.pipeline, state),
                });
            }
        }
        if is_best || state.epochs_done.is_multiple_of(trainer.save_period) {
            self.save_in_background()?;
        }
        Ok(())
    }

    fn save_in_background(&mut self) -> Result<()> {
        self.saver.save(&self.pipeline, &self.state, Write::InBackground)?;
        self.pace.saved(self.updates());
        Ok(())
    }

    fn validate(&mut self) -> Result<()> {
        signals::share()?;
        signals::check()?;
        let Some(mut validation) = self.task.validate(&mut self.pipeline)? else { return Ok(()) };
        // Another kind of CPU may round otherwise, and then keep another checkpoint as the best.
        validation.metrics = ranks::from_leader("the metrics", || Ok(validation.metrics.take()))?;
        self.journal.list_skipped(&validation.skipped, self.updates(), "validation");
        self.state.skipped_samples += validation.skipped.len() as u64;
        self.failures.in_validation(validation.items, &validation.skipped)?;
        self.state.metrics = Some(validation.metrics.clone());
        let epoch = self.state.epochs_done + u64::from(self.state.position > 0);
        ranks::agree("the validation", self.journal.validation(&validation, self.updates(), epoch))
    }

    fn updates(&self) -> u64 {
        self.pipeline.progress().updates()
    }
}
