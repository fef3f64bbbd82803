//! A run's folder: its config, tokenizer, logs and checkpoints.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_runtime::{Checkpoint, Pipeline, TensorFile};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::fault::{OrBadInput, bad_input};

const CHECKPOINTS: &str = "checkpoints";
pub const METRICS: &str = "metrics.jsonl";
const SKIPPED: &str = "skipped.jsonl";

/// The training loop's part of a checkpoint.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct RunState {
    pub epochs_done: u64,
    /// Samples of the next epoch that are done.
    pub position: usize,
    pub best: Option<Best>,
    pub epochs_since_best: u64,
    pub threads: usize,
    pub physical_devices: usize,
    pub last_loss: Option<f64>,
    /// The last validation's, if the weights have not changed since.
    pub metrics: Option<Value>,
    pub skipped_samples: u64,
    /// The lengths of `metrics.jsonl` and `skipped.jsonl`, to which a resume cuts them back.
    log_bytes: [u64; 2],
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Best {
    pub score: f64,
    /// The name of its folder.
    pub checkpoint: String,
}

/// An open run. No other process can open it until this one ends.
pub struct RunFolder {
    path: PathBuf,
    metrics: File,
    skipped: File,
}

impl RunFolder {
    /// Whether a run has left anything here that a new one would overwrite.
    pub fn is_used(path: &Path) -> bool {
        newest(path).is_some() || fs::metadata(path.join(METRICS)).is_ok_and(|log| log.len() > 0)
    }

    /// Creates or locks the folder, and cuts its logs back to where `state` was saved.
    pub fn open(path: &Path, state: &RunState) -> Result<Self> {
        let unwritable = || format!("cannot write to the run's folder {}", path.display());
        fs::create_dir_all(path.join(CHECKPOINTS)).with_context(unwritable).or_bad_input()?;
        let log = |name| File::options().create(true).append(true).open(path.join(name));
        let (metrics, skipped) =
            (log(METRICS).with_context(unwritable)?, log(SKIPPED).with_context(unwritable)?);
        // Some network file systems have no locks, and a run must still work there.
        if let Err(TryLockError::WouldBlock) = metrics.try_lock() {
            return Err(bad_input!("another process is training in {}", path.display()));
        }
        for (log, length) in [&metrics, &skipped].into_iter().zip(state.log_bytes) {
            log.set_len(length.min(log.metadata()?.len())).with_context(unwritable)?;
        }
        Ok(Self { path: path.to_owned(), metrics, skipped })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        let folder = path.parent().unwrap_or(&self.path);
        fs::create_dir_all(folder)
            .and_then(|()| fs::write(&path, contents))
            .with_context(|| self.cannot_write(name))
    }

    pub fn log_metrics(&self, line: &Value) -> Result<()> {
        (&self.metrics)
            .write_all(format!("{line}\n").as_bytes())
            .with_context(|| self.cannot_write(METRICS))
    }

    pub fn log_skipped(&self, line: &Value) -> Result<()> {
        (&self.skipped)
            .write_all(format!("{line}\n").as_bytes())
            .with_context(|| self.cannot_write(SKIPPED))
    }

    /// Saves a checkpoint, unless this point of the run has one. Returns its folder.
    pub fn save(&self, pipeline: &Pipeline, state: &RunState) -> Result<PathBuf> {
        let folder = self.path.join(CHECKPOINTS).join(checkpoint_name(pipeline, state));
        if !folder.exists() {
            let log_bytes = [self.metrics.metadata()?.len(), self.skipped.metadata()?.len()];
            Checkpoint::save(pipeline, &folder, &RunState { log_bytes, ..state.clone() })?;
            tracing::debug!("Saved {}", folder.display());
        }
        Ok(folder)
    }

    fn cannot_write(&self, name: &str) -> String {
        format!("cannot write {}", self.path.join(name).display())
    }
}

/// An epoch's validation changes the state without an update, so the name holds both counts.
pub fn checkpoint_name(pipeline: &Pipeline, state: &RunState) -> String {
    format!("update-{:08}-epoch-{}", pipeline.progress().updates(), state.epochs_done)
}

/// The folder of a run's newest checkpoint.
pub fn newest(run: &Path) -> Option<PathBuf> {
    let numbered = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let (update, epoch) = name.strip_prefix("update-")?.split_once("-epoch-")?;
        Some(((update.parse::<u64>().ok()?, epoch.parse::<u64>().ok()?), entry.path()))
    };
    let checkpoints = fs::read_dir(run.join(CHECKPOINTS)).ok()?.flatten().filter_map(numbered);
    checkpoints.max().map(|(_, folder)| folder)
}

/// The state in a run's newest checkpoint.
pub fn newest_state(run: &Path) -> Result<Option<RunState>> {
    newest(run).map(|folder| Checkpoint::open(&folder)?.caller_state()).transpose().or_bad_input()
}

/// Which of a run's checkpoints is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Pick {
    Newest,
    Best,
    BestElseNewest,
}

/// The weights at `path`, which is a run's folder, a checkpoint or a weights file.
pub fn weights(path: &Path, pick: Pick) -> Result<TensorFile> {
    if !path.is_dir() {
        let name = path.to_string_lossy();
        if [".pth", ".pth.tar", ".pt"].iter().any(|ending| name.ends_with(ending)) {
            return Err(bad_input!(
                "{name}: Baton reads weights as safetensors; save its `state_dict` in that format"
            ));
        }
        return TensorFile::open(path).or_bad_input();
    }
    let folder = match newest(path) {
        None if path.join("state.json").exists() => path.to_owned(),
        None => return Err(bad_input!("{} holds no checkpoint", path.display())),
        Some(newest) if pick == Pick::Newest => newest,
        Some(newest) => match newest_state(path)?.and_then(|state| state.best) {
            Some(best) => newest.with_file_name(best.checkpoint),
            None if pick == Pick::BestElseNewest => newest,
            None => {
                let why = "it needs `trainer.monitor` and a validation at the end of an epoch";
                return Err(bad_input!("{} has no best checkpoint: {why}", path.display()));
            }
        },
    };
    Checkpoint::open(&folder).and_then(|checkpoint| checkpoint.weights()).or_bad_input()
}
