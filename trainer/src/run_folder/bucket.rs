//! Keeps a run in a bucket, which can neither rename nor lock.
//!
//! A checkpoint counts while it has its `state.json`, which is written last and removed first.
//! And the run belongs to the process that has written its `.writer` last.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage;
use tracing::info;

use super::checkpoints::{STATE, number};
use super::log::Written;
use super::{CHECKPOINTS, TEXT_MODEL};
use crate::error::OrBadInput;
use crate::{bad_input, files};

pub const WRITER: &str = ".writer";

/// A writer has the right to write a run, until another process takes it. No kill can leave a run locked.
#[derive(Clone)]
pub struct Writer {
    file: PathBuf,
    pub token: String,
}

impl Writer {
    pub fn take(run: &Path) -> io::Result<Self> {
        let token = format!("{:016x}\n", RandomState::new().hash_one(run));
        let file = run.join(WRITER);
        storage::write(&file, token.as_bytes()).map(|()| Self { file, token })
    }

    /// Shares the right of the rank that has taken it with this token.
    pub fn with_token(run: &Path, token: String) -> Self {
        Self { file: run.join(WRITER), token }
    }

    /// Writes a file, unless the run has been taken over.
    pub fn write(
        &self,
        path: &Path,
        fill: impl FnOnce(&mut dyn io::Write) -> io::Result<()>,
    ) -> io::Result<()> {
        self.check().and_then(|()| storage::write_with(path, fill))
    }

    /// Fails if the run has been taken over.
    pub fn check(&self) -> io::Result<()> {
        match storage::read(&self.file) {
            Ok(token) if token == self.token.as_bytes() => Ok(()),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Err(io::Error::other("another process has taken over the run, or it was deleted")),
        }
    }

    pub fn upload(&self, logs: &[Written]) -> io::Result<()> {
        logs.iter().try_for_each(|log| self.write(&log.path, |object| log.copy_to(object)))
    }
}

/// Lists the folders among a run's checkpoints that count.
pub fn checkpoints(run: &Path) -> io::Result<Vec<PathBuf>> {
    Ok(folders(run)?.into_iter().filter_map(|(folder, counts)| counts.then_some(folder)).collect())
}

/// Removes what killed saves left. The parts of an unfinished upload are no objects, and stay.
pub fn remove_unfinished(run: &Path) -> io::Result<()> {
    for (folder, counts) in folders(run)? {
        if !counts && number(&folder).is_some() {
            remove_checkpoint(&folder)?;
            info!("Removed the unfinished {}", folder.display());
        }
    }
    Ok(())
}

pub fn remove_checkpoint(folder: &Path) -> io::Result<()> {
    let mut files = files_in(folder)?;
    files.sort_by_key(|file| !file.ends_with(STATE));
    files.iter().try_for_each(|file| storage::remove(file))
}

pub fn move_checkpoint(folder: &Path, to: &Path) -> io::Result<()> {
    for file in files_in(folder)? {
        let (mut from, name) = (storage::open(&file)?, file.file_name().unwrap_or_default());
        storage::write_with(&to.join(name), |copy| io::copy(&mut from, copy).map(drop))?;
    }
    remove_checkpoint(folder)
}

/// Returns a local folder with a copy of the run's tokenizer or vocabulary, at the same place in it.
/// It is named after its contents, so any number of processes may make and read it.
pub fn copy_of_text(run: &Path) -> Result<PathBuf> {
    let folder = run.join(TEXT_MODEL);
    let (mut found, mut hasher) = (Vec::new(), blake3::Hasher::new());
    let unreadable = |path: &Path| format!("cannot read {}", path.display());
    for file in files_in(&folder).with_context(|| unreadable(&folder)).or_bad_input()? {
        let contents = storage::read(&file).with_context(|| unreadable(&file)).or_bad_input()?;
        let name = file.strip_prefix(run)?.to_owned();
        hasher.update(format!("{name:?}{}", contents.len()).as_bytes()).update(&contents);
        found.push((name, contents));
    }
    let cache = files::cache().ok_or_else(|| bad_input!("set HOME or XDG_CACHE_HOME"))?;
    let copy = cache.join("runs").join(&hasher.finalize().to_hex()[..32]);
    for (name, contents) in found {
        files::write(&copy.join(name), contents)?;
    }
    Ok(copy)
}

/// Lists the checkpoints' folders, each with whether it counts.
fn folders(run: &Path) -> io::Result<BTreeMap<PathBuf, bool>> {
    let (checkpoints, mut folders) = (run.join(CHECKPOINTS), BTreeMap::new());
    for file in files_in(&checkpoints)? {
        if let Some(folder) = file.parent().filter(|it| it.parent() == Some(&checkpoints)) {
            *folders.entry(folder.to_owned()).or_default() |= file.ends_with(STATE);
        }
    }
    Ok(folders)
}

fn files_in(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match storage::files(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        listed => listed,
    }
}
