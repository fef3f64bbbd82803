//! Takes a folder for a run: locks it, finds the checkpoint to go on from, and tidies after a kill.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage;
use baton_runtime::{Checkpoint, Snapshot};
use serde_json::Value;
use tracing::{info, warn};

use super::bucket::{self, WRITER, Writer};
use super::checkpoints::{self, newest, open_checkpoint};
use super::handle::FolderHandle;
use super::log::Log;
use super::{
    CHECKPOINTS, CONFIG, FILES, METRICS, RunFolder, RunState, SKIPPED, TEXT_MODEL, events,
};
use crate::error::OrBadInput;
use crate::{bad_input, files};

/// A claim is the right to train in a folder, taken before its state is read. It changes nothing there.
pub struct Claim {
    path: PathBuf,
    /// This is the locked log, if there is one yet.
    metrics: Option<Log>,
    newest: Option<PathBuf>,
    damaged: Vec<PathBuf>,
    /// It is set if a run has written in the folder, so that the files under a run's names are its own.
    has_run: bool,
}

impl Claim {
    /// Refuses a folder in which training would overwrite anything that it should not.
    pub fn new(path: &Path, resume: bool) -> Result<Self> {
        // A bucket has no lock, so there the log is read second, and cannot be the older.
        let in_bucket = storage::is_remote(path).then(|| newest(path)).transpose()?;
        let metrics =
            files::exists(&path.join(METRICS))?.then(|| locked_metrics(path)).transpose()?;
        let (folder, new_one) = (path.display(), "give a new folder with --out");
        let newest = in_bucket.map_or_else(|| newest(path), Ok)?;
        let has_run = newest.is_some() || has_begun(path)?;
        refuse_to_overwrite(path, FILES.into_iter().filter(|_| !has_run))?;
        match (resume, newest) {
            (false, Some(_)) => Err(bad_input!(
                "{folder} already holds a run. Add --resume to go on with it, or {new_one}"
            )),
            (false, None) if metrics.as_ref().is_some_and(Log::has_lines) => Err(bad_input!(
                "{folder} holds the log of a run with no checkpoint. Add --resume to start it again, or {new_one}"
            )),
            (_, newest) => {
                Ok(Self { path: path.to_owned(), metrics, newest, damaged: Vec::new(), has_run })
            }
        }
    }

    /// Refuses a folder in which the task's own files would overwrite the user's.
    pub fn check_files(&self, files: &[(String, Vec<u8>)]) -> Result<()> {
        for (name, _) in files {
            let is_kept = Path::new(name).parent() == Some(TEXT_MODEL.as_ref());
            anyhow::ensure!(is_kept, "the task's file {name} must be in {TEXT_MODEL}/");
        }
        refuse_to_overwrite(&self.path, files.iter().map(|file| &*file.0).filter(|_| !self.has_run))
    }

    /// Returns the newest whole checkpoint and its state, or the state of a new run. `verify` checks
    /// those of a checkpoint's files that it is given.
    pub fn starting_point(
        &mut self,
        verify: &dyn Fn(&Checkpoint, &[&str]) -> baton_runtime::Result<()>,
    ) -> Result<(Option<Checkpoint>, RunState)> {
        if self.newest.is_none() {
            return Ok((None, RunState::default()));
        }
        let ((checkpoint, mut state), damaged) = checkpoints::newest_whole(&self.path, |found| {
            let state: RunState =
                verify(&found, &found.files()).and_then(|()| found.caller_state())?;
            Ok((found, state))
        })?;
        self.damaged = damaged;
        info!("Resuming from {}", checkpoint.folder().display());
        let best =
            state.best.as_ref().map(|best| checkpoint.folder().with_file_name(&best.checkpoint));
        let verify_weights = |best: Checkpoint| {
            let mut files = best.files();
            files.retain(|name| !name.starts_with("optimizer"));
            verify(&best, &files)
        };
        if let Some(best) = best.filter(|best| best != checkpoint.folder())
            && let Err(fault) = open_checkpoint(&best).and_then(verify_weights)
        {
            if !checkpoints::is_damage(&fault) {
                return Err(checkpoints::unusable(&fault));
            }
            warn!("the best checkpoint is lost, so the next validation gives a new best: {fault}");
            state.best = None;
            self.damaged.extend(files::exists(&best)?.then_some(best));
        }
        Ok((Some(checkpoint), state))
    }

    /// Creates what is missing, and takes the folder back to where `state` was saved, after
    /// that many `updates`.
    pub fn open(mut self, state: &RunState, updates: u64, config: &Value) -> Result<RunFolder> {
        let unwritable = format!("cannot write to the run's folder {}", self.path.display());
        let (checkpoints, is_local) =
            (self.path.join(CHECKPOINTS), !storage::is_remote(&self.path));
        if is_local {
            fs::create_dir_all(&checkpoints).context(unwritable.clone()).or_bad_input()?;
        }
        let had_log = self.metrics.is_some();
        let metrics = self.metrics.take().map_or_else(|| locked_metrics(&self.path), Ok)?;
        // While this run was starting without a lock, another may have saved, or come and gone.
        if (!had_log && metrics.has_lines()) || newest(&self.path)? != self.newest {
            return Err(taken(&self.path));
        }
        let writer = (!is_local).then(|| Writer::take(&self.path)).transpose();
        let writer = writer.context(unwritable.clone()).or_bad_input()?;
        self.tidy().context(unwritable.clone()).or_bad_input()?;
        if metrics.has_lines() && self.newest.is_none() {
            let kept = self.path.join("metrics.previous.jsonl");
            storage::write_with(&kept, |copy| metrics.written()?.copy_to(copy))
                .context(unwritable)?;
            let kept = kept.display();
            warn!("there is no checkpoint, so the run starts again. Its log so far is in {kept}");
        }
        let skipped = Log::open(self.path.join(SKIPPED))?;
        for (log, bytes) in [&metrics, &skipped].into_iter().zip(state.log_bytes) {
            log.cut(bytes)?;
        }
        let for_tensorboard = Log::open(self.path.join(events::new_file_name()))?;
        for_tensorboard.add(&events::opening(updates));
        let handle = is_local.then(|| FolderHandle::of(&self.path, &metrics.file)).transpose()?;
        let logs = Some([metrics, skipped, for_tensorboard]);
        let folder = RunFolder { path: self.path, logs, writer, handle };
        // The user may have resumed with this very file, and have comments in it.
        if crate::config::read_document(&folder.path.join(CONFIG)).ok().as_ref() != Some(config) {
            folder.write(CONFIG, format!("{config:#}\n").as_bytes())?;
        }
        // Syncing makes the new names last. Some network file systems cannot sync a folder.
        for changed in [checkpoints, folder.path.clone(), folder.path.join("..")] {
            let _ = is_local.then(|| File::open(changed)?.sync_all());
        }
        Ok(folder)
    }

    /// Removes what killed saves left, and frees the names of damaged checkpoints.
    fn tidy(&self) -> std::io::Result<()> {
        match storage::is_remote(&self.path) {
            true => bucket::remove_unfinished(&self.path)?,
            false => remove_partial(&self.path.join(CHECKPOINTS))?,
        }
        for damaged in &self.damaged {
            let mut aside = damaged.clone();
            while aside.is_symlink() || storage::exists(&aside)? {
                aside.add_extension("damaged");
            }
            checkpoints::rename(damaged, &aside)?;
            warn!("{} is set aside, and can be deleted", aside.display());
        }
        Ok(())
    }
}

fn remove_partial(checkpoints: &Path) -> std::io::Result<()> {
    // A folder that takes no checkpoint is better found now than at the first save.
    fs::create_dir_all(checkpoints.join("update-").with_extension(Snapshot::PARTIAL_EXTENSION))?;
    for entry in fs::read_dir(checkpoints)? {
        let entry = entry?;
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(b"update-");
        if is_ours && entry.path().extension() == Some(Snapshot::PARTIAL_EXTENSION.as_ref()) {
            fs::remove_dir_all(entry.path())?;
        }
    }
    Ok(())
}

/// Tells whether a run has written in a folder that has no checkpoint.
fn has_begun(folder: &Path) -> Result<bool> {
    // A run makes the checkpoints' folder and its log, or in a bucket its writer, before all else.
    let log = folder.join(METRICS);
    let has_just_begun = match storage::is_remote(folder) {
        true => files::exists(&folder.join(WRITER))?,
        false => log.exists() && files::is_vacant(&log) && folder.join(CHECKPOINTS).is_dir(),
    };
    Ok(has_just_begun || files::starts_with(&log, r#"{"update":"#))
}

fn refuse_to_overwrite<'a>(folder: &Path, mut names: impl Iterator<Item = &'a str>) -> Result<()> {
    let Some(file) = names.find(|name| !files::is_vacant(&folder.join(name))) else {
        return Ok(());
    };
    let folder = folder.display();
    Err(bad_input!(
        "{folder} has a {file} that the run would overwrite; give a new folder with --out"
    ))
}

fn locked_metrics(run: &Path) -> Result<Log> {
    let metrics = Log::open(run.join(METRICS))?;
    if files::lock(&metrics.file, run) { Ok(metrics) } else { Err(taken(run)) }
}

fn taken(run: &Path) -> anyhow::Error {
    bad_input!("another process is training in {}", run.display())
}
