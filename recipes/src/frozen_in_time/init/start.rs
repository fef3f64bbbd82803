//! Chooses the model that `init` starts from, and fits it to the kind of data.

use std::path::{Path, absolute};

use anyhow::Result;
use baton_data::storage;
use baton_trainer::config::{literal_path, remove_key};
use baton_trainer::error::OrBadInput;
use baton_trainer::trained::own_config;
use baton_trainer::{Job, JobLoader, model_folder};
use serde_json::{Value, json};
use tracing::info;

use super::Arguments;
use super::sets::Sets;
use crate::frozen_in_time::config::{Dialect, FrozenInTimeConfig, LoaderConfig};
use crate::frozen_in_time::trained;

const IMAGE_TEXT: &str = include_str!("../../../../configs/siglip.json");
const PUBLISHED: &str = include_str!("../../../../configs/finetune.json");

/// Returns a config that lacks only its sets and its sizes. It also returns the key of the training
/// loader, which tells the dialect and so the model's defaults.
pub fn document(
    arguments: &Arguments,
    loader: &JobLoader,
    sets: &Sets,
) -> Result<(Value, &'static str)> {
    let (mut document, training_key) = match &arguments.from {
        Some(checkpoint) => of_checkpoint(checkpoint, arguments.config.as_deref(), loader)?,
        None => (template(!arguments.published), "training"),
    };
    document["trainer"]["keep_start"] = true.into();
    if sets.parts.iter().all(|part| part.has_only_pictures) {
        info!("All files are pictures, so a sample is one frame");
        for key in [training_key, "inference"] {
            document["data_loader"][key]["video_params"]["num_frames"] = 1.into();
        }
        let args = &mut document["arch"]["args"];
        if args["image_text_model"].is_string() && args["video_params"]["time_attention"] == true {
            args["video_params"]["time_attention"] = false.into();
            remove_key(&mut document["optimizer"]["args"], "group_lr");
        }
    }
    if sets.parts[0].has_labels {
        info!("Many items have the same caption, as class labels do. They will count as matches");
        document["loss"]["args"]["same_captions_match"] = true.into();
        // A class finds one of its many items long before each item finds its class.
        document["trainer"]["monitor"] = "max v2t_metrics@R1".into();
    }
    Ok((document, training_key))
}

fn template(is_image_text: bool) -> Value {
    serde_json::from_str(if is_image_text { IMAGE_TEXT } else { PUBLISHED }).expect("it is JSON")
}

fn of_checkpoint(
    checkpoint: &Path,
    config: Option<&Path>,
    loader: &JobLoader,
) -> Result<(Value, &'static str)> {
    let is_elsewhere = storage::is_remote(checkpoint) || model_folder::is_on_the_hub(checkpoint);
    let checkpoint =
        if is_elsewhere { checkpoint.to_owned() } else { absolute(checkpoint).or_bad_input()? };
    let (job, weights) = trained::for_files(loader, &checkpoint, config)?;
    let (settings, place) = (FrozenInTimeConfig::of(&job)?, literal_path(&checkpoint)?);
    let mut document = template(settings.is_image_text);
    if settings.is_image_text && config.is_none() && own_config(loader, &weights)?.is_none() {
        let is_file = checkpoint.is_file();
        document["arch"]["args"]["image_text_model"] = if is_file {
            job.document["arch"]["args"]["image_text_model"].clone()
        } else {
            place.into()
        };
        return Ok((document, "training"));
    }
    let training_key = take_model(&job, &mut document)?;
    // A run checks that this exists, so a model from the hub is named by its copy here.
    let copy = model_folder::of_weights(weights.path())
        .filter(|_| model_folder::is_on_the_hub(&checkpoint));
    let place = copy.map_or(Ok(place), |folder| literal_path(&folder))?;
    let args = &mut document["arch"]["args"];
    remove_key(args, "freeze");
    args["load_checkpoint"] = place.into();
    Ok((document, training_key))
}

/// Gives the template a trained model's sizes, its loss and its way of preparing frames, and returns the
/// key of the training loader. An image-text model that knows no time yet keeps the template's frames.
fn take_model(job: &Job, document: &mut Value) -> Result<&'static str> {
    let (settings, source) = (FrozenInTimeConfig::of(job)?, &job.document);
    let training_key = if settings.dialect == Dialect::Original { "args" } else { "training" };
    let video = &settings.model.video;
    let gains_time = settings.is_image_text && (!video.attends_over_time || video.max_frames == 1);
    let (template, with_time) = (
        document["data_loader"]["training"].take(),
        document["arch"]["args"]["video_params"].take(),
    );
    document["data_loader"] = json!({});
    let sampled = [&settings.training[..], settings.inference_or_training()]
        .map(LoaderConfig::with_most_frames);
    for (key, sampled) in [training_key, "inference"].into_iter().zip(sampled) {
        let (mut loader, pointer) = (template.clone(), sampled.pointer() + "/tsfm_params");
        if !gains_time {
            loader["video_params"]["num_frames"] = sampled.frames.into();
        }
        loader["tsfm_params"] = source.pointer(&pointer).cloned().unwrap_or(json!({}));
        document["data_loader"][key] = loader;
    }
    for block in ["arch", "s3", "gcp"].into_iter().filter(|block| source[block].is_object()) {
        document[block] = source[block].clone();
    }
    // Only time attention that is still to be learned is named, so pictures can do without that.
    match gains_time {
        true => document["arch"]["args"]["video_params"] = with_time,
        false if settings.is_image_text => {
            remove_key(&mut document["arch"]["args"]["video_params"], "time_attention")
        }
        false => {}
    }
    document["loss"] = source["loss"].clone();
    document["loss"]["args"]["negatives"] = "batch".into();
    remove_key(&mut document["loss"]["args"], "same_captions_match");
    Ok(training_key)
}
