//! The one training loop.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{Optimizer, Pipeline};
use tracing::{info, warn};

use super::journal::Journal;
use super::task::{Inputs, Task};
use crate::config::{Config, Monitor};
use crate::console::counted;
use crate::run_folder::{Best, RunFolder, RunState, checkpoint_name};

pub struct Trainer<'a> {
    pub config: &'a Config,
    pub task: &'a dyn Task,
    pub optimizer: Optimizer,
    pub pipeline: Pipeline,
    pub state: RunState,
    pub folder: &'a RunFolder,
    pub journal: Journal<'a>,
}

impl Trainer<'_> {
    /// Trains to the end, or to `max_updates`, and returns the last checkpoint's folder.
    /// A run that fails keeps the updates that it finished.
    pub fn run(&mut self, epoch_samples: usize, max_updates: u64) -> Result<PathBuf> {
        let first_update = self.updates();
        if let Err(error) = self.run_epochs(epoch_samples, max_updates) {
            if self.updates() > first_update {
                match self.folder.save(&self.pipeline, &self.state) {
                    Ok(folder) => info!("The updates so far are kept in {}", folder.display()),
                    Err(unsaved) => {
                        warn!("the updates since the last checkpoint are lost: {unsaved:#}")
                    }
                }
            }
            return Err(error);
        }
        let checkpoint = self.folder.save(&self.pipeline, &self.state)?;
        // Scores the weights of a run that stopped within an epoch. This comes after the save and
        // does not count towards the best, so that a stop and a resume change nothing.
        if self.state.metrics.is_none() {
            self.validate()?;
        }
        self.journal.finish();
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

    /// Runs the rest of the epoch, in calls of `batches_per_step` updates.
    fn run_updates(&mut self, epoch_samples: usize, max_updates: u64) -> Result<()> {
        if self.state.position >= epoch_samples || self.updates() >= max_updates {
            return Ok(());
        }
        let mut updates =
            self.task.updates(self.state.epochs_done, self.state.position..epoch_samples);
        self.journal.start_clock();
        while self.state.position < epoch_samples && self.updates() < max_updates {
            let count =
                (max_updates - self.updates()).min(self.config.pipeline.updates_per_call as u64);
            // The host is an update ahead, so what it knows of each waits here for that one's report.
            let submitted = RefCell::new(VecDeque::new());
            let call = updates.by_ref().take(count as usize).map(|inputs| -> Result<_> {
                let Inputs { batches, positions, skipped } = inputs?;
                submitted.borrow_mut().push_back((positions, skipped));
                Ok(batches)
            });
            let (state, journal, mut logged) = (&mut self.state, &mut self.journal, Ok(()));
            self.pipeline.train(self.task.training_graph(), &self.optimizer, call, |report| {
                let (positions, skipped) =
                    submitted.borrow_mut().pop_front().expect("it was submitted");
                state.position += positions;
                state.last_loss = Some(report.loss).filter(|loss| loss.is_finite());
                state.metrics = None;
                state.skipped_samples += skipped.len() as u64;
                if logged.is_ok() {
                    logged = journal.update(&report, state.epochs_done + 1, &skipped);
                }
            })?;
            logged?;
        }
        Ok(())
    }

    fn end_epoch(&mut self) -> Result<()> {
        self.validate()?;
        let (trainer, state) = (&self.config.trainer, &mut self.state);
        (state.epochs_done, state.position) = (state.epochs_done + 1, 0);
        let mut is_best = false;
        if let (Some(monitor @ Monitor { maximises, group, name }), Some(metrics)) =
            (&trainer.monitor, &state.metrics)
        {
            let score =
                metrics[group][name].as_f64().expect("the config names a metric of the model");
            // As published, a tie counts as an improvement.
            is_best = state.best.as_ref().is_none_or(|best| {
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
            self.folder.save(&self.pipeline, state)?;
        }
        Ok(())
    }

    fn validate(&mut self) -> Result<()> {
        if let Some(validation) = self.task.validate(&mut self.pipeline)? {
            let epoch = self.state.epochs_done + u64::from(self.state.position > 0);
            self.journal.validation(&validation, self.updates(), epoch)?;
            self.state.skipped_samples += validation.skipped.len() as u64;
            self.state.metrics = Some(validation.metrics);
        }
        Ok(())
    }

    fn updates(&self) -> u64 {
        self.pipeline.progress().updates()
    }
}
