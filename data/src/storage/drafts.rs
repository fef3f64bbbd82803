//! Replaces files atomically: a draft takes its target's place once it is whole.
//!
//! A draft lies beside its target, locked for as long as its writer lives. So the next process to
//! write in that folder can tell which drafts a kill has left, and removes them.

use std::collections::BTreeSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use tempfile::NamedTempFile;

use super::{OnDisk, is_remote, write_with};

const ENDING: &str = ".baton-partial";

/// A draft is a local file. It goes when it is dropped, unless it has taken its target's place.
pub struct Draft {
    file: DraftFile,
    target: PathBuf,
}

enum DraftFile {
    BesideTarget(NamedTempFile),
    ForBucket(OnDisk),
}

impl Draft {
    /// Begins a draft, and creates the folders on the way to `target`.
    pub fn of(target: &Path) -> io::Result<Self> {
        let file = match is_remote(target) {
            true => DraftFile::ForBucket(OnDisk::temporary()?),
            false => DraftFile::BesideTarget(begin_in(target.parent().unwrap_or(target))?),
        };
        Ok(Self { file, target: target.to_owned() })
    }

    /// Returns the file to write.
    pub fn path(&self) -> &Path {
        match &self.file {
            DraftFile::BesideTarget(file) => file.path(),
            DraftFile::ForBucket(file) => file,
        }
    }

    /// Replaces the target. A kill or a loss of power leaves the old one or the new.
    pub fn finish(self) -> io::Result<()> {
        let mut written = File::open(self.path())?;
        match self.file {
            DraftFile::BesideTarget(file) => {
                written.sync_all().and_then(|()| Ok(file.persist(&self.target).map(drop)?))
            }
            DraftFile::ForBucket(_) => {
                write_with(&self.target, |object| io::copy(&mut written, object).map(drop))
            }
        }
    }
}

struct Own {
    /// Some of these drafts may no longer exist.
    drafts: Vec<PathBuf>,
    /// These folders were searched for abandoned drafts. Each is searched once, since it may get a
    /// million files.
    folders: BTreeSet<PathBuf>,
}

static OWN: Mutex<Own> = Mutex::new(Own { drafts: Vec::new(), folders: BTreeSet::new() });

fn begin_in(folder: &Path) -> io::Result<NamedTempFile> {
    fs::create_dir_all(folder)?;
    let (mut builder, mut own) = (tempfile::Builder::new(), own());
    if own.folders.insert(folder.to_owned()) {
        remove_abandoned(folder);
    }
    builder.suffix(ENDING).permissions(Permissions::from_mode(0o666));
    loop {
        let draft = builder.tempfile_in(folder)?;
        // Where this fails, so does the lock that would remove it.
        let _ = draft.as_file().lock();
        // Until it was locked, another writer could take it for abandoned.
        if draft.as_file().metadata()?.nlink() > 0 {
            own.drafts.retain(|earlier| earlier.exists());
            own.drafts.push(draft.path().to_owned());
            return Ok(draft);
        }
    }
}

/// Tells whether the name is that of a draft.
pub fn is_draft(file: &Path) -> bool {
    file.as_os_str().as_encoded_bytes().ends_with(ENDING.as_bytes())
}

/// Removes this process's drafts, and lets it begin no more until `end` returns.
pub fn give_up_all(end: impl FnOnce()) {
    let own = own();
    own.drafts.iter().for_each(|draft| _ = fs::remove_file(draft));
    end();
}

/// Removes the drafts whose writers have died. One that cannot be locked stays.
fn remove_abandoned(folder: &Path) {
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if is_draft(entry.file_name().as_ref())
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(draft) = File::options().write(true).open(entry.path())
            && draft.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

fn own() -> MutexGuard<'static, Own> {
    OWN.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_writer_removes_the_drafts_of_the_dead_and_not_those_of_the_living() {
        let folder = tempfile::tempdir().unwrap();
        let [living, dead, users] = ["a.baton-partial", "b.baton-partial", "notes.partial"]
            .map(|name| folder.path().join(name));
        let [held, ..] = [&living, &dead, &users].map(|file| File::create(file).unwrap());
        held.lock().unwrap();
        crate::storage::write(&folder.path().join("new"), b"whole").unwrap();
        assert!(living.exists() && users.exists() && !dead.exists());
    }
}
