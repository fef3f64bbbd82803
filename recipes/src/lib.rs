//! Holds the models behind the `baton` command. Each has a folder with its config dialects, its data,
//! its task and its own commands, and a line in [`MODELS`].
//!
//! This crate serves the command, and is not an interface for users' programs.

#[doc(hidden)]
pub mod bert;
#[doc(hidden)]
pub mod diffusion;
mod frozen_in_time;
mod gnmt;
mod model;

use baton_trainer::{JobLoader, Session};
pub use model::{Action, ConfigOption, Embed, EmbedRequest, Model, OwnCommand};

/// A config goes to the first of these whose recipe has one of its keys.
pub const MODELS: &[Model] = &[frozen_in_time::MODEL, bert::MODEL, gnmt::MODEL, diffusion::MODEL];

/// Makes a loader for the configs of all models.
pub fn loader(session: &Session) -> JobLoader {
    JobLoader::new(session, &Vec::from_iter(MODELS.iter().map(|model| model.recipe)))
}

/// Finds the model that a config describes.
pub fn model_of(document: &serde_json::Value) -> Option<&'static Model> {
    MODELS.iter().find(|model| model.recipe.reads(document))
}

/// Loads one of the repository's configs, or one at an absolute path, with these changes.
#[cfg(test)]
fn load_shipped(
    name: impl AsRef<std::path::Path>,
    changes: &[&str],
) -> anyhow::Result<baton_trainer::Job> {
    let mut loader = loader(&Session::default());
    loader.overrides = changes.iter().map(|change| change.parse().unwrap()).collect();
    loader.load(
        &std::path::Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("configs").join(name),
    )
}
