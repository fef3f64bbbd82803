//! What `baton train` prints when it ends.

use std::path::Path;

use serde_json::{Value, json};

use super::epochs::Trainer;
use super::journal::metrics_table;
use crate::console::counted;
use crate::signals::{self, Signal};
use crate::{Outcome, run_folder};

pub fn after_training(
    trainer: &Trainer,
    run: &Path,
    checkpoint: &Path,
    devices: Value,
    changes: &[String],
) -> Outcome {
    let (state, updates) = (&trainer.state, trainer.pipeline.progress().updates());
    let (samples_per_second, signal) = (trainer.journal.samples_per_second(), signals::received());
    let mut text = format!("Trained for {}", counted(updates, "update"));
    text.extend(state.last_loss.map(|loss| format!(", to a loss of {loss:.4}")));
    text.extend(samples_per_second.map(|speed| format!(", at {speed:.1} samples a second")));
    text.extend(state.metrics.as_ref().map(|metrics| format!("\n{}", metrics_table(metrics))));
    text += &format!("\nThe checkpoint is {}", checkpoint.display());
    text.extend(signal.map(|by| format!("\nStopped by {}. Add --resume to go on", by.name())));
    let json = json!({
        "updates": updates,
        "loss": state.last_loss,
        "samples_per_second": samples_per_second,
        "run_dir": run.to_string_lossy(),
        "checkpoint": checkpoint.to_string_lossy(),
        "metrics": state.metrics,
        "skipped_samples": state.skipped_samples,
        "changes": changes,
        "signal": signal.map(Signal::name),
        "devices": devices,
    });
    Outcome { json, text }
}

/// The same keys, for a run that a signal ended while it was starting.
pub fn before_training(run: &Path, signal: Signal) -> Outcome {
    let newest =
        run_folder::newest(run).ok().flatten().and_then(|folder| run_folder::open_checkpoint(&folder).ok());
    let json = json!({
        "updates": newest.as_ref().map_or(0, |checkpoint| checkpoint.progress().updates()),
        "loss": null,
        "samples_per_second": null,
        "run_dir": run.to_string_lossy(),
        "checkpoint": newest.as_ref().map(|checkpoint| checkpoint.folder().to_string_lossy()),
        "metrics": null,
        "skipped_samples": null,
        "changes": [],
        "signal": signal.name(),
        "devices": [],
    });
    let text = format!("Stopped by {} before training began; nothing was changed", signal.name());
    Outcome { json, text }
}
