//! Implements latent video diffusion: its config, its two tasks, `baton embed` and `baton sample`.

mod config;
pub mod data;
mod embed;
mod network;
mod sample;
mod task;
mod workloads;

use anyhow::Result;
use baton_data::storage;
use baton_trainer::config::Override;
use baton_trainer::error::OrBadInput;
use baton_trainer::{Job, Recipe, bad_input};
use clap::Arg;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use config::{AUTO_ENCODER, CHOICE, DiffusionConfig, TRANSFORMER};
use serde_json::{Value, json};

use crate::model::{Embed, Model};

const NAME: &str = "latent diffusion";

pub const MODEL: Model = {
    let mut recipe = Recipe::new(NAME, &[AUTO_ENCODER, TRANSFORMER], config::read, task::open);
    recipe.manual = "docs/diffusion.md";
    Model {
        commands: &[sample::COMMAND],
        options: &[model_option],
        embed: Some(Embed { adapt: |document| adapt(document, AUTO_ENCODER), run: embed::run }),
        ..Model::new(recipe, specimens, run_samples)
    }
};

fn specimens() -> Vec<Value> {
    let section = json!({"data_loader": {"held_out_directory": ""}});
    [AUTO_ENCODER, TRANSFORMER].map(|name| json!({name: section})).into()
}

fn run_samples(job: &Job) -> Result<Vec<f64>> {
    let diffusion = job.model::<DiffusionConfig>(NAME)?;
    Ok(vec![diffusion.steps as f64 * diffusion.loader.batch_size as f64])
}

fn model_option() -> Arg {
    let names = PossibleValuesParser::new([AUTO_ENCODER, TRANSFORMER]);
    let option = Arg::new(CHOICE)
        .long(CHOICE)
        .value_name("MODEL")
        .help("For diffusion: which of the config's models");
    option.value_parser(names.map(|name| Override::new(CHOICE, name.into())))
}

/// Fits a config to a command that reads none of its data. Where it does not say which of its models
/// is meant, this chooses the one that is needed.
fn adapt(document: &mut Value, model: &str) {
    if document.get(model).is_some() && document[CHOICE].is_null() {
        document[CHOICE] = model.into();
    }
    for section in [AUTO_ENCODER, TRANSFORMER] {
        for key in ["data_root_directory", "held_out_directory"] {
            let folder = document.pointer_mut(&format!("/{section}/data_loader/{key}"));
            if let Some(folder) = folder
                && folder.as_str().is_some_and(|it| it.contains('$'))
            {
                *folder = "unused".into();
            }
        }
    }
}

/// Turns a failure to write into a plain error. The data crate's errors count as bad input, which a
/// full disk is not.
fn unwritten(error: baton_data::Error) -> anyhow::Error {
    anyhow::anyhow!("{error}")
}

/// Refuses an `out` that holds files. What these commands write bears no mark that would tell it from
/// the user's own files.
fn refuse_unless_new(out: &std::path::Path) -> Result<()> {
    baton_trainer::run_folder::refuse_its_files(out, "--out")?;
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
