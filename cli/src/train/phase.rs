//! A stretch of a run with one graph, one optimizer and one learning-rate schedule.

use std::sync::Arc;

use baton_runtime::{Optimizer, Progress};

use crate::console::{count, counted};
use crate::run_folder::PhaseStart;
use crate::setup::Workload;

/// The learning rate of the update that follows this many of the phase's steps.
pub type Rate = Arc<dyn Fn(u64) -> f64 + Send + Sync>;

/// It ends after its `epochs` or its `steps`, whichever comes first. Weights, optimizer state and
/// loss scale carry over to the next.
pub struct Phase {
    /// For a run that has several.
    pub name: Option<String>,
    pub graph: String,
    /// But for its learning rate.
    pub optimizer: Optimizer,
    pub rate: Rate,
    pub epochs: u64,
    pub steps: u64,
    /// Whether an update that overflows counts as a step.
    pub counts_skipped: bool,
    /// If it is known, and the same in all epochs. For messages.
    pub epoch_samples: Option<usize>,
}

impl Phase {
    /// One without an end, in which every update is a step.
    pub fn new(graph: &str, optimizer: Optimizer, rate: Rate) -> Self {
        Self {
            name: None,
            graph: graph.to_owned(),
            optimizer,
            rate,
            epochs: u64::MAX,
            steps: u64::MAX,
            counts_skipped: true,
            epoch_samples: None,
        }
    }

    pub(super) fn optimizer_from(&self, start: PhaseStart) -> Optimizer {
        let (mut optimizer, rate, counts_skipped) =
            (self.optimizer.clone(), self.rate.clone(), self.counts_skipped);
        optimizer.learning_rate =
            Arc::new(move |progress| rate(steps_done(start, progress, counts_skipped)));
        optimizer
    }

    pub(super) fn steps_left(&self, start: PhaseStart, progress: &Progress) -> u64 {
        self.steps.saturating_sub(steps_done(start, progress, self.counts_skipped))
    }

    /// For a resume. A schedule that spans the run is another one once the run is longer.
    pub(super) fn warn_of_another_rate(&self, last: f64, start: PhaseStart, progress: &Progress) {
        let steps = steps_done(start, progress, self.counts_skipped);
        // The last update may have been skipped, and then be no step.
        let [before, next] = [steps.saturating_sub(1), steps].map(|step| (self.rate)(step));
        if [before, next].iter().all(|rate| (rate - last).abs() > 1e-6 * last) {
            tracing::warn!(
                "the learning rate was {last:.2e} at the last update, and goes on at {next:.2e}, since \
                 it or its schedule has changed. A schedule that spans the run stretches with it; to \
                 stay near the old rate, give a lower one"
            );
        }
    }

    /// If none is skipped. `work` is its largest update.
    pub(super) fn most_updates(&self, work: &Workload) -> u64 {
        let by_epochs = self.updates_per_epoch(work).map(|each| each.saturating_mul(self.epochs));
        self.steps.min(by_epochs.unwrap_or(u64::MAX))
    }

    /// `450 updates of 64 samples (4 micro-batches of up to 16), 45 to an epoch`.
    pub(super) fn describe(&self, work: &Workload, max_updates: u64) -> String {
        let samples = work.samples().min(self.epoch_samples.unwrap_or(usize::MAX));
        let mut text = self.name.iter().map(|name| format!("At {name}: ")).collect::<String>();
        text += &format!(
            "{} of {} ({} of up to {})",
            counted(self.most_updates(work).min(max_updates), "update"),
            counted(samples, "sample"),
            counted(work.micro_batches, "micro-batch"),
            work.rows
        );
        match self.updates_per_epoch(work) {
            Some(updates) => format!("{text}, {} to an epoch", count(updates)),
            None if self.epochs == u64::MAX => text,
            None => format!("{text}, unless {} end first", counted(self.epochs, "epoch")),
        }
    }

    fn updates_per_epoch(&self, work: &Workload) -> Option<u64> {
        Some(self.epoch_samples?.div_ceil(work.samples()) as u64)
    }
}

fn steps_done(start: PhaseStart, progress: &Progress, counts_skipped: bool) -> u64 {
    match counts_skipped {
        true => progress.updates() - start.updates,
        false => progress.applied() - start.applied,
    }
}
