//! Puts together what `baton train` prints when it ends.

use std::path::Path;

use baton_data::storage;
use serde_json::json;

use super::epochs::Trainer;
use crate::config::TrainerConfig;
use crate::run_folder;
use crate::session::{Outcome, Signal};
use crate::text::{counted, metrics_table, shell_line};

pub fn after_training(
    trainer: &Trainer,
    run: &Path,
    checkpoint: &Path,
    changes: &[String],
) -> Outcome {
    let (state, updates) = (&trainer.state, trainer.pipeline.progress().updates());
    let (samples_per_second, signal) =
        (trainer.logger.samples_per_second(), trainer.job.session.signal());
    let mut text = format!("Trained for {}", counted(updates, "update"));
    text.extend(state.last_loss.map(|loss| format!(", to a loss of {loss:.4}")));
    text.extend(samples_per_second.map(|speed| format!(", at {speed:.1} samples a second")));
    text.extend(trainer.logger.data_wait.complaint().map(|line| format!("\nDuring that, {line}")));
    text.extend(state.metrics.as_ref().map(|metrics| format!("\n{}", metrics_table(metrics))));
    text += &format!("\nThe checkpoint is {}", checkpoint.display());
    let best = state.best.as_ref();
    if updates > 0 && best.is_some_and(|best| best.checkpoint.starts_with("update-00000000-")) {
        text += "\nNo validation has beaten the start, so the run's best is the model that it began with";
    }
    let wandb_sync = wandb_sync(trainer.job.trainer(), run);
    if let Some(line) = &wandb_sync {
        text += &format!("\nFor Weights & Biases, with wandb 0.29 or older: {line}");
    }
    text.extend(signal.map(|by| format!("\nStopped by {}. Add --resume to go on", by.name())));
    let json = json!({
        "updates": updates,
        "loss": state.last_loss,
        "samples_per_second": samples_per_second,
        "data_wait": trainer.logger.data_wait.share(),
        "run_dir": run.to_string_lossy(),
        "checkpoint": checkpoint.to_string_lossy(),
        "metrics": state.metrics,
        "skipped_samples": state.skipped_samples,
        "changes": changes,
        "signal": signal.map(Signal::name),
        "devices": trainer.split_recorder.view.devices,
        "replayed_passes": trainer.split_recorder.replayed_passes,
        "wandb_sync": wandb_sync,
    });
    Outcome { json, text }
}

/// Returns the command that uploads the run's event files. It reads only local ones, and 0.30 has
/// dropped it.
fn wandb_sync(trainer: &TrainerConfig, run: &Path) -> Option<String> {
    let folder =
        if storage::is_remote(run) { "COPY_OF_THE_RUN".into() } else { run.to_string_lossy() };
    let project = trainer.wandb_project.as_ref().filter(|_| !trainer.logs_live)?;
    Some(shell_line(&["wandb", "sync", "--sync-tensorboard", "--project", project, &folder]))
}

/// Returns an outcome with the keys of [`after_training`], for a run that a signal ended while it
/// was starting.
pub fn before_training(run: &Path, signal: Signal) -> Outcome {
    let folder = run_folder::newest(run).ok().flatten();
    let newest = folder.and_then(|folder| run_folder::open_checkpoint(&folder).ok());
    let json = json!({
        "updates": newest.as_ref().map_or(0, |checkpoint| checkpoint.progress().updates()),
        "loss": null,
        "samples_per_second": null,
        "data_wait": null,
        "run_dir": run.to_string_lossy(),
        "checkpoint": newest.as_ref().map(|checkpoint| checkpoint.folder().to_string_lossy()),
        "metrics": null,
        "skipped_samples": null,
        "changes": [],
        "signal": signal.name(),
        "devices": [],
        "replayed_passes": 0,
        "wandb_sync": null,
    });
    let text = format!("Stopped by {} before training began; nothing was changed", signal.name());
    Outcome { json, text }
}
