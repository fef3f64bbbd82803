//! Finds a pretrained model's files: in a folder, in the Hugging Face cache, or on the hub.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hf_hub::Cache;
use hf_hub::api::sync::{ApiBuilder, ApiError};

use crate::{Error, Result};

const RETRIES: usize = 3;
const STALL: Duration = Duration::from_secs(60);

/// Models from before hub names had an owner, which published configs still name without one.
const LEGACY_OWNERS: [(&str, &str); 2] = [("distilbert-", "distilbert"), ("bert-", "google-bert")];

/// The local path of `file` of `model`, which is a folder or a Hugging Face hub name.
///
/// A hub file comes from the cache, or else is downloaded into it with a progress bar on standard
/// error. `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT` and `HF_HUB_OFFLINE` are honoured.
pub fn model_file(model: &str, file: &str) -> Result<PathBuf> {
    let folder = Path::new(model);
    if folder.is_dir() {
        let path = folder.join(file);
        return match path.is_file() {
            true => Ok(path),
            false => Err(Error::in_file(folder, format!("this model folder has no {file}"))),
        };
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

    let name = with_owner(model);
    let cache = Cache::new(cache_folder()?);
    let cached = |name: &str| cache.model(name.to_owned()).get(file);
    if let Some(path) = cached(&name).or_else(|| cached(model)) {
        return Ok(path);
    }
    if folder.exists() || folder.parent().is_some_and(Path::is_dir) {
        return Err(no_folder());
    }
    if is_offline() {
        return Err(Error::new(format!(
            "{file} of `{model}` is not in {}, and HF_HUB_OFFLINE forbids downloading it; unset \
             that, or name a folder that holds the model",
            cache.path().display()
        )));
    }
    download(cache, &name, file).map_err(|error| {
        Error::new(format!("cannot download {file} of `{model}`: {}", explain(&error)))
    })
}

fn is_hub_name(model: &str) -> bool {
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

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| matches!(value.to_lowercase().as_str(), "1" | "on" | "yes" | "true"))
}

fn cache_folder() -> Result<PathBuf> {
    variable("HF_HUB_CACHE")
        .map(PathBuf::from)
        .or_else(|| variable("HF_HOME").map(|home| Path::new(&home).join("hub")))
        .or_else(|| env::home_dir().map(|home| home.join(".cache/huggingface/hub")))
        .ok_or_else(|| Error::new("there is no home folder to keep models in; set HF_HOME"))
}

fn download(cache: Cache, name: &str, file: &str) -> std::result::Result<PathBuf, ApiError> {
    let mut builder = ApiBuilder::from_cache(cache).with_retries(RETRIES);
    if let Some(endpoint) = variable("HF_ENDPOINT") {
        builder = builder.with_endpoint(endpoint.trim_end_matches('/').to_owned());
    }
    let repository = builder.build()?.model(name.to_owned());
    loop {
        match repository.get(file) {
            // Another process is fetching the same file; hf-hub has already waited some seconds.
            Err(ApiError::LockAcquisition(lock)) if is_progressing(&lock) => {}
            result => return result,
        }
    }
}

/// Tells a live download from a stalled one, for which waiting would never end.
fn is_progressing(lock: &Path) -> bool {
    let written = lock.with_extension("part").metadata().and_then(|part| part.modified());
    written.is_ok_and(|written| written.elapsed().unwrap_or_default() < STALL)
}

fn explain(error: &ApiError) -> String {
    match error {
        ApiError::TooManyRetries(cause) => explain(cause),
        ApiError::RequestError(cause) => match cause.as_ref() {
            ureq::Error::Status(status @ (401 | 403 | 404), _) => format!(
                "the hub has no such public model or file (HTTP {status}), and no folder has that \
                 name; check the spelling"
            ),
            cause => format!("{cause}; check the network, or name a folder that holds the model"),
        },
        other => other.to_string(),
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
    fn a_folder_gives_its_file_or_names_the_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        let config = folder.path().join("config.json");
        std::fs::write(&config, "{}").unwrap();
        let model = folder.path().to_str().unwrap();
        assert_eq!(model_file(model, "config.json"), Ok(config));
        let message = model_file(model, "model.safetensors").unwrap_err().to_string();
        assert_eq!(message, format!("{model}: this model folder has no model.safetensors"));
    }
}
