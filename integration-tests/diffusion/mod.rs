//! Tests the two diffusion models against an independent PyTorch model, and through the commands.

mod bad_input;
mod full_size;
mod joined;
mod oracle;
mod runs;

use crate::support::{Scratch, repository};

const AUTO_ENCODER: &str = "diffusion_auto_encoder";
const TRANSFORMER: &str = "transformer_ardm";
const MODELS: [&str; 2] = [AUTO_ENCODER, TRANSFORMER];

/// Makes a folder with the project's tiny config as `tiny.json`, and a far smaller one as `small.json`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.link("tiny.json", &repository("configs/diffusion-tiny.json"));
    scratch.link("small.json", &crate::support::fixture("diffusion/small.json"));
    scratch
}

/// Returns a `--set` for each `key=value` in `changes`, within the model's section.
fn set(model: &str, changes: &str) -> String {
    changes.split_whitespace().map(|change| format!(" --set {model}.{change}")).collect()
}
