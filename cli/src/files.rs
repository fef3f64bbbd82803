//! Replacing a file in one step, and keeping other writers out.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::Read;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;
use tracing::warn;

const DRAFT_ENDING: &str = ".baton-partial";

/// A file beside its target, which goes when it is dropped unless it has taken the target's place.
pub struct Draft {
    file: TempPath,
    target: PathBuf,
}

impl Draft {
    /// Creates the folders on the way.
    pub fn of(target: &Path) -> Result<Self> {
        let folder = target.parent().unwrap_or(target);
        let mut draft = tempfile::Builder::new();
        draft.suffix(DRAFT_ENDING).permissions(Permissions::from_mode(0o666));
        let created = fs::create_dir_all(folder).and_then(|()| draft.tempfile_in(folder));
        let file = created.with_context(|| cannot_write(target))?.into_temp_path();
        Ok(Self { file, target: target.to_owned() })
    }

    pub fn path(&self) -> &Path {
        &self.file
    }

    /// A kill or a loss of power leaves the old target or the new.
    pub fn finish(self) -> Result<()> {
        let Self { file, target } = self;
        let synced = File::open(&file).and_then(|written| written.sync_all());
        synced.and_then(|()| Ok(file.persist(&target)?)).with_context(|| cannot_write(&target))
    }
}

/// Replaces `target` in one step with what `write` puts at the path that it is given.
pub fn replace(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = Draft::of(target)?;
    write(draft.path()).with_context(|| cannot_write(target))?;
    draft.finish()
}

/// Removes what killed writers left in a folder whose lock this process holds.
pub fn remove_drafts(folder: &Path) -> std::io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.file_name().as_encoded_bytes().ends_with(DRAFT_ENDING.as_bytes()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// Whether writing there loses nothing.
pub fn is_vacant(path: &Path) -> bool {
    path.metadata().map_or(true, |file| file.is_file() && file.len() == 0)
}

pub fn starts_with(path: &Path, start: &str) -> bool {
    let mut first = vec![0; start.len()];
    // Opening a pipe would wait for ever.
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok()
        && first == start.as_bytes()
}

/// Locks a file that stands for its `folder` until it is closed, or its process ends in any way.
/// False if another process has the lock. NFS locks only a file that is open for writing.
pub fn lock(file: &File, folder: &Path) -> bool {
    match file.try_lock() {
        Ok(()) => true,
        Err(TryLockError::WouldBlock) => false,
        Err(TryLockError::Error(error)) => {
            let folder = folder.display();
            warn!("{folder} cannot be locked ({error}), so start no second command that writes it");
            true
        }
    }
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
