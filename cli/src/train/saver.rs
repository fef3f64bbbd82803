//! Saves checkpoints, one at a time, while training goes on.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use baton_runtime::{Checkpoint, Pipeline, Snapshot};
use bytesize::ByteSize;
use tch::Device;
use tracing::{debug, info, warn};

use crate::ranks;
use crate::run_folder::{self, RunFolder, RunState, SCORED};
use crate::setup::free_bytes;

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    /// From the devices' own tensors. The checkpoint is whole when `save` returns.
    Now,
    /// From a copy, if that takes no more than half of the free memory; otherwise now.
    InBackground,
}

pub struct Saver<'a> {
    folder: &'a RunFolder,
    keep_last: usize,
    /// The newest checkpoint, whole or being written.
    newest: Option<PathBuf>,
    /// Whether its state has the validation of its weights.
    is_scored: bool,
    writing: Option<JoinHandle<Result<()>>>,
    told_of_memory: bool,
}

impl<'a> Saver<'a> {
    pub fn new(
        folder: &'a RunFolder,
        keep_last: usize,
        resumed: Option<Checkpoint>,
        state: &RunState,
    ) -> Self {
        // Dropping it frees the local copy of one from a bucket.
        let newest = resumed.map(|checkpoint| checkpoint.folder().to_owned());
        let is_scored = state.metrics.is_some();
        Self { folder, keep_last, newest, is_scored, writing: None, told_of_memory: false }
    }

    /// Waits for the last save, then saves this point of the run unless that was it. Every rank
    /// gives its tensors, and the leader writes them. No rank returns before the leader does.
    pub fn save(&mut self, pipeline: &Pipeline, state: &RunState, when: Write) -> Result<PathBuf> {
        self.settle(true)?;
        let name = run_folder::checkpoint_name(pipeline, state);
        let [plain, scored] = ["", SCORED].map(|end| self.folder.checkpoint(&(name.clone() + end)));
        let is_scored = state.metrics.is_some();
        let target = match self.newest.clone().filter(|newest| [&plain, &scored].contains(&newest))
        {
            Some(newest) if self.is_scored || !is_scored => return Ok(newest),
            Some(_) => scored,
            None => plain,
        };
        let state = RunState {
            log_bytes: ranks::agree("the logs", self.folder.flush_logs())?,
            ..state.clone()
        };
        let snapshot = Snapshot::take(pipeline, &state)?;
        let written =
            if ranks::is_leader() { self.write(snapshot, target.clone(), when) } else { Ok(()) };
        ranks::agree("the save", written)?;
        (self.newest, self.is_scored) = (Some(target.clone()), is_scored);
        Ok(target)
    }

    /// Saves what it can of a run that has failed.
    pub fn rescue(&mut self, pipeline: &Pipeline, state: &RunState) {
        if let Err(earlier) = self.settle(true) {
            warn!("{earlier:#}");
        }
        match self.save(pipeline, state, Write::Now) {
            Ok(folder) => info!("The updates so far are kept in {}", folder.display()),
            Err(unsaved) => warn!("the updates since the last checkpoint are lost: {unsaved:#}"),
        }
    }

    pub fn is_writing(&self) -> bool {
        self.writing.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Fails if a save in the background has failed.
    pub fn check(&mut self) -> Result<()> {
        let is_over = self.writing.as_ref().is_some_and(JoinHandle::is_finished);
        self.settle(is_over)
    }

    /// Waits for this rank's save if asked to. Then all ranks fail if that has failed.
    fn settle(&mut self, waits: bool) -> Result<()> {
        let written = if waits { self.wait() } else { Ok(()) };
        ranks::agree("the last save", written).inspect_err(|_| self.newest = None)
    }

    fn write(&mut self, snapshot: Snapshot, target: PathBuf, when: Write) -> Result<()> {
        let write = self.writer(target)?;
        if when == Write::Now || !self.has_room_for(snapshot.bytes())? {
            return write(snapshot);
        }
        let (copy, thread) = (snapshot.into_owned()?, thread::Builder::new());
        self.writing = Some(thread.name("checkpoint".to_owned()).spawn(|| write(copy))?);
        Ok(())
    }

    fn wait(&mut self) -> Result<()> {
        let Some(thread) = self.writing.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|_| Err(anyhow!("saving has panicked")))
    }

    /// All of a save that touches the disk or the bucket, in the order that keeps a run whole at any moment.
    fn writer(&self, target: PathBuf) -> Result<impl FnOnce(Snapshot) -> Result<()> + use<>> {
        let (write, run, keep_last) =
            (self.folder.saving(target.clone())?, self.folder.path().to_owned(), self.keep_last);
        Ok(move |snapshot: Snapshot| {
            write(snapshot)?;
            debug!("Saved {}", target.display());
            run_folder::prune(&run, keep_last);
            Ok(())
        })
    }

    fn has_room_for(&mut self, bytes: u64) -> Result<bool> {
        let free = free_bytes(Device::Cpu)?;
        let fits = bytes <= free / 2;
        if !fits && !std::mem::replace(&mut self.told_of_memory, true) {
            let (bytes, free) = (ByteSize(bytes), ByteSize(free));
            info!("Training waits for this save: a copy would take {bytes}, and {free} are free");
        }
        Ok(fits)
    }
}

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            warn!("{error:#}");
        }
    }
}
