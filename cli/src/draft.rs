//! Replacing a file in one step, in a folder or a bucket.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::storage::{self, OnDisk, drafts};
use tempfile::NamedTempFile;

use crate::files::cannot_write;

/// A local file, which goes when it is dropped unless it has taken the target's place.
pub struct Draft {
    file: DraftFile,
    target: PathBuf,
}

enum DraftFile {
    BesideTarget(NamedTempFile),
    ForBucket(OnDisk),
}

impl Draft {
    /// Creates the folders on the way.
    pub fn of(target: &Path) -> Result<Self> {
        let file = match storage::is_remote(target) {
            true => OnDisk::temporary().map(DraftFile::ForBucket),
            false => {
                drafts::begin_in(target.parent().unwrap_or(target)).map(DraftFile::BesideTarget)
            }
        };
        Ok(Self { file: file.with_context(|| cannot_write(target))?, target: target.to_owned() })
    }

    pub fn path(&self) -> &Path {
        match &self.file {
            DraftFile::BesideTarget(file) => file.path(),
            DraftFile::ForBucket(file) => file,
        }
    }

    /// A kill or a loss of power leaves the old target or the new.
    pub fn finish(self) -> Result<()> {
        let (written, target) = (File::open(self.path()), self.target);
        let finished = written.and_then(|mut written| match self.file {
            DraftFile::BesideTarget(file) => {
                written.sync_all().and_then(|()| Ok(file.persist(&target).map(drop)?))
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
