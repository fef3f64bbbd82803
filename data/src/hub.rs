//! Finds a pretrained model's files: in a folder, in the Hugging Face cache, or on the hub.

mod cache;
#[cfg(feature = "hub")]
mod download;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{env, fmt, fs};

use cache::CachedModel;
#[cfg(feature = "hub")]
use download::download;
use serde_json::Value;

use crate::{Error, Result};

/// A model's weights are in the first of these that it has. The second is an index of shards.
pub const WEIGHTS_FILES: [&str; 3] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin"];

/// These models are from before hub names had an owner, and published configs still name them without
/// one.
const LEGACY_OWNERS: [(&str, &str); 2] = [("distilbert-", "distilbert"), ("bert-", "google-bert")];

/// Returns the local path of `file` of `model`, which is a folder or a Hugging Face hub name.
///
/// A hub file comes from the cache, or else is downloaded into it with a progress bar on standard
/// error. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_HUB_OFFLINE`, `HF_TOKEN` and
/// `HF_HUB_DOWNLOAD_TIMEOUT` are honoured.
pub fn model_file(model: &str, file: &str) -> Result<PathBuf> {
    find(model, file)?
}

/// Works as [`model_file`] does. The inner error says that the model lacks the file, so that another
/// file may be tried, and the outer one that something else is wrong.
fn find(model: &str, file: &str) -> Result<Result<PathBuf>> {
    let folder = Path::new(model);
    if folder.is_dir() {
        let path = folder.join(file);
        return Ok(match path.is_file() {
            true => Ok(path),
            false => Err(Error::in_file(folder, format!("this model folder has no {file}"))),
        });
    }
    let no_folder = || {
        Error::new(format!(
            "the model `{model}` looks like a path, but is no folder; name the folder that holds \
             {file}, or a hub model such as `distilbert/distilbert-base-uncased`"
        ))
    };
    if !is_hub_name(model) {
        return Err(no_folder());
    }

    if let Some(path) = in_cache(model, file) {
        return Ok(Ok(path));
    }
    if folder.exists() || folder.parent().is_some_and(Path::is_dir) {
        return Err(no_folder());
    }
    if is_on("HF_HUB_OFFLINE") {
        return Err(Error::new(format!(
            "{file} of `{model}` is not in {}, and HF_HUB_OFFLINE forbids downloading it; unset \
             that, or name a folder that holds the model",
            cache::root().display()
        )));
    }
    let failed = |fault| Error::new(format!("cannot download {file} of `{model}`: {fault}"));
    match download(&with_owner(model), file) {
        found @ (Ok(_) | Err(Fault::Absent)) => Ok(found.map_err(failed)),
        Err(fault) => Err(failed(fault)),
    }
}

/// Returns the local path of one of a model's [`WEIGHTS_FILES`], as [`model_file`] does. An index has all
/// of its shards beside it.
pub fn model_weights(model: &str) -> Result<PathBuf> {
    // A model that is in the cache needs no network, in any form.
    let is_cached = |file| !Path::new(model).is_dir() && in_cache(model, file).is_some();
    let mut names = WEIGHTS_FILES;
    names.sort_by_key(|name| !is_cached(*name));
    let mut found = find(model, names[0])?;
    for name in &names[1..] {
        if found.is_err() {
            found = find(model, name)?.or(found);
        }
    }
    let index = found?;
    if !index.ends_with(WEIGHTS_FILES[1]) {
        return Ok(index);
    }
    // What is wrong with an index is told when it is opened.
    let text = fs::read(&index).unwrap_or_default();
    let listing: Value = serde_json::from_slice(&text).unwrap_or_default();
    let names = listing["weight_map"].as_object().into_iter().flat_map(|map| map.values());
    let is_beside = |name: &&str| Path::new(name).file_name() == Some(name.as_ref());
    for shard in BTreeSet::from_iter(names.filter_map(Value::as_str).filter(is_beside)) {
        model_file(model, shard)?;
    }
    Ok(index)
}

fn in_cache(model: &str, file: &str) -> Option<PathBuf> {
    let root = cache::root();
    [&with_owner(model), model].iter().find_map(|name| CachedModel::new(&root, name).find(file))
}

/// Tells whether a name has the form of one on the hub.
pub fn is_hub_name(model: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    model.splitn(2, '/').all(is_part)
}

fn with_owner(model: &str) -> String {
    match LEGACY_OWNERS.iter().find(|(prefix, _)| model.starts_with(prefix)) {
        Some((_, owner)) if !model.contains('/') => format!("{owner}/{model}"),
        _ => model.to_owned(),
    }
}

/// Reads a switch as Python's `huggingface_hub` does.
fn is_on(variable: &str) -> bool {
    env::var(variable)
        .is_ok_and(|value| matches!(value.to_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

#[cfg(not(feature = "hub"))]
fn download(_: &str, _: &str) -> std::result::Result<PathBuf, Fault> {
    Err(Fault::Other(format!(
        "it is not in {}, and this build has no `hub` feature; build with `--features hub`, or name \
         a folder that holds the model",
        cache::root().display()
    )))
}

/// Says why a download failed.
#[cfg_attr(not(feature = "hub"), expect(dead_code))]
enum Fault {
    Absent,
    /// No whole answer came.
    Network(String),
    Other(String),
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Absent => out.write_str(
                "the hub has no such public model or file, and no folder has that name; check the \
                 spelling, and HF_TOKEN if the model is gated or private",
            ),
            Self::Network(cause) => write!(
                out,
                "HTTP request error: {cause}; check the network, or name a folder that holds the model"
            ),
            Self::Other(cause) => out.write_str(cause),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn legacy_names_gain_their_owner() {
        assert_eq!(with_owner("distilbert-base-uncased"), "distilbert/distilbert-base-uncased");
        assert_eq!(with_owner("bert-large-uncased"), "google-bert/bert-large-uncased");
        assert_eq!(with_owner("bert-fans/tiny"), "bert-fans/tiny");
    }

    #[test]
    fn paths_are_never_taken_for_hub_names() {
        for model in ["/no/such", "./text", "../text", "~/text", "a/b/c", "text/", "<model>", ""] {
            assert!(!is_hub_name(model), "{model}");
            let message = model_file(model, "config.json").unwrap_err().to_string();
            assert!(message.contains("is no folder"), "{message}");
        }
        assert!(is_hub_name("google/vit-base-patch32-224-in21k"));
    }

    #[test]
    fn the_cache_gives_the_file_of_the_main_branch() {
        let cache = tempfile::tempdir().unwrap();
        let model = cache.path().join("models--owner--name");
        for (name, contents) in [("refs/main", "abc\n"), ("snapshots/abc/config.json", "{}")] {
            fs::create_dir_all(model.join(name).parent().unwrap()).unwrap();
            fs::write(model.join(name), contents).unwrap();
        }
        let find = |file| CachedModel::new(cache.path(), "owner/name").find(file);
        assert_eq!(find("config.json"), Some(model.join("snapshots/abc/config.json")));
        assert_eq!(find("tokenizer.json"), None);
    }

    #[test]
    fn a_folder_gives_its_file_or_names_the_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("config.json");
        fs::write(&config, "{}").unwrap();
        let model = folder.path().to_str().unwrap();
        assert_eq!(model_file(model, "config.json"), Ok(config));
        let message = model_file(model, "model.safetensors").unwrap_err().to_string();
        assert_eq!(message, format!("{model}: this model folder has no model.safetensors"));
    }
}
