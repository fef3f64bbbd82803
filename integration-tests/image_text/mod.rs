//! Tests SigLIP and CLIP as the towers, and what fine-tuning and searching them takes.

mod fine_tuning;
mod folders;
mod full_size;
mod oracle;
mod search;

use std::process::Command;

use tch::Tensor;

use crate::support::Scratch;

/// These options give the tiny config the towers of a fixture, with random weights.
pub const SIGLIP: &str = "--set arch.args.image_text_model=$FIXTURES/siglip";
pub const CLIP: &str = "--set arch.args.image_text_model=$FIXTURES/clip";

/// This one gives it a BERT as its text tower.
pub const BERT: &str = "--set arch.args.text_params.model=$FIXTURES/bert-tower";

/// Returns the `text` and `video` that `baton embed` gives with these arguments.
fn embed(scratch: &Scratch, arguments: &str) -> [Tensor; 2] {
    scratch.json(&format!("embed {arguments} --out rows.safetensors"));
    ["text", "video"].map(|name| scratch.tensors("rows.safetensors").read(name).unwrap())
}

fn ffmpeg(scratch: &Scratch, arguments: &str) {
    scratch.run_with(Command::new("ffmpeg"), &format!("-v error {arguments}")).succeeded(arguments);
}

/// Writes a config that scores the items of a table with the model that a checkpoint brings.
fn config_for(scratch: &Scratch, table: &str) {
    let set = serde_json::json!({"dataset_name": "Manifest", "manifest": table, "batch_size": 2});
    let config = serde_json::json!({
        "arch": {"precision": "32.32"},
        "data_loader": {"training": set, "inference": set},
        "optimizer": {"args": {"lr": 0}},
        "trainer": {"epochs": 1},
    });
    scratch.write("plain.json", config.to_string());
}
