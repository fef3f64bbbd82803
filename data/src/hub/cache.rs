//! Reads and fills the cache that Python's `huggingface_hub` also uses.
//!
//! ```text
//! models--OWNER--NAME/refs/main               holds a commit
//!                    /snapshots/COMMIT/FILE   links to a blob
//!                    /blobs/ETAG
//! .locks/models--OWNER--NAME/ETAG.lock        is locked by the process that downloads that blob
//! ```
#![cfg_attr(not(feature = "hub"), allow(dead_code))]

use std::env;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::storage;

const MAIN: &str = "refs/main";

/// Returns the folder that has the token and, unless a variable moves it, the cache.
pub(super) fn home() -> PathBuf {
    let user = || path_in("HOME").unwrap_or_else(|| "/tmp".into()).join(".cache");
    path_in("HF_HOME")
        .unwrap_or_else(|| path_in("XDG_CACHE_HOME").unwrap_or_else(user).join("huggingface"))
}

pub(super) fn root() -> PathBuf {
    let named = ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"].into_iter().find_map(path_in);
    named.unwrap_or_else(|| home().join("hub"))
}

pub(super) fn path_in(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// This is one model's part of the cache, which need not exist.
pub(super) struct CachedModel {
    folder: PathBuf,
    locks: PathBuf,
}

impl CachedModel {
    pub fn new(root: &Path, name: &str) -> Self {
        let name = format!("models--{}", name.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// Finds a file of the main branch.
    pub fn find(&self, file: &str) -> Option<PathBuf> {
        Some(self.in_snapshot(&self.main()?, file)).filter(|path| path.is_file())
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// Waits until no other process downloads that blob, and keeps them waiting while the result lives.
    /// That only saves a second download, so a file system without locks is no error.
    pub fn lock(&self, etag: &str) -> Option<File> {
        fs::create_dir_all(&self.locks).ok()?;
        let lock = File::create(self.locks.join(format!("{etag}.lock"))).ok()?;
        lock.lock().ok().map(|()| lock)
    }

    /// Makes a blob that `file` of that commit, and the commit the main branch. Returns the file's path.
    pub fn add(&self, commit: &str, file: &str, etag: &str) -> io::Result<PathBuf> {
        let link = self.in_snapshot(commit, file);
        if !link.is_file() {
            link.parent().map_or(Ok(()), fs::create_dir_all)?;
            // A link may be left of a blob that was deleted.
            let _ = fs::remove_file(&link);
            let up = "../".repeat(Path::new(file).components().count() + 1);
            match symlink(format!("{up}blobs/{etag}"), &link) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                linked => linked?,
            }
        }
        if self.main().as_deref() != Some(commit) {
            storage::write(&self.folder.join(MAIN), commit.as_bytes())?;
        }
        Ok(link)
    }

    fn main(&self) -> Option<String> {
        Some(fs::read_to_string(self.folder.join(MAIN)).ok()?.trim().to_owned())
    }

    fn in_snapshot(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(file)
    }
}
