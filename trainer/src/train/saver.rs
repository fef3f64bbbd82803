//! Saves checkpoints, one at a time, while training goes on.
//!
//! Weights that have diverged may still be finite, and only the next update shows it. So older
//! checkpoints stay until one has been applied to the newest one's weights, or the run has ended.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use baton_runtime::{Checkpoint, Pipeline};
use bytesize::ByteSize;
use tch::Device;
use tracing::{info, warn};

use crate::config::TrainerConfig;
use crate::run_folder::{self, Pruner, RunFolder, RunState, SCORED, Taken};
use crate::session::Ranks;
use crate::setup::free_bytes;

#[derive(Clone, Copy, PartialEq)]
pub enum Write {
    /// It writes from the devices' own tensors. The checkpoint is whole when `save` returns.
    Now,
    /// It writes from a copy, if that takes no more than half of any machine's free memory, and
    /// otherwise at once.
    InBackground,
}

pub struct Saver<'a> {
    ranks: &'a Ranks,
    folder: &'a RunFolder,
    pruner: Pruner,
    /// It is set if every rank writes its own shards. Otherwise the leader writes all.
    is_sharded: bool,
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

/// Compares the bytes that one machine's ranks would copy with its free memory.
struct Room {
    needed: u64,
    free: u64,
}

impl<'a> Saver<'a> {
    pub fn new(
        ranks: &'a Ranks,
        folder: &'a RunFolder,
        config: &TrainerConfig,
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
            pruner: Pruner::new(config.keep_last),
            is_sharded: config.sharded_checkpoints && !ranks.is_alone(),
            newest,
            is_scored,
            unproven,
            writing,
            told_of_memory: false,
        }
    }

    /// Waits for the last save, then saves this point of the run unless that was it. Every rank
    /// calls this.
    pub fn save(&mut self, pipeline: &Pipeline, state: &RunState, when: Write) -> Result<PathBuf> {
        self.settle()?;
        self.prune_if_proven(pipeline);
        let (name, is_scored) = (self.name_of_weights(pipeline, state), state.metrics.is_some());
        let mut target = self.folder.checkpoint(&name);
        if self.newest.as_ref() == Some(&target) {
            if self.is_scored || !is_scored {
                return Ok(target);
            }
            target.set_file_name(name + SCORED);
        }
        self.write(pipeline, state, target.clone(), when)?;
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
        if let Err(earlier) = self.settle() {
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
        let applied = pipeline.progress().applied();
        let same_weights = self.unproven.iter().filter(|(_, then)| *then == applied);
        let (name, is_saved) = self.ranks.on_leader("the name aside", || {
            let moved = same_weights.map(|(saved, _)| {
                let target = name_aside(saved.clone())?;
                self.folder.move_checkpoint(saved, &target).map(|()| target)
            });
            let moved = moved.collect::<Result<Vec<_>>>()?.pop();
            let plain = self.folder.checkpoint(&run_folder::checkpoint_name(pipeline, state));
            let target = moved.clone().map_or_else(|| name_aside(plain), Ok)?;
            let name = target.file_name().unwrap_or_default().to_string_lossy().into_owned();
            Ok((name, moved.is_some()))
        })?;
        let target = self.folder.checkpoint(&name);
        if !is_saved {
            self.write(pipeline, state, target.clone(), Write::Now)?;
        }
        self.ranks.on_leader("the way on", || {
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
        // Once the save has ended on one rank, it is about to end on all.
        if self.ranks.gather("the end of the last save", Ok(is_over))?.contains(&true) {
            self.settle()?;
        }
        if self.writing.is_none() {
            self.prune_if_proven(pipeline);
        }
        Ok(())
    }

    /// Removes the checkpoints that are no longer kept. No save may be under way.
    pub fn prune(&mut self) {
        let added = std::mem::take(&mut self.unproven).len();
        if added > 0 && self.ranks.is_leader() {
            self.folder.prune(&mut self.pruner, added);
        }
    }

    fn prune_if_proven(&mut self, pipeline: &Pipeline) {
        if self.unproven.iter().all(|(_, applied)| *applied < pipeline.progress().applied()) {
            self.prune();
        }
    }

    /// Waits for this rank's save. Then all ranks fail if that has failed.
    fn settle(&mut self) -> Result<()> {
        let written = self.wait();
        self.ranks.agree("the last save", written).inspect_err(|_| {
            self.newest = None;
            self.unproven.pop();
        })
    }

    /// Writes this point of the run, or begins to. Every rank calls this, and all fail if one does.
    fn write(
        &mut self,
        pipeline: &Pipeline,
        state: &RunState,
        target: PathBuf,
        when: Write,
    ) -> Result<()> {
        let log_bytes = self.ranks.agree("the logs", self.folder.flush_logs())?;
        let taken = Taken::of(pipeline, &RunState { log_bytes, ..state.clone() }, self.is_sharded)?;
        let machines = self.machines(taken.bytes())?;
        let size = ByteSize(machines.iter().map(|machine| machine.needed).sum());
        let in_background = when == Write::InBackground && self.has_room(&machines);
        let write = || {
            let saving = self.folder.saving(target)?;
            if !in_background {
                return saving.write(taken, size).map(|()| None);
            }
            let (copy, thread) = (taken.into_owned()?, thread::Builder::new());
            Ok(Some(thread.name("checkpoint".to_owned()).spawn(move || saving.write(copy, size))?))
        };
        let writes_here = self.is_sharded || self.ranks.is_leader();
        let begun =
            writes_here.then(write).transpose().map(|thread| self.writing = thread.flatten());
        // If another rank could not begin, the thread here fails for that reason, which is told once.
        self.ranks.agree("the save", begun).inspect_err(|_| drop(self.wait()))
    }

    fn wait(&mut self) -> Result<()> {
        let Some(thread) = self.writing.take() else { return Ok(()) };
        thread.join().unwrap_or_else(|_| Err(anyhow!("saving has panicked")))
    }

    /// Adds up the bytes that the ranks have taken, for each machine.
    fn machines(&self, own_bytes: u64) -> Result<Vec<Room>> {
        let host = sysinfo::System::host_name().unwrap_or_default();
        let own = free_bytes(Device::Cpu).map(|free| (host, own_bytes, free));
        let mut machines = BTreeMap::new();
        for (host, bytes, free) in self.ranks.gather("the room for a copy", own)? {
            let room = machines.entry(host).or_insert(Room { needed: 0, free });
            *room = Room { needed: room.needed + bytes, free: room.free.min(free) };
        }
        Ok(machines.into_values().collect())
    }

    fn has_room(&mut self, machines: &[Room]) -> bool {
        let Some(short) = machines.iter().find(|room| room.needed > room.free / 2) else {
            return true;
        };
        if !std::mem::replace(&mut self.told_of_memory, true) {
            let (bytes, free) = (ByteSize(short.needed), ByteSize(short.free));
            info!("Training waits for this save: a copy would take {bytes}, and {free} are free");
        }
        false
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
