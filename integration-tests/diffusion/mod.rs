//! The two diffusion models: against an independent PyTorch model, and through the commands.

mod bad_input;
mod full_size;
mod joined;
mod oracle;
mod runs;

use crate::support::{Scratch, repository};

const AUTO_ENCODER: &str = "diffusion_auto_encoder";
const TRANSFORMER: &str = "transformer_ardm";
const MODELS: [&str; 2] = [AUTO_ENCODER, TRANSFORMER];

/// With the project's tiny config as `tiny.json`, and a far smaller one as `small.json`.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.link("tiny.json", &repository("configs/diffusion-tiny.json"));
    scratch.link("small.json", &crate::support::fixture("diffusion/small.json"));
    scratch
}

/// `--set` for each of these `key=value`, within the model's section.
fn set(model: &str, changes: &str) -> String {
    changes.split_whitespace().map(|change| format!(" --set {model}.{change}")).collect()
}
