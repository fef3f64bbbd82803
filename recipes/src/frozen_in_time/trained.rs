//! Fits a training config to the commands that use a trained model.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_trainer::config::remove_key;
use baton_trainer::trained::Trained;
use baton_trainer::{Job, JobLoader};
use serde_json::{Value, json};

use super::config::{IMAGE_SETS, IMAGE_TEXT_MODEL, SOURCE_KEYS, TEXT_MODEL, image_text};
use super::published_sizes;
use super::task::KEPT_FILES;

const LOADERS: [&str; 3] = ["training", "inference", "args"];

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
        drop_sets(document, &LOADERS);
        if let Some(args) = document.pointer_mut("/arch/args") {
            remove_key(args, "load_checkpoint");
        }
        give_frames_back(document);
    };
    Trained::for_files(loader, checkpoint, config, &adapt, published_sizes::document)
}

/// An image-text model that was trained on single frames still takes a video as the mean of several.
fn give_frames_back(document: &mut Value) {
    let args = &document["arch"]["args"];
    let (frames, has_time) =
        (&args["video_params"]["num_frames"], &args["video_params"]["time_attention"]);
    if !args["image_text_model"].is_string() || (*frames != 1 && *has_time != false) {
        return;
    }
    let forget_one_frame = |block: &mut Value| {
        if block["video_params"]["num_frames"] == 1 {
            remove_key(&mut block["video_params"], "num_frames");
        }
    };
    blocks(document, &LOADERS).for_each(forget_one_frame);
    forget_one_frame(&mut document["arch"]["args"]);
    document["arch"]["args"]["video_params"]["time_attention"] = false.into();
}

/// Finds the text model or the image-text model in a run or a model's folder, with the key that names it.
pub fn kept_files(home: &Path) -> Option<(String, PathBuf)> {
    let is_kept = KEPT_FILES.iter().all(|name| home.join(name).is_file());
    let folder = if is_kept { home.join("text") } else { home.to_owned() };
    let key = if image_text::is_in(&folder) {
        IMAGE_TEXT_MODEL
    } else {
        is_kept.then_some(TEXT_MODEL)?
    };
    Some((key.to_owned(), folder))
}

/// Leaves no word of the user's own files in a config.
pub fn forget_sets(document: &mut Value) {
    drop_sets(document, &LOADERS);
    for loader in blocks(document, &LOADERS) {
        ["cut", "hold_out", "subsample"].into_iter().for_each(|key| remove_key(loader, key));
        for (key, value) in
            [("dataset_name", "Manifest"), ("data_dir", "."), ("manifest", "test.csv")]
        {
            loader[key] = value.into();
        }
    }
    for (block, key) in [("video_params", "weights"), ("text_params", "model")] {
        let block = document.pointer_mut(&format!("/arch/args/{block}"));
        block.into_iter().for_each(|block| remove_key(block, key));
    }
}

/// Points these loaders at synthetic data. They keep how they sample.
fn drop_sets(document: &mut Value, unused: &[&str]) {
    for loader in blocks(document, unused) {
        let name = loader["dataset_name"].as_str().unwrap_or_default().trim();
        let has_images = IMAGE_SETS.iter().any(|set| set.eq_ignore_ascii_case(name));
        if has_images && (loader["video_params"].is_object() || loader["video_params"].is_null()) {
            loader["video_params"]["num_frames"] = json!(1);
        }
        SOURCE_KEYS.into_iter().filter(|&key| key != "cut").for_each(|key| remove_key(loader, key));
        loader["dataset_name"] = "synthetic".into();
    }
}

/// Yields the loaders' blocks that have one of these names.
fn blocks<'a>(document: &'a mut Value, names: &[&str]) -> impl Iterator<Item = &'a mut Value> {
    let entries = match document.get_mut("data_loader") {
        Some(Value::Array(entries)) => &mut entries[..],
        only => only.map_or(&mut [][..], std::slice::from_mut),
    };
    let all = entries.iter_mut().filter_map(Value::as_object_mut).flatten();
    all.filter(|(name, block)| names.contains(&name.as_str()) && block.is_object()).map(|it| it.1)
}
