//! Holds the training loop's part of a checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

use crate::config::Monitor;

/// The validation set's fingerprint is stored under this name.
pub const VALIDATION_SET: &str = "the contents or scoring of the validation set";

/// Each key says what its fingerprint is of.
pub type Fingerprints = BTreeMap<String, String>;

/// Holds the settings that decide a run's result, by key.
pub type RunSettings = BTreeMap<String, Value>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunState {
    pub phase: PhaseStart,
    /// A resume finds the phase by this name, even if the config has gained or lost other phases.
    pub phase_name: Option<String>,
    /// This counts the finished epochs of all phases.
    pub epochs_done: u64,
    /// This many samples of the unfinished epoch are done.
    pub position: usize,
    pub best: Option<Best>,
    /// It counts validations, where those do not go by epochs.
    pub epochs_since_best: u64,
    pub threads: usize,
    pub physical_devices: usize,
    pub last_loss: Option<f64>,
    /// These are the last validation's metrics, if the weights have not changed since.
    pub metrics: Option<Value>,
    pub skipped_samples: u64,
    /// A resume cuts `metrics.jsonl` and `skipped.jsonl` back to these lengths.
    pub log_bytes: [u64; 2],
    #[serde(rename = "recipe")]
    pub settings: RunSettings,
    /// Each is the last that was known under its name. Checkpoint format 1 has none.
    #[serde(default)]
    pub fingerprints: Fingerprints,
    /// This is the learning rate of this phase's last update. Checkpoint format 1 has none.
    #[serde(default)]
    pub last_rate: Option<f64>,
}

/// Names the phase that a run is in, and what had been done when that began.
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
    /// This names the scored figure, as `trainer.monitor` writes it.
    pub monitor: String,
    /// This is the name of the checkpoint's folder.
    pub checkpoint: String,
}

impl RunState {
    /// Records the last validation, which is of that `checkpoint`, and tells whether it is the best
    /// so far. One without the monitored figure does not count.
    pub(crate) fn judge(&mut self, monitor: &Monitor, checkpoint: String) -> bool {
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
        let differs =
            |name: &&String| self.fingerprints.get(*name).is_some_and(|old| *old != now[*name]);
        let changed: Vec<_> = now.keys().filter(differs).cloned().collect();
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

    pub(crate) fn forget_best_unless_of(&mut self, monitor: Option<&Monitor>) {
        let monitor = monitor.map(ToString::to_string);
        if let Some(best) = self.best.take_if(|best| Some(&best.monitor) != monitor.as_ref()) {
            warn!("the run monitored \"{}\", so its best score no longer counts", best.monitor);
            self.epochs_since_best = 0;
        }
    }
}
