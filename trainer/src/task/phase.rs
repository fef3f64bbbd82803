//! Describes one stretch of a run.

use std::sync::Arc;

use baton_runtime::{Optimizer, Progress};

use super::Workload;
use crate::config::RateSchedule;
use crate::run_folder::PhaseStart;
use crate::text::{count, counted};

/// A phase is a stretch of a run with one graph, one optimizer and one learning-rate schedule.
///
/// It ends after its `epochs` or its `steps`, whichever comes first. Weights, optimizer state and
/// loss scale carry over to the next.
pub struct Phase {
    /// A resume finds its phase by this, in a run that has several.
    pub name: Option<String>,
    /// It limits the epochs.
    pub epochs: u64,
    /// It limits the steps.
    pub steps: u64,
    /// With this, an update that overflows counts as a step.
    pub counts_skipped: bool,
    /// Set it if all epochs have this many samples. A schedule that goes by epochs needs it.
    pub epoch_samples: Option<usize>,
    /// Set it if an epoch's updates differ in size, and so do not follow from `epoch_samples`.
    pub epoch_updates: Option<u64>,
    pub(crate) update: Workload,
    pub(crate) optimizer: Optimizer,
    schedule: RateSchedule,
}

impl Phase {
    /// Makes a phase without an end, whose largest update is `update`. The `schedule` replaces the
    /// optimizer's learning rate.
    pub fn new(update: Workload, optimizer: Optimizer, schedule: RateSchedule) -> Self {
        Self {
            name: None,
            epochs: u64::MAX,
            steps: u64::MAX,
            counts_skipped: true,
            epoch_samples: None,
            epoch_updates: None,
            update: Workload { trains: true, ..update },
            optimizer,
            schedule,
        }
    }

    pub(crate) fn check_schedule(&self) -> anyhow::Result<()> {
        let needs_them = !self.schedule.steps_every_update
            || self.schedule.spans_the_run() && self.steps == u64::MAX;
        anyhow::ensure!(
            !needs_them || self.epoch_samples.is_some(),
            "this learning-rate schedule needs the phase's `epoch_samples`"
        );
        Ok(())
    }

    pub(crate) fn optimizer_from(&self, start: PhaseStart) -> Optimizer {
        let (mut optimizer, rate, counts_skipped) =
            (self.optimizer.clone(), self.rates(), self.counts_skipped);
        optimizer.learning_rate =
            Arc::new(move |progress| rate(steps_done(start, progress, counts_skipped)));
        optimizer
    }

    fn rates(&self) -> impl Fn(u64) -> f64 + use<> {
        let (schedule, updates) = (self.schedule.clone(), self.most_updates());
        let per_epoch = self.updates_per_epoch().unwrap_or(u64::MAX).max(1);
        move |step| schedule.rate(step, per_epoch, updates)
    }

    pub(crate) fn steps_left(&self, start: PhaseStart, progress: &Progress) -> u64 {
        self.steps.saturating_sub(steps_done(start, progress, self.counts_skipped))
    }

    /// Warns if a resume goes on at another rate than the `last`. A schedule that spans the run
    /// changes once the run is longer.
    pub(crate) fn warn_of_another_rate(&self, last: f64, start: PhaseStart, progress: &Progress) {
        let steps = steps_done(start, progress, self.counts_skipped);
        // The last update may have been skipped, and then be no step.
        let [before, next] = [steps.saturating_sub(1), steps].map(self.rates());
        if [before, next].iter().all(|rate| (rate - last).abs() > 1e-6 * last) {
            tracing::warn!(
                "the learning rate was {last:.2e} at the last update, and goes on at {next:.2e}, since \
                 it or its schedule has changed. A schedule that spans the run stretches with it; to \
                 stay near the old rate, give a lower one"
            );
        }
    }

    /// Counts its updates, if none is skipped.
    pub(crate) fn most_updates(&self) -> u64 {
        let by_epochs = self.updates_per_epoch().map(|each| each.saturating_mul(self.epochs));
        self.steps.min(by_epochs.unwrap_or(u64::MAX))
    }

    /// Describes the phase, as in
    /// `450 updates of 64 samples (4 micro-batches of up to 16), 45 to an epoch`.
    pub(crate) fn describe(&self, max_updates: u64) -> String {
        let work = &self.update;
        let samples = work.samples().min(self.epoch_samples.unwrap_or(usize::MAX));
        let mut text = self.name.iter().map(|name| format!("At {name}: ")).collect::<String>();
        text += &format!(
            "{} of {}{} ({} of up to {})",
            counted(self.most_updates().min(max_updates), "update"),
            if self.epoch_updates.is_some() { "up to " } else { "" },
            counted(samples, "sample"),
            counted(work.micro_batches, "micro-batch"),
            work.rows
        );
        match self.updates_per_epoch() {
            Some(updates) => format!("{text}, {} to an epoch", count(updates)),
            None if self.epochs == u64::MAX => text,
            None => format!("{text}, unless {} end first", counted(self.epochs, "epoch")),
        }
    }

    fn updates_per_epoch(&self) -> Option<u64> {
        self.epoch_updates
            .or_else(|| Some(self.epoch_samples?.div_ceil(self.update.samples()) as u64))
    }
}

fn steps_done(start: PhaseStart, progress: &Progress, counts_skipped: bool) -> u64 {
    match counts_skipped {
        true => progress.updates() - start.updates,
        false => progress.applied() - start.applied,
    }
}
