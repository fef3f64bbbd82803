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
use serde_json::{Value, json};

use crate::config::{Inference, Reader};
use crate::fault::{OrBadInput, bad_input};

pub const READER: Reader = Reader {
    name: "latent diffusion",
    marks: &[AUTO_ENCODER, TRANSFORMER],
    specimens: || {
        let section = json!({"data_loader": {"held_out_directory": ""}});
        [AUTO_ENCODER, TRANSFORMER].map(|name| json!({name: section})).into()
    },
    read: config::read,
    run_files: |_, _| Vec::new(),
    fit_for,
};

/// Where the config does not say which of its models is meant, this chooses the one that is needed.
fn fit_for(document: &mut Value, inference: Inference) {
    let model = match inference {
        Inference::Embed | Inference::Decode | Inference::Files => AUTO_ENCODER,
        Inference::Sample => TRANSFORMER,
        Inference::Eval | Inference::Translate => return,
    };
    if document.get(model).is_some() && document[CHOICE].is_null() {
        document[CHOICE] = model.into();
    }
    for section in [AUTO_ENCODER, TRANSFORMER] {
        for key in ["data_root_directory", "held_out_directory"] {
            let folder = document.pointer_mut(&format!("/{section}/data_loader/{key}"));
            folder
                .filter(|folder| folder.as_str().is_some_and(|it| it.contains('$')))
                .into_iter()
                .for_each(|folder| *folder = "unused".into());
        }
    }
}

/// The data crate's faults count as bad input, which a full disk is not.
fn unwritten(error: baton_data::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

/// What these commands write bears no mark by which it could be told from the user's own files.
fn refuse_unless_new(out: &std::path::Path) -> Result<()> {
    crate::run_folder::refuse_its_files(out, "--out")?;
    if let Some(file) = out.ancestors().skip(1).find(|place| place.is_file()) {
        return Err(bad_input!("--out leads through {}, which is a file", file.display()));
    }
    let is_taken =
        || Ok::<_, std::io::Error>(storage::exists(out)? && !storage::files(out)?.is_empty());
    let place = out.display();
    match is_taken().map_err(|error| anyhow::anyhow!("{place}: {error}")).or_bad_input()? {
        true => Err(bad_input!(
            "{place} exists, and is not an empty folder. Give a new path with --out"
        )),
        false => Ok(()),
    }
}
