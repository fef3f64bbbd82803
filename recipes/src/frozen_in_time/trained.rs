//! Fits a training config to the commands that use a trained model.

use std::path::Path;

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_trainer::config::remove_key;
use baton_trainer::trained::Trained;
use baton_trainer::{Job, JobLoader};
use serde_json::Value;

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
    let block = if document["data_loader"].is_array() { "data_loader/0" } else { "data_loader" };
    for loader in unused {
        if let Some(Value::Object(keys)) = document.pointer_mut(&format!("/{block}/{loader}")) {
            keys.retain(|key, _| !matches!(key.as_str(), "data_dir" | "metadata_dir" | "manifest"));
            keys.insert("dataset_name".to_owned(), "synthetic".into());
        }
    }
}
