//! The training loop's part of a checkpoint.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tracing::warn;

use crate::config::Monitor;

/// The settings that decide a run's result, by key.
pub type Recipe = BTreeMap<String, Value>;

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunState {
    pub epochs_done: u64,
    /// Samples of the next epoch that are done.
    pub position: usize,
    pub best: Option<Best>,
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
    pub fn forget_best_unless_of(&mut self, monitor: Option<&Monitor>) {
        let monitor = monitor.map(ToString::to_string);
        if let Some(best) = self.best.take_if(|best| Some(&best.monitor) != monitor.as_ref()) {
            warn!("the run monitored \"{}\", so its best score no longer counts", best.monitor);
            self.epochs_since_best = 0;
        }
    }
}
