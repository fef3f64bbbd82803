//! Latent video diffusion: its config, its two tasks, `baton embed` and `baton sample`.

mod config;
pub mod embed;
mod family;
mod network;
pub mod sample;
mod task;

use anyhow::Result;
use baton_data::storage;
use config::{AUTO_ENCODER, CHOICE, TRANSFORMER};
use serde_json::Value;

use crate::config::Reader;
use crate::fault::{OrBadInput, bad_input};

pub const READER: Reader = Reader {
    name: "latent diffusion",
    marks: &[AUTO_ENCODER, TRANSFORMER],
    read: config::read,
    run_files: |_, _| Vec::new(),
};

/// For a config that does not say which of its models is meant, chooses the one that the command is for.
pub fn assume_model(document: &mut Value, command: &str) {
    let model = match command {
        "embed" | "sample --latents" => AUTO_ENCODER,
        "sample" => TRANSFORMER,
        _ => return,
    };
    if document.get(model).is_some() && document[CHOICE].is_null() {
        document[CHOICE] = model.into();
    }
}

/// What these commands write bears no mark by which it could be told from the user's own files.
fn refuse_unless_new(out: &std::path::Path) -> Result<()> {
    let is_taken = || Ok::<_, std::io::Error>(storage::exists(out)? && !storage::files(out)?.is_empty());
    let place = out.display();
    match is_taken().map_err(|error| anyhow::anyhow!("{place}: {error}")).or_bad_input()? {
        true => Err(bad_input!("{place} exists, and is not an empty folder. Give a new path with --out")),
        false => Ok(()),
    }
}
