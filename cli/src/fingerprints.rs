//! What a task's data, tokenizer and model are, so that two ranks, or a run and its resume, can tell
//! that theirs differ. Sizes and paths cannot: a sorted table has the same of both.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_data::Fingerprint;
use serde_json::Value;

use crate::ranks;
use crate::train::Task;

pub const TRAINING_SET: &str = "the contents of the training set";
/// With the settings that decide its scores.
pub const VALIDATION_SET: &str = "the contents or scoring of the validation set";

/// By what each is of.
pub type Fingerprints = BTreeMap<String, String>;

/// Fails unless every rank has the same.
pub fn agreed(task: &dyn Task) -> Result<Fingerprints> {
    ranks::same(Value::from_iter(task.data_sizes()))?;
    let own = ranks::agree("the fingerprints", of(task))?;
    ranks::same(Value::from_iter(own.clone()))?;
    Ok(own)
}

/// For a command that stores none, and so needs them only among several ranks.
pub fn compare_between_ranks(task: &dyn Task) -> Result<()> {
    if ranks::is_alone() { Ok(()) } else { agreed(task).map(drop) }
}

/// The names of those that both have, and that differ.
pub fn changed(before: &Fingerprints, now: &Fingerprints) -> Vec<String> {
    let differs = |(name, new): &(&String, _)| before.get(*name).is_some_and(|old| old != *new);
    now.iter().filter(differs).map(|(name, _)| name.clone()).collect()
}

fn of(task: &dyn Task) -> Result<Fingerprints> {
    let mut all = task.fingerprints()?;
    // The tokenizer, and any sizes that the config does not give.
    for (name, contents) in task.files()? {
        all.push((format!("the contents of {name}"), Fingerprint::of(contents)));
    }
    Ok(all.into_iter().map(|(name, fingerprint)| (name, fingerprint.to_string())).collect())
}
