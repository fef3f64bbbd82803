//! `baton eval`.

use anyhow::{Context, Result};
use serde_json::json;

use super::trained::Trained;
use crate::Outcome;
use crate::args::InferenceArguments;
use crate::config::{Inference, Use};
use crate::console::counted;
use crate::train::{Validation, metrics_table};

pub fn run(arguments: &InferenceArguments) -> Result<Outcome> {
    let trained = Trained::for_dataset(arguments, Inference::Eval)?;
    let task = trained.config.open(Use::Evaluation)?;
    let mut pipeline = trained.pipeline(&*task, &arguments.machine)?;
    let Validation { metrics, items, skipped, .. } =
        task.validate(None, &mut pipeline)?.context("the task has no inference set")?;
    let replayed_passes = crate::setup::replayed_passes(&pipeline)?;
    let checkpoint = trained.checkpoint();
    let scored = checkpoint.as_deref().unwrap_or("The untrained model");
    let mut text = format!("{scored} on {}", counted(items, "item"));
    if !skipped.is_empty() {
        text += &format!(", without {}", counted(skipped.len(), "unreadable file"));
    }
    Ok(Outcome {
        text: format!("{text}\n{}", metrics_table(&metrics)),
        json: json!({"checkpoint": checkpoint, "items": items, "metrics": metrics, "replayed_passes": replayed_passes, "skipped": super::list_skipped(&skipped)}),
    })
}
