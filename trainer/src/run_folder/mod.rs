//! Keeps a run's folder, with its config, tokenizer, logs and checkpoints.

mod bucket;
mod checkpoints;
mod claim;
mod events;
mod handle;
mod history;
mod log;
mod pruner;
pub mod report_files;
mod saving;
mod state;

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage;
use bucket::Writer;
pub use checkpoints::{
    Pick, SCORED, checkpoint_name, newest, newest_state, open_checkpoint, weights,
};
pub use claim::Claim;
use handle::FolderHandle;
pub use history::{History, Score, Series};
use log::{Log, Written};
pub use pruner::Pruner;
use report_files::{Findings, ReportFile, SplitView};
pub use saving::{Saving, Taken};
use serde_json::Value;
pub use state::{Fingerprints, PhaseStart, RunSettings, RunState, VALIDATION_SET};

use crate::bad_input;
use crate::files::{self, cannot_write};
use crate::session::Ranks;

const CHECKPOINTS: &str = "checkpoints";
pub const CONFIG: &str = "config.json";
pub const TEXT_MODEL: &str = "text";
pub const METRICS: &str = "metrics.jsonl";
pub const SKIPPED: &str = "skipped.jsonl";
/// A run writes these files at the top of its folder.
const FILES: [&str; 5] = [CONFIG, METRICS, SKIPPED, SplitView::FILE, Findings::FILE];

/// Holds an open run. No other process can open it until this one ends, or in a bucket, without
/// ending it.
pub struct RunFolder {
    path: PathBuf,
    /// These log the metrics, the skipped files and TensorBoard's events. It is `None` on a rank
    /// that leaves those to the leader.
    logs: Option<[Log; 3]>,
    /// Only a run in a bucket has this.
    writer: Option<Writer>,
    /// Only a local run has this.
    handle: Option<FolderHandle>,
}

impl RunFolder {
    /// Returns this rank's view of the folder that the leader has `opened`. It fails unless all
    /// ranks see the same one.
    pub fn share(ranks: &Ranks, path: &Path, opened: Option<Self>) -> Result<Self> {
        let unopened = || Self { path: path.to_owned(), logs: None, writer: None, handle: None };
        let mut folder = opened.unwrap_or_else(unopened);
        if ranks.is_alone() {
            return Ok(folder);
        }
        // The name is new, so no network file system can remember that it was absent.
        let (token, of_writer) = ranks.on_leader("the folder's token", || {
            let token = format!(".token-{:016x}", RandomState::new().hash_one(path));
            folder.write(&token, b"")?;
            Ok((token, folder.writer.as_ref().map(|writer| writer.token.clone())))
        })?;
        let seen = Self::check_shared(&path.join(&token));
        let seen =
            seen.and_then(|()| if ranks.is_leader() { Ok(()) } else { folder.join(of_writer) });
        let seen = ranks.agree("the folder", seen);
        if ranks.is_leader() {
            storage::remove(&path.join(token)).with_context(|| cannot_write(path))?;
        }
        seen.map(|()| folder)
    }

    /// Lets a rank other than the leader write its shards. In a bucket it has the leader's token.
    fn join(&mut self, token: Option<String>) -> Result<()> {
        self.writer = token.map(|token| Writer::with_token(&self.path, token));
        if self.writer.is_none() {
            let metrics = File::open(self.path.join(METRICS));
            let handle = metrics.and_then(|metrics| FolderHandle::of(&self.path, &metrics));
            self.handle = Some(handle.with_context(|| cannot_write(&self.path))?);
        }
        Ok(())
    }

    /// Fails unless this rank sees what the leader has in the run's folder.
    pub fn check_shared(entry: &Path) -> Result<()> {
        if files::exists(entry)? {
            return Ok(());
        }
        Err(bad_input!(
            "it does not see {}, which rank 0 does. The run's folder must be on a file system or in a bucket that all ranks share",
            entry.display()
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns where the checkpoint of this name is, or will be.
    pub fn checkpoint(&self, name: &str) -> PathBuf {
        self.path.join(CHECKPOINTS).join(name)
    }

    /// Replaces a file in one step, so that a kill leaves the old one or the new.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        self.handle.iter().try_for_each(FolderHandle::check)?;
        let path = self.path.join(name);
        if storage::read(&path).is_ok_and(|old| old == contents) {
            return Ok(());
        }
        files::write(&path, contents)
    }

    pub fn log_metrics(&self, line: &Value) {
        if let Some([metrics, _, for_tensorboard]) = &self.logs {
            metrics.add(format!("{line}\n").as_bytes());
            for_tensorboard.add(&events::of_line(line));
        }
    }

    pub fn log_skipped(&self, line: &Value) {
        self.logs.iter().for_each(|[_, skipped, _]| skipped.add(format!("{line}\n").as_bytes()));
    }

    /// Writes the lines logged so far, and returns [`RunState::log_bytes`].
    pub fn flush_logs(&self) -> Result<[u64; 2]> {
        let Some([metrics, skipped, events]) = &self.logs else { return Ok([0; 2]) };
        self.handle.iter().try_for_each(FolderHandle::check)?;
        let lengths = [metrics.flush()?, skipped.flush()?];
        events.flush().map(|_| lengths)
    }

    /// Returns a save that another thread may do.
    pub fn saving(&self, target: PathBuf) -> Result<Saving> {
        let (writer, handle) = (self.writer.clone(), self.handle.clone());
        Ok(Saving { target, logs: self.written_logs()?, writer, handle })
    }

    /// Removes the checkpoints that are no longer kept, while the folder is this run's. `added` counts
    /// those that are new since the last call.
    pub fn prune(&self, pruner: &mut Pruner, added: usize) {
        pruner.prune(&self.path, added, || self.check_owner());
    }

    pub fn move_checkpoint(&self, folder: &Path, to: &Path) -> Result<()> {
        self.check_owner()?;
        checkpoints::rename(folder, to).with_context(|| cannot_write(to))
    }

    fn check_owner(&self) -> Result<()> {
        self.handle.iter().try_for_each(FolderHandle::check)?;
        Ok(self.writer.iter().try_for_each(Writer::check)?)
    }

    /// Gives a bucket the lines that were logged after the last checkpoint.
    pub fn close(&self) -> Result<()> {
        let Some(writer) = &self.writer else { return Ok(()) };
        writer.upload(&self.written_logs()?).with_context(|| cannot_write(&self.path.join(METRICS)))
    }

    fn written_logs(&self) -> std::io::Result<Vec<Written>> {
        self.logs.iter().flatten().map(Log::written).collect()
    }
}

/// Fails if writing `file`, which `flag` named, would change what any run keeps.
pub fn refuse_its_files(file: &Path, flag: &str) -> Result<()> {
    checkpoints::refuse_among_checkpoints(file, flag)?;
    let folder = file.parent().unwrap_or(file);
    match FILES.iter().any(|name| file.ends_with(name)) && newest(folder)?.is_some() {
        true => refuse_files_of(folder, file, flag),
        false => Ok(()),
    }
}

/// Fails if `file` is one of the files that this `run` keeps, even if the run has not begun.
pub fn refuse_files_of(run: &Path, file: &Path, flag: &str) -> Result<()> {
    let place = |path: &Path| std::path::absolute(path).ok();
    if FILES.iter().any(|name| place(&run.join(name)) == place(file)) {
        let file = file.display();
        return Err(bad_input!("{file} is one of a run's own files. Give another with {flag}"));
    }
    Ok(())
}

/// Returns a local folder that has the run's tokenizer or vocabulary: its own, or a copy from its bucket.
pub fn with_text(run: &Path) -> Result<PathBuf> {
    if storage::is_remote(run) { bucket::copy_of_text(run) } else { Ok(run.to_owned()) }
}

/// Returns the folder that holds `file`, if the file is named like a run's config.
pub fn of_config(file: &Path) -> Option<PathBuf> {
    let folder = file.parent().filter(|_| file.ends_with(CONFIG))?;
    Some(if folder.as_os_str().is_empty() { ".".into() } else { folder.to_owned() })
}

/// Finds the run in one of whose checkpoints this file lies.
pub fn of_weights(file: &Path) -> Result<Option<PathBuf>> {
    let spellings = match storage::is_remote(file) {
        true => vec![file.to_owned()],
        // The path as given comes first, since the checkpoints may be a link to another disk.
        false => [std::path::absolute(file), file.canonicalize()].into_iter().flatten().collect(),
    };
    for file in spellings {
        let checkpoints = file.ancestors().nth(2).filter(|folder| folder.ends_with(CHECKPOINTS));
        if let Some(run) = checkpoints.and_then(Path::parent)
            && files::exists(&run.join(CONFIG))?
        {
            return Ok(Some(run.to_owned()));
        }
    }
    Ok(None)
}
