use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Snapshot, TensorFile};
use crate::execute::Slot;
use crate::{Error, Pipeline, Progress, Result};

const FORMAT_VERSION: u64 = 1;
const MISMATCH: &str = "damaged: it does not match its checksum";
const WEIGHTS: &str = "weights.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
pub(super) const STATE: &str = "state.json";
pub(super) const TENSOR_FILES: [&str; 2] = [WEIGHTS, OPTIMIZER];
pub(super) const MOMENTS: [(&str, Slot); 2] =
    [("exp_avg/", Slot::FirstMoment), ("exp_avg_sq/", Slot::SecondMoment)];

/// A folder with a pipeline's weights, optimizer state and progress, keyed by parameter name, and
/// with whatever state the caller needs to go on. No file is used before its checksum is checked.
pub struct Checkpoint {
    folder: PathBuf,
    state: State,
    /// The tensor files that are known to match their checksums.
    verified: Mutex<Vec<&'static str>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// The CRC-32 of each tensor file.
    pub files: BTreeMap<String, u32>,
    pub progress: Progress,
    pub caller: Value,
}

impl Checkpoint {
    /// Takes a [`Snapshot`] and writes it, with no copy in memory. In a group every rank calls
    /// this, and rank 0 writes.
    pub fn save(pipeline: &Pipeline, folder: &Path, caller_state: &impl Serialize) -> Result<()> {
        let (snapshot, group) = (Snapshot::take(pipeline, caller_state)?, &pipeline.group);
        let written = if group.rank() == 0 { snapshot.write(folder) } else { Ok(()) };
        group.exchange("the checkpoint", written)?.into_iter().collect()
    }

    /// Reads a checkpoint's state. Its tensors are read when they are asked for.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE);
        let text = fs::read(&path).map_err(|error| Error::file(&path, error))?;
        let state = State::from_text(&text).map_err(|why| Error::file(&path, why))?;
        Ok(Self { folder: folder.to_owned(), state, verified: Mutex::default() })
    }

    /// Checks every file against its checksum.
    pub fn verify(&self) -> Result<()> {
        TENSOR_FILES.into_iter().try_for_each(|name| self.tensors(name).map(drop))
    }

    /// Where it is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// How far training had come.
    pub fn progress(&self) -> &Progress {
        &self.state.progress
    }

    /// The state that the caller saved with it.
    pub fn caller_state<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.state.caller)
            .map_err(|error| Error::file(&self.folder.join(STATE), format!("damaged: {error}")))
    }

    /// The f32 weights, by parameter name.
    pub fn weights(&self) -> Result<TensorFile> {
        self.tensors(WEIGHTS)
    }

    /// Puts the checkpoint into a new pipeline of the same model, under any split. Both files'
    /// checksums, names and shapes are checked before the pipeline is changed.
    pub fn restore(&self, pipeline: &mut Pipeline) -> Result<()> {
        let (weights, moments) = (self.weights()?, self.tensors(OPTIMIZER)?);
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

    fn tensors(&self, name: &'static str) -> Result<TensorFile> {
        let file = TensorFile::open(&self.folder.join(name))?;
        let mut verified = self.verified.lock();
        if !verified.contains(&name) {
            if self.state.files.get(name) != Some(&file.checksum()?) {
                return Err(Error::file(file.path(), MISMATCH));
            }
            verified.push(name);
        }
        Ok(file)
    }
}

impl State {
    pub fn to_text(&self) -> serde_json::Result<String> {
        let state = serde_json::to_value(self)?;
        let checksum = checksum(&state);
        let file = json!({"format_version": FORMAT_VERSION, "checksum": checksum, "state": state});
        serde_json::to_string_pretty(&file)
    }

    fn from_text(text: &[u8]) -> Result<Self, String> {
        let damaged = |error| format!("damaged: {error}");
        let file: Value = serde_json::from_slice(text).map_err(damaged)?;
        match file["format_version"].as_u64() {
            Some(FORMAT_VERSION) if file["checksum"] == checksum(&file["state"]) => {
                Self::deserialize(&file["state"]).map_err(damaged)
            }
            Some(newer) if newer > FORMAT_VERSION => {
                Err(format!("format {newer} needs a newer Baton"))
            }
            _ => Err(MISMATCH.to_owned()),
        }
    }
}

fn checksum(state: &Value) -> u32 {
    crc32fast::hash(state.to_string().as_bytes())
}
