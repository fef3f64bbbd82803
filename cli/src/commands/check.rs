//! `baton check` finds what a run would meet in its data, and fetches its model's files.

use std::num::NonZeroU16;

use anyhow::Result;
use baton_trainer::error::OrBadInput;
use baton_trainer::{Job, Outcome, Use};
use serde_json::{Value, json};

/// A model whose runs skip nothing has no check of its own, and refuses the data at its first fault.
pub fn run(job: &Job, workers: Option<NonZeroU16>) -> Result<Outcome> {
    if let Some(own) = baton_recipes::model_of(&job.document).and_then(|model| model.check) {
        return own(job, workers);
    }
    let task = job.open(Use::Check)?;
    task.find_weights(&task.spec()?.model, None)?.check().or_bad_input()?;
    let sizes = task.data()?.sizes;
    let lines: String = sizes.iter().map(|(what, size)| format!("{what}: {size}\n")).collect();
    Ok(Outcome {
        json: json!({"ok": true, "sizes": Value::from_iter(sizes)}),
        text: format!("{lines}The data can be read, and the model's files are on this machine"),
    })
}
