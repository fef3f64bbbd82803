//! Local files that are still being written.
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

const ENDING: &str = ".baton-partial";

struct Own {
    /// Some may have gone.
    drafts: Vec<PathBuf>,
    /// Each is looked through once, since it may get a million files.
    folders: BTreeSet<PathBuf>,
}

static OWN: Mutex<Own> = Mutex::new(Own { drafts: Vec::new(), folders: BTreeSet::new() });

/// A new draft, which goes when it is dropped unless it is persisted. Creates the folders on the way.
pub fn begin_in(folder: &Path) -> io::Result<NamedTempFile> {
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

/// Whether the name is that of a draft.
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
