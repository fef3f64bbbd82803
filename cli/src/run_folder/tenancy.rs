//! Whether a local run's path still leads to the folder that it opened. If that is deleted or moved,
//! another run may start under the same path, and everything there is then the other's.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow, bail};
use baton_runtime::Snapshot;

use super::{CHECKPOINTS, METRICS};

/// Holds the folder, its checkpoints' folder and its locked log open, so that no other file can get their numbers.
#[derive(Clone)]
pub struct Tenancy(Arc<(PathBuf, [File; 3])>);

impl Tenancy {
    pub fn of(run: &Path, metrics: &File) -> io::Result<Self> {
        let open = [File::open(run)?, File::open(run.join(CHECKPOINTS))?, metrics.try_clone()?];
        Ok(Self(Arc::new((run.to_owned(), open))))
    }

    /// Writes through the open folder, since a path may come to lead elsewhere in mid-save.
    pub fn save(&self, snapshot: Snapshot, target: &Path) -> Result<()> {
        let (run, [_, checkpoints, _]) = &*self.0;
        let (open, named) =
            (format!("/proc/self/fd/{}", checkpoints.as_raw_fd()), run.join(CHECKPOINTS));
        let written = snapshot.write(&Path::new(&open).join(target.strip_prefix(&named)?));
        written.map_err(|error| anyhow!(error.to_string().replace(&open, &named.to_string_lossy())))
    }

    pub fn check(&self) -> Result<()> {
        let (run, [folder, _, metrics]) = &*self.0;
        let number = |file: io::Result<Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
        let has_its_folder = number(run.metadata()) == number(folder.metadata());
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
