//! The training loop's part of a checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

use crate::config::Monitor;
use crate::fingerprints::{self, Fingerprints, VALIDATION_SET};

/// The settings that decide a run's result, by key.
pub type Recipe = BTreeMap<String, Value>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunState {
    pub phase: PhaseStart,
    /// By which a resume finds the phase, if the config has gained or lost others.
    pub phase_name: Option<String>,
    /// Of all phases.
    pub epochs_done: u64,
    /// Samples of the next epoch that are done.
    pub position: usize,
    pub best: Option<Best>,
    /// Counts validations, where those do not go by epochs.
    pub epochs_since_best: u64,
    pub threads: usize,
    pub physical_devices: usize,
    pub last_loss: Option<f64>,
    /// The last validation's, if the weights have not changed since.
    pub metrics: Option<Value>,
    pub skipped_samples: u64,
    /// The lengths of `metrics.jsonl` and `skipped.jsonl`, to which a resume cuts them back.
    pub log_bytes: [u64; 2],
    pub recipe: Recipe,
    /// The last known of each. Checkpoint format 1 has none.
    #[serde(default)]
    pub fingerprints: Fingerprints,
    /// The learning rate of this phase's last update. Checkpoint format 1 has none.
    #[serde(default)]
    pub last_rate: Option<f64>,
}

/// The phase that a run is in, and what had been done when that began.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct PhaseStart {
    pub index: usize,
    pub epochs: u64,
    pub updates: u64,
    pub applied: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Best {
    pub score: f64,
    /// What the score is of, as `trainer.monitor` writes it.
    pub monitor: String,
    /// The name of its folder.
    pub checkpoint: String,
}

impl RunState {
    /// Whether the last validation, of that checkpoint, is the best so far. One without the monitored
    /// figure does not count.
    pub fn judge(&mut self, monitor: &Monitor, checkpoint: String) -> bool {
        let Monitor { maximises, group, name } = monitor;
        let Some(score) = self.metrics.as_ref().and_then(|all| all.get(group)?.get(name)) else {
            return false;
        };
        // As published, a tie counts as an improvement.
        let improves = |&score: &f64| {
            let best = self.best.as_ref().map_or(score, |best| best.score);
            if *maximises { score >= best } else { score <= best }
        };
        // A figure that is not finite is null, and is never the best.
        let Some(score) = score.as_f64().filter(improves) else {
            self.epochs_since_best += 1;
            return false;
        };
        self.best = Some(Best { score, monitor: monitor.to_string(), checkpoint });
        self.epochs_since_best = 0;
        true
    }

    /// Takes the fingerprints of a run that starts or goes on, and returns the names of those that
    /// have changed. Scores of another validation set stop counting.
    pub fn take_fingerprints(&mut self, now: Fingerprints) -> Vec<String> {
        let changed = fingerprints::changed(&self.fingerprints, &now);
        if changed.iter().any(|name| name == VALIDATION_SET) {
            (self.metrics, self.epochs_since_best) = (None, 0);
            if let Some(Best { checkpoint, .. }) = self.best.take() {
                warn!(
                    "the validation set or its scoring has changed, so the best score no longer counts. \
                     Its checkpoint, {checkpoint}, will be removed like any other; export it to keep it"
                );
            }
        }
        self.fingerprints.extend(now);
        changed
    }

    pub fn forget_best_unless_of(&mut self, monitor: Option<&Monitor>) {
        let monitor = monitor.map(ToString::to_string);
        if let Some(best) = self.best.take_if(|best| Some(&best.monitor) != monitor.as_ref()) {
            warn!("the run monitored \"{}\", so its best score no longer counts", best.monitor);
            self.epochs_since_best = 0;
        }
    }
}
