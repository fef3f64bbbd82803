//! Finds and describes a model in Hugging Face's layout: a folder, or a repository on the hub. Baton's
//! exports add a description with their config, and keep a run's `text/` files.

use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use baton_data::{WEIGHTS_FILES, is_hub_name, model_file, model_weights, storage};
use baton_runtime::TensorFile;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::config::read_document;
use crate::error::OrBadInput;
use crate::{bad_input, files};

pub const DESCRIPTION: &str = "baton_config.json";
const FORMAT_VERSION: u64 = 1;
const CONFIG: &str = "config.json";
/// These say how a model's inputs are prepared. Some have two names.
const PREPARATION: [&[&str]; 3] = [
    &["tokenizer.json"],
    &["tokenizer_config.json"],
    &["preprocessor_config.json", "processor_config.json"],
];
/// A path with one of these endings is a file that is missing, and no name on the hub.
const FILE_ENDINGS: [&str; 7] = ["safetensors", "pth", "pt", "tar", "bin", "ckpt", "json"];

#[derive(Serialize, Deserialize)]
pub struct Description {
    format_version: u64,
    /// These are the folder's other files but for the weights. The hub gives no list without a search.
    files: Vec<String>,
    /// This is the run's config, without its paths and its placement.
    pub config: Value,
}

impl Description {
    pub fn new(files: Vec<String>, config: Value) -> Self {
        Self { format_version: FORMAT_VERSION, files, config }
    }

    /// Yields the listed files that lie within the folder.
    pub fn files(self) -> impl Iterator<Item = String> {
        let is_plain = |part: Component| matches!(part, Component::Normal(_));
        self.files.into_iter().filter(move |file| Path::new(file).components().all(is_plain))
    }

    /// Returns `None` for a folder that Baton did not export.
    pub fn of(folder: &Path) -> Result<Option<Self>> {
        let file = folder.join(DESCRIPTION);
        if storage::is_remote(folder) || !file.is_file() {
            return Ok(None);
        }
        let (document, file) = (read_document(&file).or_bad_input()?, file.display());
        if let Some(version) = document["format_version"].as_u64().filter(|&it| it > FORMAT_VERSION)
        {
            return Err(bad_input!("{file}: format {version} needs a newer Baton"));
        }
        let fault = |error| bad_input!("{file} is damaged: {error}. Export the run again");
        Self::deserialize(document).map(Some).map_err(fault)
    }
}

/// Opens the weights of such a folder, or fetches a model from the hub and opens its. For any other
/// `path` it returns `None`.
pub fn weights(path: &Path) -> Result<Option<TensorFile>> {
    let Some(name) = path.to_str().filter(|_| is_on_the_hub(path)) else {
        let found = WEIGHTS_FILES.iter().map(|name| path.join(name)).find(|file| file.is_file());
        return found.map(|file| files::tensors(&file)).transpose();
    };
    let fault = |error| bad_input!("there is no file or folder {name}, and {error}");
    let weights = files::tensors(&model_weights(name).map_err(fault)?)?;
    let fetch = |file: &str| model_file(name, file).or_bad_input();
    if weights.is_from_baton() {
        let description = fetch(DESCRIPTION)?;
        let listed = Description::of(description.parent().unwrap_or(&description))?;
        listed.into_iter().flat_map(Description::files).try_for_each(|it| fetch(&it).map(drop))?;
    } else {
        fetch(CONFIG)?;
        // What needs one of these says so if it is missing.
        PREPARATION.iter().for_each(|names| _ = names.iter().any(|file| fetch(file).is_ok()));
    }
    Ok(Some(weights))
}

/// Tells whether `path` is to be taken as `owner/name` on the hub.
pub fn is_on_the_hub(path: &Path) -> bool {
    let owner = path.parent().filter(|owner| !owner.as_os_str().is_empty());
    let is_file = path.extension().is_some_and(|end| FILE_ENDINGS.iter().any(|it| end == *it));
    owner.is_some_and(|owner| !owner.exists()) && !is_file && path.to_str().is_some_and(is_hub_name)
}

/// Finds the folder whose weights are this file.
pub fn of_weights(file: &Path) -> Option<PathBuf> {
    let folder = file.parent().filter(|_| WEIGHTS_FILES.iter().any(|name| file.ends_with(name)))?;
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    [DESCRIPTION, CONFIG].iter().any(|name| folder.join(name).is_file()).then(|| folder.to_owned())
}
