use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::shard_index::{INDEX, ShardIndex, shard_name};
use super::single_file::{Fault, SingleFile};
use super::spread::Spread;
use super::tensor_file::open_local;
use super::{Snapshot, TensorFile};
use crate::execute::Slot;
use crate::{Error, Pipeline, Progress, Result};

const FORMAT_VERSION: u64 = 2;
const SHARDED_FORMAT_VERSION: u64 = 3;
/// With more ranks' shards open, a process could reach the usual limit of 1,024 files.
const MANY_RANKS: usize = 128;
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
///
/// It has two tensor files, or two for each rank if it is [sharded](crate::ShardedSnapshot). Every
/// call works on both kinds.
pub struct Checkpoint {
    folder: PathBuf,
    pub(super) state: State,
    /// These tensor files are known to match their checksums.
    verified: Mutex<BTreeSet<String>>,
    fetch: Option<Fetch>,
    /// The local copies are kept, so that no tensor file is fetched twice.
    fetched: Mutex<BTreeMap<String, File>>,
}

/// Such a function gives a local copy of a file, open at its start.
type Fetch = fn(&Path) -> io::Result<File>;

#[derive(Serialize, Deserialize)]
pub(super) struct State {
    /// This has the CRC-32 of every other file.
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
        Self::open_by(folder, None)
    }

    /// Does what [`Self::open`] does for a checkpoint in a place that is no folder, such as a bucket.
    /// `fetch` gives a local copy of one of its files, open at its start. Of its errors, only
    /// `NotFound` counts as damage.
    pub fn open_with(folder: &Path, fetch: fn(&Path) -> io::Result<File>) -> Result<Self> {
        Self::open_by(folder, Some(fetch))
    }

    fn open_by(folder: &Path, fetch: Option<Fetch>) -> Result<Self> {
        let path = folder.join(STATE);
        let state = State::from_text(&contents(&path, fetch)?, &path)?;
        let (verified, fetched) = Default::default();
        Ok(Self { folder: folder.to_owned(), state, verified, fetch, fetched })
    }

    /// Checks every file against its checksum.
    pub fn verify(&self) -> Result<()> {
        self.files().into_iter().try_for_each(|name| self.verify_file(name))
    }

    /// Names the files that have checksums: those of the weights, then those of the optimizer, each
    /// in the order of their ranks, and then a sharded checkpoint's index.
    pub fn files(&self) -> Vec<&str> {
        if !self.state.is_sharded() {
            return TENSOR_FILES.to_vec();
        }
        let mut names: Vec<_> = self.state.files.keys().map(String::as_str).collect();
        names.sort_by_key(|&name| (name == INDEX, name.starts_with("optimizer")));
        names
    }

    /// Checks one of the [files](Self::files), so that ranks can share that work.
    pub fn verify_file(&self, name: &str) -> Result<()> {
        if name == INDEX { self.index().map(drop) } else { self.file(name).map(drop) }
    }

    /// Takes one of the files as checked, because another rank has checked it. A copy that this one
    /// fetches is still checked.
    pub fn trust_file(&self, name: &str) {
        self.verified.lock().extend(self.fetch.is_none().then(|| name.to_owned()));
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

    /// Returns the f32 weights, by parameter name. For a sharded checkpoint, their path is that of its
    /// index.
    pub fn weights(&self) -> Result<TensorFile> {
        self.tensors(WEIGHTS, |_| Some(0..i64::MAX))
    }

    /// Opens one of [`TENSOR_FILES`], or the shards that stand for it. `wanted` gives the elements of
    /// a tensor that will be read, and a shard that has none of them is left alone.
    pub(super) fn tensors(
        &self,
        whole: &str,
        wanted: impl Fn(&str) -> Option<Range<i64>>,
    ) -> Result<TensorFile> {
        if !self.state.is_sharded() {
            return self.file(whole);
        }
        let (ShardIndex { ranks, weights, optimizer }, path) =
            (self.index()?, self.folder.join(INDEX));
        let (places, mut needed) =
            (if whole == WEIGHTS { weights } else { optimizer }, BTreeSet::new());
        for (key, place) in &places {
            if !place.is_whole() {
                return Err(Error::file(
                    &path,
                    format!("the runs of `{key}` do not fill its shape"),
                ));
            }
            let Some(elements) = wanted(key) else { continue };
            needed.extend(place.overlaps(elements).map(|(rank, ..)| rank));
        }
        let open = |rank| Ok((rank, self.file(&shard_name(whole, rank, ranks))?));
        let spread =
            Spread::new(&path, places, needed.into_iter().map(open).collect::<Result<_>>()?);
        Ok(TensorFile::of_shards(&path, spread?))
    }

    fn index(&self) -> Result<ShardIndex> {
        let path = self.folder.join(INDEX);
        let text = contents(&path, self.fetch)?;
        if self.state.files.get(INDEX) != Some(&crc32fast::hash(&text)) {
            return Err(Error::damaged(&path, MISMATCH));
        }
        serde_json::from_slice(&text).map_err(|error| foreign(&path, &error))
    }

    fn file(&self, name: &str) -> Result<TensorFile> {
        if self.state.files.len() > 2 * MANY_RANKS {
            baton_torch_ext::files::raise_open_limit();
        }
        let path = self.folder.join(name);
        let file = match self.fetch {
            None => open_local(&path).map_err(|error| unread(&path, error.into()))?,
            Some(fetch) => self.copy_of(name, fetch).map_err(|error| unfetched(&path, &error))?,
        };
        let file = SingleFile::new(file).map_err(|fault| unread(&path, fault))?;
        let mut verified = self.verified.lock();
        if !verified.contains(name) {
            let checksum = file.checksum().map_err(|error| Error::file(&path, error))?;
            if self.state.files.get(name) != Some(&checksum) {
                return Err(Error::damaged(&path, MISMATCH));
            }
            verified.insert(name.to_owned());
        }
        Ok(TensorFile::of_single(&path, file))
    }

    fn copy_of(&self, name: &str, fetch: Fetch) -> io::Result<File> {
        let mut fetched = self.fetched.lock();
        if !fetched.contains_key(name) {
            fetched.insert(name.to_owned(), fetch(&self.folder.join(name))?);
        }
        fetched[name].try_clone()
    }
}

impl State {
    /// Returns the state of a checkpoint whose files are still to be written.
    pub fn of(pipeline: &Pipeline, caller_state: &impl Serialize) -> Result<Self> {
        let caller = serde_json::to_value(caller_state)
            .map_err(|error| Error::Invalid(format!("the state to save is not JSON: {error}")))?;
        let (progress, missed_steps) = (pipeline.progress().clone(), pipeline.missed_steps.clone());
        Ok(Self { progress, missed_steps, caller, files: BTreeMap::new() })
    }

    fn is_sharded(&self) -> bool {
        self.files.contains_key(INDEX)
    }

    pub fn to_text(&self) -> serde_json::Result<String> {
        let state = serde_json::to_value(self)?;
        let checksum = checksum(&state);
        let version = if self.is_sharded() { SHARDED_FORMAT_VERSION } else { FORMAT_VERSION };
        let file = json!({"format_version": version, "checksum": checksum, "state": state});
        serde_json::to_string_pretty(&file)
    }

    fn from_text(text: &[u8], path: &Path) -> Result<Self> {
        let file: Value = serde_json::from_slice(text)
            .map_err(|error| Error::damaged(path, format!("damaged: {error}")))?;
        match file["format_version"].as_u64() {
            Some(1..=SHARDED_FORMAT_VERSION) if file["checksum"] == checksum(&file["state"]) => {
                Self::deserialize(&file["state"]).map_err(|error| foreign(path, &error))
            }
            Some(newer) if newer > SHARDED_FORMAT_VERSION => {
                Err(Error::file(path, format!("format {newer} needs a newer Baton")))
            }
            _ => Err(Error::damaged(path, MISMATCH)),
        }
    }
}

fn contents(path: &Path, fetch: Option<Fetch>) -> Result<Vec<u8>> {
    let Some(fetch) = fetch else {
        return fs::read(path).map_err(|error| unread(path, error.into()));
    };
    let mut text = Vec::new();
    let read = fetch(path).and_then(|mut file| file.read_to_end(&mut text));
    read.map(|_| text).map_err(|error| unfetched(path, &error))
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
