//! A run's folder: its config, tokenizer, logs and checkpoints.

mod checkpoints;
mod claim;
mod log;
mod state;

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
pub use checkpoints::{
    Pick, checkpoint_name, newest, newest_state, prune, refuse_among_checkpoints, weights,
};
pub use claim::Claim;
use log::Log;
use serde_json::Value;
pub use state::{PhaseStart, Recipe, RunState};

use crate::fault::bad_input;
use crate::files::{self, cannot_write};
use crate::ranks;

const CHECKPOINTS: &str = "checkpoints";
pub const CONFIG: &str = "config.json";
const TEXT_MODEL: &str = "text";
/// All that any model keeps there.
const TEXT_FILES: [&str; 5] = ["config.json", "tokenizer.json", "vocab.txt", "source.vocab", "target.vocab"];
pub const METRICS: &str = "metrics.jsonl";
pub const SKIPPED: &str = "skipped.jsonl";

/// An open run. No other process can open it until this one ends.
pub struct RunFolder {
    path: PathBuf,
    /// The metrics and the skipped files. `None` on a rank that leaves all writing to the leader.
    logs: Option<[Log; 2]>,
}

impl RunFolder {
    /// Every rank's view of the folder that the leader has `opened`. Fails unless all see the same one.
    pub fn share(path: &Path, opened: Option<Self>) -> Result<Self> {
        let folder = opened.unwrap_or_else(|| Self { path: path.to_owned(), logs: None });
        if ranks::is_alone() {
            return Ok(folder);
        }
        // A new name, of which no network file system can remember that it was absent.
        let token = ranks::from_leader("the folder's token", || {
            let token = format!(".token-{:016x}", RandomState::new().hash_one(path));
            folder.write(&token, b"").map(|()| token)
        })?;
        let seen = ranks::agree("the folder", Self::check_shared(&path.join(&token)));
        if ranks::is_leader() {
            fs::remove_file(path.join(token)).with_context(|| cannot_write(path))?;
        }
        seen.map(|()| folder)
    }

    /// Fails unless this rank sees what the leader has in the run's folder.
    pub fn check_shared(entry: &Path) -> Result<()> {
        if entry.exists() {
            return Ok(());
        }
        Err(bad_input!(
            "it does not see {}, which rank 0 does. The run's folder must be on a file system that all ranks share",
            entry.display()
        ))
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Where the checkpoint of this name is, or will be.
    pub fn checkpoint(&self, name: &str) -> PathBuf {
        self.path.join(CHECKPOINTS).join(name)
    }

    /// Replaces a file in one step, so that a kill leaves the old one or the new.
    pub fn write(&self, name: &str, contents: &[u8]) -> Result<()> {
        let path = self.path.join(name);
        if fs::read(&path).is_ok_and(|old| old == contents) {
            return Ok(());
        }
        files::replace(&path, |draft| Ok(fs::write(draft, contents)?))
    }

    pub fn log_metrics(&self, line: &Value) {
        self.logs.iter().for_each(|[metrics, _]| metrics.add(line));
    }

    pub fn log_skipped(&self, line: &Value) {
        self.logs.iter().for_each(|[_, skipped]| skipped.add(line));
    }

    /// Writes the lines logged so far, and returns [`RunState::log_bytes`].
    pub fn flush_logs(&self) -> Result<[u64; 2]> {
        let Some([metrics, skipped]) = &self.logs else { return Ok([0; 2]) };
        Ok([metrics.flush()?, skipped.flush()?])
    }

    /// For syncing the logs from another thread.
    pub fn log_files(&self) -> Result<Vec<File>> {
        self.logs.iter().flatten().map(|log| Ok(log.file.try_clone()?)).collect()
    }
}

/// The run's own copy of its text model's config and tokenizer, with which a resume needs no hub.
pub fn text_model(run: &Path) -> Option<PathBuf> {
    let folder = run.join(TEXT_MODEL);
    TEXT_FILES[..2].iter().all(|name| folder.join(name).is_file()).then_some(folder)
}

/// The folder of which `file` would be the config, if that is a run.
pub fn of_config(file: &Path) -> Option<PathBuf> {
    let folder = file.parent().filter(|_| file.ends_with(CONFIG))?;
    Some(if folder.as_os_str().is_empty() { ".".into() } else { folder.to_owned() })
}

/// The run in one of whose checkpoints this file lies.
pub fn of_weights(file: &Path) -> Option<PathBuf> {
    // The path as given comes first, since the checkpoints may be a link to another disk.
    [std::path::absolute(file), file.canonicalize()].into_iter().flatten().find_map(|file| {
        let checkpoints = file.ancestors().nth(2).filter(|folder| folder.ends_with(CHECKPOINTS))?;
        checkpoints.parent().filter(|run| run.join(CONFIG).is_file()).map(Path::to_owned)
    })
}
