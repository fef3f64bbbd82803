//! `baton eval` scores a trained model on its config's inference set.

use anyhow::{Context, Result};
use baton_recipes::model_of;
use baton_trainer::text::{counted, metrics_table};
use baton_trainer::trained::{ModelSource, Trained, list_skipped};
use baton_trainer::{JobLoader, Outcome, Use, Validation};
use serde_json::{Value, json};

pub fn run(loader: &JobLoader, source: &ModelSource) -> Result<Outcome> {
    let adapt = |document: &mut Value| {
        model_of(document).iter().for_each(|model| (model.adapt_for_eval)(document))
    };
    let trained = Trained::for_dataset(loader, source, "eval", &adapt)?;
    let task = trained.job.open(Use::Evaluation)?;
    let mut pipeline = trained.pipeline(&*task)?;
    let Validation { metrics, items, skipped, .. } =
        task.validate(None, &mut pipeline)?.context("the task has no inference set")?;
    let replayed_passes = baton_trainer::setup::replayed_passes(&loader.session.ranks, &pipeline)?;
    let checkpoint = trained.checkpoint();
    let scored = checkpoint.as_deref().unwrap_or("The untrained model");
    let mut text = format!("{scored} on {}", counted(items, "item"));
    if !skipped.is_empty() {
        text += &format!(", without {}", counted(skipped.len(), "unreadable file"));
    }
    Ok(Outcome {
        text: format!("{text}\n{}", metrics_table(&metrics)),
        json: json!({"checkpoint": checkpoint, "items": items, "metrics": metrics, "replayed_passes": replayed_passes, "skipped": list_skipped(&skipped)}),
    })
}
