//! Inspects and writes files, in a folder or a bucket, and keeps other writers out.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage;
use baton_data::storage::drafts::Draft;
use baton_runtime::TensorFile;
use tracing::warn;

use crate::bad_input;
use crate::error::OrBadInput;

/// Tells whether writing at `path` loses nothing.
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

/// Tells whether `path` exists. It fails if that cannot be told, as when a bucket refuses.
pub fn exists(path: &Path) -> Result<bool> {
    Ok(kind(path)?.is_some())
}

pub fn is_folder(path: &Path) -> Result<bool> {
    Ok(kind(path)? == Some(storage::Kind::Folder))
}

fn kind(path: &Path) -> Result<Option<storage::Kind>> {
    storage::kind(path).with_context(|| path.display().to_string()).or_bad_input()
}

/// Opens a file of tensors, in a folder or a bucket.
pub fn tensors(path: &Path) -> Result<TensorFile> {
    match storage::is_remote(path) {
        true => TensorFile::open_with(path, storage::fetch).or_bad_input(),
        false => TensorFile::open(path).or_bad_input(),
    }
}

/// Refuses a path in a bucket, for the few things that must be local. `what` names the thing.
pub fn refuse_remote(path: &Path, what: &str) -> Result<()> {
    match storage::is_remote(path) {
        true => {
            Err(bad_input!("{what} must be on this machine, and {} is in a bucket", path.display()))
        }
        false => Ok(()),
    }
}

/// Returns baton's folder in the user's cache.
pub fn cache() -> Option<PathBuf> {
    let given = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty());
    let usual = || Some(std::env::home_dir()?.join(".cache"));
    Some(given.map(PathBuf::from).or_else(usual)?.join("baton"))
}

/// Locks a file that stands for its `folder` until it is closed, or its process ends in any way. It
/// returns false if another process has the lock. NFS locks only a file that is open for writing.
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

/// Replaces `target` in one step with what `write` puts at the path that it is given.
pub fn replace(target: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let draft = Draft::of(target).map_err(Into::into);
    let replaced = draft.and_then(|draft| write(draft.path()).and_then(|()| Ok(draft.finish()?)));
    replaced.with_context(|| cannot_write(target))
}

/// Replaces `target` in one step with these contents.
pub fn write(target: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    storage::write(target, contents.as_ref()).with_context(|| cannot_write(target))
}
