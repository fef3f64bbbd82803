//! Replacing a file in one step, in a folder or a bucket, and keeping other writers out.

use std::fs::{self, File, Permissions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage::{self, OnDisk};
use baton_runtime::TensorFile;
use tempfile::TempPath;
use tracing::warn;

use crate::fault::{OrBadInput, bad_input};

const DRAFT_ENDING: &str = ".baton-partial";

/// A local file, which goes when it is dropped unless it has taken the target's place.
pub struct Draft {
    file: DraftFile,
    target: PathBuf,
}

enum DraftFile {
    BesideTarget(TempPath),
    ForBucket(OnDisk),
}

impl Draft {
    /// Creates the folders on the way.
    pub fn of(target: &Path) -> Result<Self> {
        if storage::is_remote(target) {
            let file = OnDisk::temporary().with_context(|| cannot_write(target))?;
            return Ok(Self { file: DraftFile::ForBucket(file), target: target.to_owned() });
        }
        let folder = target.parent().unwrap_or(target);
        let mut draft = tempfile::Builder::new();
        draft.suffix(DRAFT_ENDING).permissions(Permissions::from_mode(0o666));
        let created = fs::create_dir_all(folder).and_then(|()| draft.tempfile_in(folder));
        let file = created.with_context(|| cannot_write(target))?.into_temp_path();
        Ok(Self { file: DraftFile::BesideTarget(file), target: target.to_owned() })
    }

    pub fn path(&self) -> &Path {
        match &self.file {
            DraftFile::BesideTarget(file) => file,
            DraftFile::ForBucket(file) => file,
        }
    }

    /// A kill or a loss of power leaves the old target or the new.
    pub fn finish(self) -> Result<()> {
        let (written, target) = (File::open(self.path()), self.target);
        let finished = written.and_then(|mut written| match self.file {
            DraftFile::BesideTarget(file) => {
                written.sync_all().and_then(|()| Ok(file.persist(&target)?))
            }
            DraftFile::ForBucket(_) => {
                storage::write_with(&target, |object| io::copy(&mut written, object).map(drop))
            }
        });
        finished.with_context(|| cannot_write(&target))
    }
}

/// Replaces `target` in one step with what `write` puts at the path that it is given.
pub fn replace(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = Draft::of(target)?;
    write(draft.path()).with_context(|| cannot_write(target))?;
    draft.finish()
}

/// Removes what killed writers left in a folder whose lock this process holds.
pub fn remove_drafts(folder: &Path) -> io::Result<()> {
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
    if storage::is_remote(path) {
        let is_empty = || storage::open(path)?.read(&mut [0]).map(|bytes| bytes == 0);
        return storage::exists(path).is_ok_and(|exists| !exists || is_empty().unwrap_or(false));
    }
    path.metadata().map_or(true, |file| file.is_file() && file.len() == 0)
}

pub fn starts_with(path: &Path, start: &str) -> bool {
    let mut first = vec![0; start.len()];
    storage::open(path).and_then(|mut file| file.read_exact(&mut first)).is_ok()
        && first == start.as_bytes()
}

/// Fails if that cannot be told, as when a bucket refuses.
pub fn exists(path: &Path) -> Result<bool> {
    Ok(kind(path)?.is_some())
}

pub fn is_folder(path: &Path) -> Result<bool> {
    Ok(kind(path)? == Some(storage::Kind::Folder))
}

fn kind(path: &Path) -> Result<Option<storage::Kind>> {
    storage::kind(path).with_context(|| path.display().to_string()).or_bad_input()
}

/// A file of tensors, in a folder or a bucket.
pub fn tensors(path: &Path) -> Result<TensorFile> {
    if !storage::is_remote(path) {
        return TensorFile::open(path).or_bad_input();
    }
    let copy = storage::fetch(path).with_context(|| path.display().to_string()).or_bad_input()?;
    TensorFile::from_file(copy, path).or_bad_input()
}

/// For the few things that cannot be in a bucket. `what` names one.
pub fn refuse_remote(path: &Path, what: &str) -> Result<()> {
    match storage::is_remote(path) {
        true => {
            Err(bad_input!("{what} must be on this machine, and {} is in a bucket", path.display()))
        }
        false => Ok(()),
    }
}

/// Baton's folder in the user's cache.
pub fn cache() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    Some(
        given
            .map(PathBuf::from)
            .or_else(|| Some(std::env::home_dir()?.join(".cache")))?
            .join("baton"),
    )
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
