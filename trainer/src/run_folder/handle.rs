//! Checks whether a local run's path still leads to the folder that it opened. If that is deleted or
//! moved, another run may start under the same path, and everything there is then the other's.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail};

use super::{CHECKPOINTS, METRICS};

/// Holds the folder and its locked log open, so that no other file can get their inode numbers.
#[derive(Clone)]
pub struct FolderHandle(Arc<(PathBuf, [File; 2])>);

/// Holds the folder of a run's checkpoints open.
pub struct OpenFolder(File);

impl OpenFolder {
    /// Returns a path that leads into this very folder, for as long as it is open.
    pub fn join(&self, name: &Path) -> PathBuf {
        through(&self.0).join(name)
    }
}

fn through(open: &File) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_raw_fd()).into()
}

impl FolderHandle {
    pub fn of(run: &Path, metrics: &File) -> io::Result<Self> {
        Ok(Self(Arc::new((run.to_owned(), [File::open(run)?, metrics.try_clone()?]))))
    }

    /// A save writes through the open folder, since a path may come to lead elsewhere in its midst.
    pub fn open_checkpoints(&self) -> Result<OpenFolder> {
        let (_, [folder, _]) = &*self.0;
        let checkpoints = through(folder).join(CHECKPOINTS);
        let checkpoints =
            fs::create_dir_all(&checkpoints).and_then(|()| File::open(&checkpoints))?;
        // That folder may be another run's by now.
        self.check().map(|()| OpenFolder(checkpoints))
    }

    pub fn check(&self) -> Result<()> {
        let (run, [folder, metrics]) = &*self.0;
        let number = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let has_its_folder =
            number(run.metadata()).is_some_and(|it| Some(it) == number(folder.metadata()));
        // Without its log the folder is still this run's, until another run makes one.
        let log = number(run.join(METRICS).metadata());
        if !has_its_folder || log.is_some_and(|log| Some(log) != number(metrics.metadata())) {
            bail!(
                "{} was deleted, moved or taken over while this run trained, so nothing more is \
                 written there. If it was moved, go on with --resume and --out at its new place",
                run.display()
            );
        }
        Ok(())
    }
}
