//! `baton demo`: writes clips of moving shapes, and trains on them as `baton train` would.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};

use crate::args::{IndexArguments, RunArguments};
use crate::config::{Config, literal_path};
use crate::console::own_command;
use crate::fault::bad_input;
use crate::setup::{Purpose, physical_devices};
use crate::{Outcome, files, inference, train};

/// Its paths name the data folder as `DATA`.
const CONFIG: &str = include_str!("demo.json");
const SENTENCE: &str = "a red square moves left";

pub fn run(mut arguments: RunArguments) -> Result<Outcome> {
    let folder = arguments.out.get_or_insert_with(unused_folder).clone();
    files::refuse_remote(&folder, "the demo's folder")?;
    if fs::read_dir(&folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(bad_input!(
            "{} is not empty. Give the demo a new folder with --out",
            folder.display()
        ));
    }
    let (data, file) = (std::path::absolute(&folder)?.join("data"), folder.join("config.json"));
    let config = Config::from_document(document(&data)?, &file, &arguments.machine.changes.all())?;
    physical_devices(&arguments.machine, arguments.machine.threads_or_default(), Purpose::Run)?;
    tracing::info!("Writing clips of moving shapes to {}", data.display());
    write_clips(&data, config.frozen()?.model.video.image_size as usize)?;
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

    let mut outcome = train::run(config, &arguments, false)?;
    let index = IndexArguments {
        folder: data.join("test"),
        checkpoint: folder.clone(),
        config: None,
        out: folder.join("index"),
        machine: crate::args::MachineArguments { changes: Default::default(), ..arguments.machine },
    };
    inference::index::run(&index)?;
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

/// An earlier demo's folder may hold a config that its user has edited.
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
