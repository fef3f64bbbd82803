use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::tensor_file::Fault;
use super::{Snapshot, TensorFile};
use crate::execute::Slot;
use crate::{Error, Pipeline, Progress, Result};

const FORMAT_VERSION: u64 = 2;
const MISMATCH: &str = "damaged: it does not match its checksum";
const WEIGHTS: &str = "weights.safetensors";
const OPTIMIZER: &str = "optimizer.safetensors";
pub(super) const STATE: &str = "state.json";
pub(super) const TENSOR_FILES: [&str; 2] = [WEIGHTS, OPTIMIZER];
pub(super) const MOMENTS: [(&str, Slot); 2] =
    [("exp_avg/", Slot::FirstMoment), ("exp_avg_sq/", Slot::SecondMoment)];

/// A checkpoint is a folder with a pipeline's weights, optimizer state and progress, keyed by parameter
/// name, and with whatever state the caller needs to go on. No file is used before its checksum is
/// checked.
pub struct Checkpoint {
    folder: PathBuf,
    state: State,
    /// These tensor files are known to match their checksums.
    verified: Mutex<Vec<&'static str>>,
    fetch: Option<Fetch>,
    /// The local copies are kept, so that no tensor file is fetched twice.
    fetched: Mutex<BTreeMap<&'static str, File>>,
}

/// Such a function gives a local copy of a file, open at its start.
type Fetch = fn(&Path) -> io::Result<File>;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// This has the CRC-32 of each tensor file.
    pub files: BTreeMap<String, u32>,
    pub progress: Progress,
    /// Format 1 lacks this field, so there every weight with moments takes the run's count of steps.
    #[serde(default)]
    pub missed_steps: BTreeMap<String, u64>,
    pub caller: Value,
}

impl Checkpoint {
    /// Takes a [`Snapshot`] and writes it, with no copy in memory. In a process group every rank calls
    /// this, and rank 0 writes.
    pub fn save(pipeline: &Pipeline, folder: &Path, caller_state: &impl Serialize) -> Result<()> {
        let (snapshot, group) = (Snapshot::take(pipeline, caller_state)?, &pipeline.group);
        let written = if group.rank() == 0 { snapshot.write(folder) } else { Ok(()) };
        group.exchange("the checkpoint", written)?.into_iter().collect()
    }

    /// Reads a checkpoint's state. Its tensors are read when they are asked for.
    pub fn open(folder: &Path) -> Result<Self> {
        let path = folder.join(STATE);
        let text = fs::read(&path).map_err(|error| unread(&path, error.into()))?;
        Self::of_state(folder, &text, None)
    }

    /// Does what [`Self::open`] does for a checkpoint in a place that is no folder, such as a bucket.
    /// `fetch` gives a local copy of one of its files, open at its start. Of its errors, only
    /// `NotFound` counts as damage.
    pub fn open_with(folder: &Path, fetch: fn(&Path) -> io::Result<File>) -> Result<Self> {
        let (path, mut text) = (folder.join(STATE), Vec::new());
        let read = fetch(&path).and_then(|mut file| file.read_to_end(&mut text));
        read.map_err(|error| unfetched(&path, &error))?;
        Self::of_state(folder, &text, Some(fetch))
    }

    fn of_state(folder: &Path, text: &[u8], fetch: Option<Fetch>) -> Result<Self> {
        let state = State::from_text(text, &folder.join(STATE))?;
        let (verified, fetched) = Default::default();
        Ok(Self { folder: folder.to_owned(), state, verified, fetch, fetched })
    }

    /// Checks every file against its checksum.
    pub fn verify(&self) -> Result<()> {
        TENSOR_FILES.into_iter().try_for_each(|name| self.tensors(name).map(drop))
    }

    /// Returns where the checkpoint is.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns how far training had come.
    pub fn progress(&self) -> &Progress {
        &self.state.progress
    }

    /// Returns the state that the caller saved with the checkpoint.
    pub fn caller_state<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.state.caller)
            .map_err(|error| foreign(&self.folder.join(STATE), &error))
    }

    /// Returns the f32 weights, by parameter name.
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
        let (State { progress, missed_steps, .. }, with_moments) = (&self.state, moments.shapes());
        let missed =
            |name: &String| match with_moments.contains_key(&format!("{}{name}", MOMENTS[0].0)) {
                true => missed_steps.get(name).map_or(0, |&missed| missed.min(progress.applied())),
                false => progress.applied(),
            };
        let trained = pipeline.model.parameters.iter().filter(|spec| !spec.frozen);
        let all = trained.map(|spec| (spec.name.clone(), missed(&spec.name)));
        pipeline.set_progress(progress, all.filter(|&(_, missed)| missed > 0).collect())
    }

    fn tensors(&self, name: &'static str) -> Result<TensorFile> {
        let path = self.folder.join(name);
        let found = match self.fetch {
            None => TensorFile::find_tensors(&path),
            Some(fetch) => {
                let copy = self.copy_of(name, fetch).map_err(|error| unfetched(&path, &error))?;
                TensorFile::find_in(copy, &path)
            }
        };
        let file = found.map_err(|fault| unread(&path, fault))?;
        let mut verified = self.verified.lock();
        if !verified.contains(&name) {
            if self.state.files.get(name) != Some(&file.checksum()?) {
                return Err(Error::damaged(&path, MISMATCH));
            }
            verified.push(name);
        }
        Ok(file)
    }

    fn copy_of(&self, name: &'static str, fetch: Fetch) -> io::Result<File> {
        let mut fetched = self.fetched.lock();
        if !fetched.contains_key(name) {
            fetched.insert(name, fetch(&self.folder.join(name))?);
        }
        fetched[name].try_clone()
    }
}

impl State {
    pub fn to_text(&self) -> serde_json::Result<String> {
        let state = serde_json::to_value(self)?;
        let checksum = checksum(&state);
        let file = json!({"format_version": FORMAT_VERSION, "checksum": checksum, "state": state});
        serde_json::to_string_pretty(&file)
    }

    fn from_text(text: &[u8], path: &Path) -> Result<Self> {
        let file: Value = serde_json::from_slice(text)
            .map_err(|error| Error::damaged(path, format!("damaged: {error}")))?;
        match file["format_version"].as_u64() {
            Some(1..=FORMAT_VERSION) if file["checksum"] == checksum(&file["state"]) => {
                Self::deserialize(&file["state"]).map_err(|error| foreign(path, &error))
            }
            Some(newer) if newer > FORMAT_VERSION => {
                Err(Error::file(path, format!("format {newer} needs a newer Baton")))
            }
            _ => Err(Error::damaged(path, MISMATCH)),
        }
    }
}

/// Tells a damaged file from one that cannot be read now. An error of the system says nothing about a
/// file's contents, unless it is that the file is gone.
fn unread(path: &Path, fault: Fault) -> Error {
    let system = fault.downcast_ref::<io::Error>().filter(|error| error.raw_os_error().is_some());
    // A link may lead to a disk that is not mounted.
    let is_cut_off = || path.ancestors().any(|place| place.is_symlink() && !place.exists());
    match system.map(io::Error::kind) {
        Some(io::ErrorKind::NotFound) if is_cut_off() => {
            Error::file(path, "it is behind a link that leads nowhere")
        }
        None | Some(io::ErrorKind::NotFound) => Error::damaged(path, fault),
        Some(_) => Error::file(path, fault),
    }
}

fn unfetched(path: &Path, error: &io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::NotFound => Error::damaged(path, error),
        _ => Error::file(path, error),
    }
}

/// Returns the error for a state that matches its checksum, and yet is not what was expected.
fn foreign(path: &Path, error: &serde_json::Error) -> Error {
    Error::file(path, format!("another program or version saved it: {error}"))
}

fn checksum(state: &Value) -> u32 {
    crc32fast::hash(state.to_string().as_bytes())
}
