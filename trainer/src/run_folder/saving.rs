//! Writes one checkpoint into a run, on whichever thread the caller chooses.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use baton_runtime::{Error, Pipeline, ShardedSnapshot, Snapshot};
use bytesize::ByteSize;

use super::RunState;
use super::bucket::Writer;
use super::handle::FolderHandle;
use super::log::Written;

/// Holds what this rank has taken of a checkpoint.
pub enum Taken<'a> {
    /// Only that of the leader has tensors, and is written.
    Whole(Snapshot<'a>),
    /// Every rank writes its own, and all get the same result.
    Shards(ShardedSnapshot<'a>),
}

impl<'a> Taken<'a> {
    /// Every rank calls this.
    pub fn of(pipeline: &'a Pipeline, state: &RunState, is_sharded: bool) -> Result<Self> {
        Ok(match is_sharded {
            true => Self::Shards(ShardedSnapshot::take(pipeline, state)?),
            false => Self::Whole(Snapshot::take(pipeline, state)?),
        })
    }

    pub fn bytes(&self) -> u64 {
        match self {
            Self::Whole(snapshot) => snapshot.bytes(),
            Self::Shards(snapshot) => snapshot.bytes(),
        }
    }

    pub fn into_owned(self) -> Result<Taken<'static>> {
        Ok(match self {
            Self::Whole(snapshot) => Taken::Whole(snapshot.into_owned()?),
            Self::Shards(snapshot) => Taken::Shards(snapshot.into_owned()?),
        })
    }
}

/// Stands for a save that is still to be done. The logs come first, as far as they were flushed when
/// it was made, so that no checkpoint is ahead of them.
pub struct Saving {
    pub(super) target: PathBuf,
    pub(super) logs: Vec<Written>,
    pub(super) writer: Option<Writer>,
    pub(super) handle: Option<FolderHandle>,
}

impl Saving {
    /// `size` is that of the whole checkpoint.
    pub fn write(self, taken: Taken, size: ByteSize) -> Result<()> {
        let written = match (&self.writer, &self.handle) {
            (Some(writer), _) => self.write_to_bucket(writer, taken),
            (_, handle) => {
                self.write_to_folder(handle.as_ref().expect("a local run has one"), taken)
            }
        };
        self.handle.iter().try_for_each(FolderHandle::check)?;
        let fix = if self.writer.is_some() { "Mend that" } else { "Make room or mend the disk" };
        written.map_err(|error| match error.downcast_ref() {
            None | Some(Error::File { .. }) => anyhow!(
                "cannot save a checkpoint of {size}: {error:#}. The earlier ones are whole. {fix}, \
                 then add --resume"
            ),
            // The process group has ended, which is no fault of the disk's.
            Some(_) => error,
        })?;
        tracing::debug!("Saved {}", self.target.display());
        Ok(())
    }

    fn write_to_bucket(&self, writer: &Writer, taken: Taken) -> Result<()> {
        let (target, uploaded) = (&self.target, writer.upload(&self.logs));
        match (taken, uploaded) {
            (Taken::Whole(snapshot), uploaded) => uploaded
                .and_then(|()| {
                    snapshot.write_with(|name, fill| writer.write(&target.join(name), fill))
                })
                .with_context(|| target.display().to_string()),
            (Taken::Shards(snapshot), Ok(())) => {
                Ok(snapshot
                    .write_with(target, |name, fill| writer.write(&target.join(name), fill))?)
            }
            (taken, Err(error)) => Err(self.abandon(taken, error.into())),
        }
    }

    fn write_to_folder(&self, handle: &FolderHandle, taken: Taken) -> Result<()> {
        let prepare = || {
            handle.check()?;
            self.logs.iter().try_for_each(|log| log.file.sync_data())?;
            handle.open_checkpoints()
        };
        let checkpoints = match prepare() {
            Ok(checkpoints) => checkpoints,
            Err(error) => return Err(self.abandon(taken, error)),
        };
        let name = self.target.file_name().map_or(Path::new(""), Path::new);
        let written = match taken {
            Taken::Whole(snapshot) => snapshot.write(&checkpoints.join(name)),
            Taken::Shards(snapshot) => snapshot.write(&checkpoints.join(name)),
        };
        Ok(written.map_err(|error| match error {
            Error::File { reason, .. } => Error::File { path: self.target.clone(), reason },
            other => other,
        })?)
    }

    /// Gives up a save that cannot begin, and tells the other ranks why if they write too.
    fn abandon(&self, taken: Taken, error: anyhow::Error) -> anyhow::Error {
        match taken {
            Taken::Whole(_) => error,
            Taken::Shards(snapshot) => snapshot.abandon(&self.target, &format!("{error:#}")).into(),
        }
    }
}
