//! Compares a task's data and tokenizer between ranks. Sizes and paths are not enough: a sorted table
//! has the same of both.

use anyhow::Result;
use baton_data::Fingerprint;
use serde_json::Value;

use crate::run_folder::{Fingerprints, VALIDATION_SET};
use crate::session::Ranks;
use crate::task::{DataSummary, Task};

/// A task with one training set gives its fingerprint this name.
pub const TRAINING_SET: &str = "the contents of the training set";

/// Returns the task's data summary and all its fingerprints. It fails unless every rank has the same.
pub(crate) fn agreed(ranks: &Ranks, task: &dyn Task) -> Result<(DataSummary, Fingerprints)> {
    let data = ranks.agree("the fingerprints", task.data())?;
    let mut all = Fingerprints::from_iter(data.fingerprints.clone());
    all.extend(data.validation_fingerprint.clone().map(|it| (VALIDATION_SET.to_owned(), it)));
    // These files hold the tokenizer, and any sizes that the config does not give.
    for (name, contents) in &data.files {
        all.insert(format!("the contents of {name}"), Fingerprint::of(contents).to_string());
    }
    ranks.same(Value::from_iter(data.sizes.clone()))?;
    ranks.same(Value::from_iter(all.clone()))?;
    Ok((data, all))
}
