//! Fits a training config to the commands that use a trained model.

use std::path::Path;

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_trainer::config::remove_key;
use baton_trainer::trained::Trained;
use baton_trainer::{Job, JobLoader};
use serde_json::Value;

use super::config::SOURCE_KEYS;
use super::published_sizes;

pub fn drop_training_set(document: &mut Value) {
    drop_sets(document, &["training"]);
}

/// Loads a model for files that no dataset lists.
pub fn for_files(
    loader: &JobLoader,
    checkpoint: &Path,
    config: Option<&Path>,
) -> Result<(Job, TensorFile)> {
    let adapt = |document: &mut Value| {
        drop_sets(document, &["training", "inference", "args"]);
        if let Some(args) = document.pointer_mut("/arch/args") {
            remove_key(args, "load_checkpoint");
        }
    };
    Trained::for_files(loader, checkpoint, config, &adapt, published_sizes::document)
}

/// Points these loaders at synthetic data. They keep how they sample.
fn drop_sets(document: &mut Value, unused: &[&str]) {
    let entries = match document.get_mut("data_loader") {
        Some(Value::Array(entries)) => &mut entries[..],
        only => only.map_or(&mut [][..], std::slice::from_mut),
    };
    for entry in entries {
        for loader in unused {
            if let Some(Value::Object(keys)) = entry.get_mut(loader) {
                keys.retain(|key, _| key == "cut" || !SOURCE_KEYS.contains(&key.as_str()));
                keys.insert("dataset_name".to_owned(), "synthetic".into());
            }
        }
    }
}
