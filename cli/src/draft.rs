//! Replacing a file in one step, in a folder or a bucket.
//!
//! A draft lies beside its target, locked for as long as its writer lives. So the next writer in that
//! folder can tell which drafts a kill has left, and removes them.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use baton_data::storage::{self, OnDisk};
use tempfile::NamedTempFile;

use crate::files::cannot_write;

const ENDING: &str = ".baton-partial";

/// This process's drafts, some of which may have gone.
static BEGUN: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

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
            false => locked_in(target.parent().unwrap_or(target)).map(DraftFile::BesideTarget),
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

/// Removes the drafts whose writers have died. One that cannot be locked stays.
pub fn remove_abandoned(folder: &Path) {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_name().as_encoded_bytes().ends_with(ENDING.as_bytes())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(draft) = File::options().write(true).open(entry.path())
            && draft.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

/// Removes this process's drafts, and lets it begin no more until `end` returns.
pub fn give_up_all(end: impl FnOnce()) {
    let begun = begun();
    begun.iter().for_each(|draft| _ = fs::remove_file(draft));
    end();
}

fn locked_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    remove_abandoned(folder);
    let (mut builder, mut begun) = (tempfile::Builder::new(), begun());
    builder.suffix(ENDING).permissions(Permissions::from_mode(0o666));
    loop {
        let draft = builder.tempfile_in(folder)?;
        // Where this fails, so does the lock that would remove it.
        let _ = draft.as_file().lock();
        // Until it was locked, another writer could take it for abandoned.
        if draft.as_file().metadata()?.nlink() > 0 {
            begun.retain(|earlier| earlier.exists());
            begun.push(draft.path().to_owned());
            return Ok(draft);
        }
    }
}

fn begun() -> MutexGuard<'static, Vec<PathBuf>> {
    BEGUN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_removes_the_drafts_of_the_dead_and_not_those_of_the_living() {
        let folder = tempfile::tempdir().unwrap();
        let living = Draft::of(&folder.path().join("first")).unwrap();
        let [dead, users] =
            ["x.baton-partial", "notes.partial"].map(|name| folder.path().join(name));
        [&dead, &users].iter().for_each(|file| fs::write(file, "half").unwrap());
        replace(&folder.path().join("second"), |draft| Ok(fs::write(draft, "whole")?)).unwrap();
        assert!(living.path().exists() && users.exists() && !dead.exists());
    }
}
