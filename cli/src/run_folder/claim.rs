//! Taking a folder for a run: the lock, the checkpoint to go on from, and tidying after a kill.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_runtime::{Checkpoint, Snapshot};
use serde_json::Value;
use tracing::{info, warn};

use super::checkpoints::{self, newest};
use super::log::Log;
use super::{CHECKPOINTS, CONFIG, METRICS, RunFolder, RunState, SKIPPED};
use crate::fault::{OrBadInput, bad_input};

/// The right to train in a folder, taken before its state is read. It changes nothing there.
pub struct Claim {
    path: PathBuf,
    /// The locked log, if there is one yet.
    metrics: Option<Log>,
    newest: Option<PathBuf>,
    damaged: Vec<PathBuf>,
}

impl Claim {
    /// Refuses a folder in which training would overwrite anything that it should not.
    pub fn new(path: &Path, resume: bool) -> Result<Self> {
        let metrics = path.join(METRICS).exists().then(|| locked_metrics(path)).transpose()?;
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
            (false, None) if metrics.as_ref().is_some_and(Log::has_lines) => Err(bad_input!(
                "{folder} holds the log of a run with no checkpoint. Add --resume to start it again, or {new_one}"
            )),
            (_, newest) => Ok(Self { path: path.to_owned(), metrics, newest, damaged: Vec::new() }),
        }
    }

    /// The newest whole checkpoint and its state, or the state of a new run.
    pub fn starting_point(&mut self) -> Result<(Option<Checkpoint>, RunState)> {
        if self.newest.is_none() {
            return Ok((None, RunState::default()));
        }
        let ((checkpoint, mut state), damaged) = checkpoints::newest_whole(&self.path, |found| {
            let state: RunState = found.verify().and_then(|()| found.caller_state())?;
            Ok((found, state))
        })?;
        self.damaged = damaged;
        info!("Resuming from {}", checkpoint.folder().display());
        let best =
            state.best.as_ref().map(|best| checkpoint.folder().with_file_name(&best.checkpoint));
        if let Some(best) = best.filter(|best| best != checkpoint.folder())
            && let Err(fault) = Checkpoint::open(&best).and_then(|best| best.weights())
        {
            warn!("the best checkpoint is lost, so the next validation gives a new best: {fault}");
            state.best = None;
            self.damaged.extend(best.exists().then_some(best));
        }
        Ok((Some(checkpoint), state))
    }

    /// Creates what is missing, and takes the folder back to where `state` was saved.
    pub fn open(mut self, state: &RunState, config: &Value) -> Result<RunFolder> {
        let unwritable = format!("cannot write to the run's folder {}", self.path.display());
        let checkpoints = self.path.join(CHECKPOINTS);
        fs::create_dir_all(&checkpoints).context(unwritable.clone()).or_bad_input()?;
        let metrics = match self.metrics.take() {
            Some(metrics) => metrics,
            // Another run may have come and gone while this one was starting.
            None => Some(locked_metrics(&self.path)?)
                .filter(|log| !log.has_lines() && newest(&self.path) == self.newest)
                .ok_or_else(|| taken(&self.path))?,
        };
        self.tidy(&checkpoints).context(unwritable.clone()).or_bad_input()?;
        if metrics.has_lines() && self.newest.is_none() {
            let kept = self.path.join("metrics.previous.jsonl");
            fs::copy(self.path.join(METRICS), &kept).context(unwritable)?;
            warn!(
                "there is no checkpoint, so the run starts again. Its log so far is in {}",
                kept.display()
            );
        }
        let skipped = Log::open(self.path.join(SKIPPED))?;
        for (log, bytes) in [&metrics, &skipped].into_iter().zip(state.log_bytes) {
            log.cut(bytes)?;
        }
        let folder = RunFolder { path: self.path, logs: Some([metrics, skipped]) };
        // The user may have resumed with this very file, and have comments in it.
        if crate::config::read_document(&folder.path.join(CONFIG)).ok().as_ref() != Some(config) {
            folder.write(CONFIG, format!("{config:#}\n").as_bytes())?;
        }
        // Makes the new names last. Some network file systems cannot sync a folder.
        for changed in [checkpoints, folder.path.clone(), folder.path.join("..")] {
            let _ = File::open(changed).and_then(|changed| changed.sync_all());
        }
        Ok(folder)
    }

    /// Removes what killed saves left, and frees the names of damaged checkpoints.
    fn tidy(&self, checkpoints: &Path) -> std::io::Result<()> {
        // A folder that takes no checkpoint is better found now than at the first save.
        fs::create_dir_all(
            checkpoints.join("update-").with_extension(Snapshot::PARTIAL_EXTENSION),
        )?;
        for entry in fs::read_dir(checkpoints)? {
            let entry = entry?;
            let is_ours = entry.file_name().as_encoded_bytes().starts_with(b"update-");
            if is_ours && entry.path().extension() == Some(Snapshot::PARTIAL_EXTENSION.as_ref()) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        for damaged in &self.damaged {
            let mut aside = damaged.clone();
            while aside.symlink_metadata().is_ok() {
                aside.add_extension("damaged");
            }
            fs::rename(damaged, &aside)?;
            warn!("{} is set aside, and can be deleted", aside.display());
        }
        Ok(())
    }
}

/// The system lets go of the lock when its process ends, however it ends.
fn locked_metrics(run: &Path) -> Result<Log> {
    let metrics = Log::open(run.join(METRICS))?;
    match metrics.file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => return Err(taken(run)),
        Err(TryLockError::Error(error)) => {
            warn!("{} cannot be locked ({error}), so start no second run in it", run.display());
        }
    }
    Ok(metrics)
}

fn taken(run: &Path) -> anyhow::Error {
    bad_input!("another process is training in {}", run.display())
}
