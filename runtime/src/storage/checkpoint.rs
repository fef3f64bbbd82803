use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::TensorFile;
use crate::execute::Slot;
use crate::{Error, Pipeline, Progress, Result};

const FORMAT_VERSION: u64 = 1;
const STATE: &str = "state.json";
const WEIGHTS: &str = "weights.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
const MOMENTS: [(&str, Slot); 2] =
    [("exp_avg/", Slot::FirstMoment), ("exp_avg_sq/", Slot::SecondMoment)];

/// A folder with a pipeline's weights, optimizer state and progress, keyed by parameter name, and
/// with whatever state the caller needs to go on.
pub struct Checkpoint {
    folder: PathBuf,
    state: State,
}

#[derive(Serialize, Deserialize)]
struct State {
    format_version: u64,
    progress: Progress,
    caller: Value,
}

impl Checkpoint {
    /// Writes a checkpoint to a folder that does not exist yet. It appears whole or not at all.
    pub fn save(pipeline: &Pipeline, folder: &Path, caller_state: &impl Serialize) -> Result<()> {
        if folder.exists() {
            return Err(Error::file(folder, "it exists already"));
        }
        let partial = folder.with_extension("partial");
        let io = |error| Error::file(&partial, error);
        fs::create_dir_all(&partial).map_err(io)?;
        TensorFile::write(&partial.join(WEIGHTS), &pipeline.read(Slot::Weight)?)?;
        let mut moments = BTreeMap::new();
        for (prefix, slot) in MOMENTS {
            let tensors = pipeline.read(slot)?.into_iter();
            moments.extend(tensors.map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        }
        TensorFile::write(&partial.join(OPTIMIZER), &moments)?;
        let state = State {
            format_version: FORMAT_VERSION,
            progress: pipeline.progress().clone(),
            caller: serde_json::to_value(caller_state)
                .map_err(|error| Error::file(folder, error))?,
        };
        let text = serde_json::to_vec_pretty(&state).map_err(|error| Error::file(folder, error))?;
        let mut file = File::create(partial.join(STATE)).map_err(io)?;
        file.write_all(&text).and_then(|()| file.sync_all()).map_err(io)?;
        fs::rename(&partial, folder).map_err(|error| Error::file(folder, error))
    }

    /// Reads a checkpoint's state. Its tensors are read when they are asked for.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE);
        let text = fs::read(&path).map_err(|error| Error::file(&path, error))?;
        let damaged = |error| Error::file(&path, format!("damaged: {error}"));
        let state: Value = serde_json::from_slice(&text).map_err(damaged)?;
        if let Some(version) = state["format_version"].as_u64().filter(|&v| v > FORMAT_VERSION) {
            return Err(Error::file(&path, format!("format {version} needs a newer Baton")));
        }
        Ok(Self { folder: folder.to_owned(), state: State::deserialize(state).map_err(damaged)? })
    }

    /// How far training had come.
    pub fn progress(&self) -> &Progress {
        &self.state.progress
    }

    /// The state that was given to [`Self::save`].
    pub fn caller_state<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.state.caller)
            .map_err(|error| Error::file(&self.folder.join(STATE), format!("damaged: {error}")))
    }

    /// The f32 weights, by parameter name.
    pub fn weights(&self) -> Result<TensorFile> {
        TensorFile::open(&self.folder.join(WEIGHTS))
    }

    /// Puts the checkpoint into a new pipeline of the same model, under any split. Both files'
    /// lengths, names and shapes are checked before the pipeline is changed.
    pub fn restore(&self, pipeline: &mut Pipeline) -> Result<()> {
        let (weights, moments) = (self.weights()?, TensorFile::open(&self.folder.join(OPTIMIZER))?);
        let another_model = |file: &TensorFile, why: String| {
            Error::file(file.path(), format!("it is of another model: {why}"))
        };
        let stored = weights.shapes();
        let mut names = pipeline.model.parameters_by_name.keys();
        if let Some(name) = names.find(|&name| !stored.contains_key(name)) {
            return Err(another_model(&weights, format!("it has no tensor `{name}`")));
        }
        let mut entries = Vec::new();
        let moment_sets = MOMENTS.map(|(prefix, slot)| (&moments, prefix, slot));
        for (file, prefix, slot) in [(&weights, "", Slot::Weight)].into_iter().chain(moment_sets) {
            for (key, shape) in file.shapes() {
                let Some(name) = key.strip_prefix(prefix).map(str::to_owned) else { continue };
                let known = pipeline.model.parameter_of_shape(&name, &shape);
                known.map_err(|error| another_model(file, error.to_string()))?;
                entries.push((file, key, name, slot));
            }
        }
        for (file, key, name, slot) in entries {
            pipeline.write(&name, slot, &file.read(&key)?)?;
        }
        pipeline.set_progress(&self.state.progress)
    }
}
