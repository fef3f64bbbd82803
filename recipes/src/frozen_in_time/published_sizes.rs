//! Makes a config for a weights file that comes without one.

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_stages::frozen_in_time::weights::{is_of_time, published_names};
use baton_trainer::error::OrBadInput;
use baton_trainer::{bad_input, model_folder};
use serde_json::{Value, json};

use super::config::image_text;

/// The published towers have this width. Shapes do not tell the heads of any other.
const WIDTH: i64 = 768;
const BATCH_SIZE: usize = 4;
/// The pipeline fills and drains once in a call, which costs little among this many.
const MICRO_BATCHES_PER_CALL: usize = 32;

/// Returns a config for weights in an image-text model's folder, or for those of the published towers.
pub fn document(file: &TensorFile) -> Result<Value> {
    let shapes = file.shapes();
    if model_folder::of_weights(file.path()).is_some_and(|folder| image_text::is_in(&folder)) {
        // The folder's own files give all else.
        let video = json!({"time_attention": shapes.keys().any(|name| is_of_time(name))});
        let mut document = with_arguments(json!({"video_params": video}), "training");
        document["pipeline"]["inference"]["batches_per_step"] = MICRO_BATCHES_PER_CALL.into();
        return Ok(document);
    }
    if shapes.keys().any(|name| name.starts_with("vision_model.")) {
        return Err(bad_input!(
            "{} has the weights of an image-text model, without its other files. Give the model's folder, \
             such as one of `baton export --folder`, or its config with --config",
            file.path().display()
        ));
    }
    of_published_towers(file)
}

fn with_arguments(args: Value, training_key: &str) -> Value {
    json!({
        "arch": {"precision": "32.32", "args": args},
        "data_loader": {training_key: {"dataset_name": "synthetic", "batch_size": BATCH_SIZE}},
        "optimizer": {"args": {"lr": 0}},
        "trainer": {"epochs": 1},
    })
}

/// Takes the sizes that the tensors' shapes give, and the published values for all else.
fn of_published_towers(file: &TensorFile) -> Result<Value> {
    let (names, shapes, path) =
        (published_names(file).or_bad_input()?, file.shapes(), file.path().display());
    let size = |name: &str, dimension: usize| {
        let size = names.get(name).and_then(|stored| shapes[stored].get(dimension).copied());
        size.ok_or_else(|| {
            let first = shapes.iter().next();
            let example = first.map(|(name, shape)| format!(", but such as `{name}` {shape:?}"));
            bad_input!(
                "{path} is no FrozenInTime: it has no `{name}` of that model's form{}",
                example.unwrap_or_default()
            )
        })
    };
    let layers = |prefix: &str| {
        let number =
            |name: &String| name.strip_prefix(prefix)?.split('.').next()?.parse::<u16>().ok();
        names.keys().filter_map(number).max().map_or(0, |last| u32::from(last) + 1)
    };
    let video_width = size("video_model.cls_token", 2)?;
    let text_width = size("text_model.embeddings.word_embeddings.weight", 1)?;
    if [video_width, text_width] != [WIDTH; 2] {
        return Err(bad_input!(
            "{path} has towers of width {video_width} and {text_width}, not the published {WIDTH}, \
             and weights do not tell the heads or the tokenizer. Give its config with --config, or \
             its run's folder as the checkpoint"
        ));
    }
    let patch_size = size("video_model.patch_embed.proj.weight", 2)?;
    let patches = (size("video_model.pos_embed", 1)? - 1).max(0);
    let mut args = json!({
        "video_params": {
            "patch_size": patch_size,
            "img_size": patches.isqrt().saturating_mul(patch_size),
            "num_frames": size("video_model.temporal_embed", 1)?,
            "num_layers": layers("video_model.blocks."),
        },
        "text_params": {"num_layers": layers("text_model.transformer.layer.")},
    });
    if names.contains_key("text_model.pooler.dense.weight") {
        let layers = layers("text_model.encoder.layer.");
        args["text_params"] = json!({"model": "bert-base-uncased", "num_layers": layers});
    }
    match size("vid_proj.0.weight", 0) {
        Ok(width) => args["projection_dim"] = width.into(),
        Err(_) => args["projection"] = "".into(),
    }
    tracing::warn!(
        "a weights file does not say how its frames were prepared, so the published \
         tokenizer, crop and normalisation (ImageNet's) are assumed. If it was trained with \
         others, as with configs/finetune.json, searches will be worse: give that --config"
    );
    // Only Graphcore's model learns its temperature.
    let training = if names.contains_key("logit_scale") { "training" } else { "args" };
    Ok(with_arguments(args, training))
}
