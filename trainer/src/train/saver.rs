//! Saves checkpoints, one at a time, while training goes on.
//!
//! Weights that have diverged may still be finite, and only the next update shows it. So older
//! checkpoints stay until one has been applied to the newest one's weights, or the run has ended.

use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use baton_runtime::{Checkpoint, Pipeline, Snapshot};
use bytesize::ByteSize;
use tch::Device;
use tracing::{info, warn};

use crate::run_folder::{self, RunFolder, RunState, SCORED};
use crate::session::Ranks;
use crate::setup::free_bytes;

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    /// It writes from the devices' own tensors. The checkpoint is whole when `save` returns.
    Now,
    /// It writes from a copy, if that takes no more than half of the free memory, and otherwise at once.
    InBackground,
}

pub struct Saver<'a> {
    ranks: &'a Ranks,
    folder: &'a RunFolder,
    keep_last: usize,
    /// This is the newest checkpoint, whole or being written.
    newest: Option<PathBuf>,
    /// It is set if the newest checkpoint's state has the validation of its weights.
    is_scored: bool,
    /// These are the checkpoints since the last prune, each with the updates that had been applied
    /// by then.
    unproven: Vec<(PathBuf, u64)>,
    writing: Option<JoinHandle<Result<()>>>,
    told_of_memory: bool,
}

impl<'a> Saver<'a> {
    pub fn new(
        ranks: &'a Ranks,
        folder: &'a RunFolder,
        keep_last: usize,
        resumed: Option<Checkpoint>,
        state: &RunState,
    ) -> Self {
        // Dropping a checkpoint from a bucket frees its local copy.
        let newest = resumed.map(|checkpoint| checkpoint.folder().to_owned());
        let is_scored = state.metrics.is_some();
        let (unproven, writing) = Default::default();
        Self {
            ranks,
            folder,
            keep_last,
            newest,
            is_scored,
            unproven,
            writing,
            told_of_memory: false,
        }
    }

    /// Waits for the last save, then saves this point of the run unless that was it. Every rank
    /// gives its tensors, and the leader writes them. No rank returns before the leader does.
    pub fn save(&mut self, pipeline: &Pipeline, state: &RunState, when: Write) -> Result<PathBuf> {
        self.settle(true)?;
        self.prune_if_proven(pipeline);
        let (name, is_scored) = (self.name_of_weights(pipeline, state), state.metrics.is_some());
        let mut target = self.folder.checkpoint(&name);
        if self.newest.as_ref() == Some(&target) {
            if self.is_scored || !is_scored {
                return Ok(target);
            }
            target.set_file_name(name + SCORED);
        }
        let state = RunState {
            log_bytes: self.ranks.agree("the logs", self.folder.flush_logs())?,
            ..state.clone()
        };
        let snapshot = Snapshot::take(pipeline, &state)?;
        let written = if self.ranks.is_leader() {
            self.write(snapshot, target.clone(), when)
        } else {
            Ok(())
        };
        self.ranks.agree("the save", written)?;
        (self.newest, self.is_scored) = (Some(target.clone()), is_scored);
        self.unproven.push((target.clone(), pipeline.progress().applied()));
        Ok(target)
    }

    /// Names the checkpoint that has the weights of this point of the run, or that will have them.
    pub fn name_of_weights(&self, pipeline: &Pipeline, state: &RunState) -> String {
        let plain = run_folder::checkpoint_name(pipeline, state);
        let newest = self.newest.as_ref().and_then(|folder| folder.file_name()?.to_str());
        newest.filter(|name| name.trim_end_matches(SCORED) == plain).map_or(plain, str::to_owned)
    }

    /// Saves what it can of a run that has failed.
    pub fn rescue(&mut self, pipeline: &Pipeline, state: &RunState, failure: &anyhow::Error) {
        if let Err(earlier) = self.settle(true) {
            warn!("{earlier:#}");
        }
        let saved = match failure.downcast_ref().is_some_and(baton_runtime::Error::is_not_finite) {
            true => self.set_aside(pipeline, state),
            false => self.save(pipeline, state, Write::Now).map(|folder| {
                self.prune();
                info!("The updates so far are kept in {}", folder.display());
            }),
        };
        if let Err(unsaved) = saved {
            warn!("the updates since the last checkpoint are lost: {unsaved:#}");
        }
    }

    /// Keeps weights that may have diverged under a name that is no checkpoint's, so that they do
    /// not take the place of good ones.
    fn set_aside(&mut self, pipeline: &Pipeline, state: &RunState) -> Result<()> {
        let log_bytes = self.ranks.agree("the logs", self.folder.flush_logs())?;
        let snapshot = Snapshot::take(pipeline, &RunState { log_bytes, ..state.clone() })?;
        let applied = pipeline.progress().applied();
        let same_weights = self.unproven.iter().filter(|(_, then)| *then == applied);
        self.ranks.on_leader("the save", || {
            let moved = same_weights.map(|(saved, _)| {
                let target = name_aside(saved.clone())?;
                self.folder.move_checkpoint(saved, &target).map(|()| target)
            });
            let target = match moved.collect::<Result<Vec<_>>>()?.pop() {
                Some(target) => target,
                None => {
                    let name = run_folder::checkpoint_name(pipeline, state);
                    let target = name_aside(self.folder.checkpoint(&name))?;
                    self.folder.saving(target.clone())?(snapshot).map(|()| target)?
                }
            };
            let resume = match run_folder::newest(self.folder.path())? {
                Some(good) => format!("goes on from {}", good.display()),
                None => "starts again".to_owned(),
            };
            warn!(
                "the weights may have diverged, so they are set aside in {}, and --resume {resume}. To go on from them instead, remove the ending of that name",
                target.display()
            );
            Ok(())
        })
    }

    pub fn is_writing(&self) -> bool {
        self.writing.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Fails if a save in the background has failed.
    pub fn check(&mut self, pipeline: &Pipeline) -> Result<()> {
        let is_over = self.writing.as_ref().is_some_and(JoinHandle::is_finished);
        self.settle(is_over)?;
        if self.writing.is_none() {
            self.prune_if_proven(pipeline);
        }
        Ok(())
    }

    /// Removes the checkpoints that are no longer kept. No save may be under way.
    pub fn prune(&mut self) {
        if !std::mem::take(&mut self.unproven).is_empty() && self.ranks.is_leader() {
            self.folder.prune(self.keep_last);
        }
    }

    fn prune_if_proven(&mut self, pipeline: &Pipeline) {
        if self.unproven.iter().all(|(_, applied)| *applied < pipeline.progress().applied()) {
            self.prune();
        }
    }

    /// Waits for this rank's save if asked to. Then all ranks fail if that has failed.
    fn settle(&mut self, waits: bool) -> Result<()> {
        let written = if waits { self.wait() } else { Ok(()) };
        self.ranks.agree("the last save", written).inspect_err(|_| {
            self.newest = None;
            self.unproven.pop();
        })
    }

    fn write(&mut self, snapshot: Snapshot, target: PathBuf, when: Write) -> Result<()> {
        let write = self.folder.saving(target)?;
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

fn name_aside(mut checkpoint: PathBuf) -> Result<PathBuf> {
    loop {
        checkpoint.add_extension("diverged");
        if !crate::files::exists(&checkpoint)? {
            return Ok(checkpoint);
        }
    }
}

impl Drop for Saver<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            warn!("{error:#}");
        }
    }
}
