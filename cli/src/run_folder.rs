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
pub const SKIPPED: &str = "skipped.jsonl";
const CONFIG: &str = "config.json";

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
    /// What the score is of, as `trainer.monitor` writes it.
    pub monitor: String,
    /// The name of its folder.
    pub checkpoint: String,
}

/// An open run. No other process can open it until this one ends.
pub struct RunFolder {
    path: PathBuf,
    metrics: File,
    skipped: File,
}

/// The right to train in a folder, taken before its state is read. It creates nothing.
pub struct Claim {
    path: PathBuf,
    /// The locked log, if there is one yet.
    metrics: Option<File>,
}

impl Claim {
    /// Refuses a folder in which training would overwrite anything that it should not.
    pub fn new(path: &Path, resume: bool) -> Result<Self> {
        let claim = Self { path: path.to_owned(), metrics: None };
        let metrics = path.join(METRICS).exists().then(|| claim.locked_metrics()).transpose()?;
        let (folder, new_one) = (path.display(), "give a new folder with --out");
        if path.join(CONFIG).exists() && !path.join(CHECKPOINTS).exists() && metrics.is_none() {
            return Err(bad_input!(
                "{folder} has a {CONFIG} that the run would overwrite; {new_one}"
            ));
        }
        match (resume, newest(path)) {
            (false, Some(_)) => Err(bad_input!(
                "{folder} already holds a run. Add --resume to go on with it, or {new_one}"
            )),
            (false, None) if has_lines(metrics.as_ref()) => Err(bad_input!(
                "{folder} holds the log of a run with no checkpoint. Add --resume to start it again, or {new_one}"
            )),
            _ => Ok(Self { metrics, ..claim }),
        }
    }

    /// Creates what is missing, and cuts the logs back to where `state` was saved.
    pub fn open(mut self, state: &RunState, config: &Value) -> Result<RunFolder> {
        let unwritable = format!("cannot write to the run's folder {}", self.path.display());
        fs::create_dir_all(self.path.join(CHECKPOINTS))
            .context(unwritable.clone())
            .or_bad_input()?;
        let metrics = match self.metrics.take() {
            Some(metrics) => metrics,
            None => Some(self.locked_metrics()?)
                .filter(|log| !has_lines(Some(log)))
                .ok_or_else(|| self.taken())?,
        };
        if has_lines(Some(&metrics)) && newest(&self.path).is_none() {
            let kept = self.path.join("metrics.previous.jsonl");
            fs::copy(self.path.join(METRICS), &kept).context(unwritable.clone())?;
            tracing::warn!(
                "there is no checkpoint, so the run starts again. Its log so far is in {}",
                kept.display()
            );
        }
        let skipped = self.log(SKIPPED)?;
        for (log, length) in [&metrics, &skipped].into_iter().zip(state.log_bytes) {
            log.set_len(length.min(log.metadata()?.len())).context(unwritable.clone())?;
        }
        let folder = RunFolder { path: self.path, metrics, skipped };
        // The user may have resumed with this very file, and have comments in it.
        if crate::config::read_document(&folder.path.join(CONFIG)).ok().as_ref() != Some(config) {
            folder.write(CONFIG, format!("{config:#}\n").as_bytes())?;
        }
        Ok(folder)
    }

    fn log(&self, name: &str) -> Result<File> {
        let path = self.path.join(name);
        let opened = File::options().create(true).append(true).open(&path);
        opened.with_context(|| format!("cannot write {}", path.display())).or_bad_input()
    }

    fn locked_metrics(&self) -> Result<File> {
        let metrics = self.log(METRICS)?;
        match metrics.try_lock() {
            Err(TryLockError::WouldBlock) => Err(self.taken()),
            // Some network file systems have no locks, and a run must still work there.
            _ => Ok(metrics),
        }
    }

    fn taken(&self) -> anyhow::Error {
        bad_input!("another process is training in {}", self.path.display())
    }
}

fn has_lines(log: Option<&File>) -> bool {
    log.is_some_and(|log| log.metadata().is_ok_and(|log| log.len() > 0))
}

impl RunFolder {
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
