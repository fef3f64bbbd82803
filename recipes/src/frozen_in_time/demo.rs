//! `baton demo` writes clips of moving shapes, and trains on them as `baton train` would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_trainer::config::literal_path;
use baton_trainer::setup::devices_for_a_run;
use baton_trainer::text::own_command;
use baton_trainer::{JobLoader, Outcome, TrainOptions, bad_input, files, train};
use serde_json::{Value, json};

use super::config::FrozenInTimeConfig;
use super::search::index;
use crate::model::{Action, OwnCommand};

/// The paths in this config name the data folder as `DATA`.
const CONFIG: &str = include_str!("demo.json");
const SENTENCE: &str = "a red square moves left";

pub const COMMAND: OwnCommand = OwnCommand {
    name: "demo",
    place: 1,
    examples: "demo\ndemo --devices 1 --out one-device",
    arguments: |command| {
        command.about("Make a small video set, train on it and evaluate, with no download")
    },
    action: Action::Train(run),
};

fn run(loader: &JobLoader, mut options: TrainOptions) -> Result<Outcome> {
    let folder = options.out.get_or_insert_with(unused_folder).clone();
    files::refuse_remote(&folder, "the demo's folder")?;
    if fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
        let folder = folder.display();
        return Err(bad_input!("{folder} is not empty. Give the demo a new folder with --out"));
    }
    let (data, file) = (std::path::absolute(&folder)?.join("data"), folder.join("config.json"));
    let job = loader.load_document(document(&data)?, &file)?;
    devices_for_a_run(&job.session)?;
    tracing::info!("Writing clips of moving shapes to {}", data.display());
    write_clips(&data, FrozenInTimeConfig::of(&job)?.model.video.image_size as usize)?;
    let text_config = json!({
        "model_type": "distilbert",
        "vocab_size": 32,
        "max_position_embeddings": 16,
        "dim": 64,
        "hidden_dim": 128,
        "n_heads": 4,
        "n_layers": 2,
        "dropout": 0.0,
        "attention_dropout": 0.0,
    });
    fs::write(data.join("text/config.json"), format!("{text_config:#}\n"))?;

    let mut outcome = train(job, &options)?;
    let index = index::Arguments {
        folder: data.join("test"),
        checkpoint: Some(folder.clone()),
        config: None,
        out: folder.join("index"),
        segments: None,
    };
    // The run's config has the changes already.
    let mut unchanged = loader.clone();
    (unchanged.overrides, unchanged.session) = (Vec::new(), loader.session.without_stop());
    index::run(&index, &unchanged)?;
    let search = own_command(&["search", &index.out.to_string_lossy(), SENTENCE]);
    outcome.json["search"] = search.clone().into();
    outcome.text += &format!(
        "\nThose are 72 clips that the model did not train on, so chance is an R1 of 1.4.\n\
         To try a change, edit {0} and give it to `baton train`.\n\
         To draw the run, and to find one of those clips by what it shows:\n\n  {1}\n  {search}",
        file.display(),
        own_command(&["report", &folder.to_string_lossy()])
    );
    Ok(outcome)
}

/// Picks a new folder, since an earlier demo's may hold a config that its user has edited.
fn unused_folder() -> PathBuf {
    let numbered = (2..).map(|number| format!("baton-demo-{number}"));
    let mut names = ["baton-demo".to_owned()].into_iter().chain(numbered).map(PathBuf::from);
    names.find(|folder| !folder.exists()).unwrap_or_default()
}

fn document(data: &Path) -> Result<Value> {
    let path = literal_path(data)?;
    let quoted = serde_json::to_string(&path)?;
    Ok(serde_json::from_str(&CONFIG.replace("\"DATA", &quoted[..quoted.len() - 1]))?)
}

#[cfg(feature = "video")]
fn write_clips(folder: &Path, size: usize) -> Result<()> {
    let options = baton_data::shapes::Options::new(size, 40);
    Ok(baton_data::shapes::write(folder, &options)?)
}

#[cfg(not(feature = "video"))]
fn write_clips(_: &Path, _: usize) -> Result<()> {
    Err(bad_input!("the demo writes videos, and this baton was built without the `video` feature"))
}
