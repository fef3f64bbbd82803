//! What all devices of a pipeline can reach: each other's inboxes, and the first failure. Across
//! processes, votes and failures go as broadcasts over the process group's mesh.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use baton_torch_ext::stream::Ready;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::link::Payload;
use crate::error::with_memory_advice;
use crate::plan::Message;
use crate::process_group::{Listener, Mesh, uses_nccl, wire};
use crate::update::Vote;
use crate::{Error, Result};

/// This says where a physical device is. The device may be of any replica, and in any process.
#[derive(Clone, Copy)]
pub struct DeviceLocation {
    /// The device keeps its tensors in this memory.
    pub memory: Device,
    /// This is the rank of the device's process.
    pub rank: usize,
    pub replica: usize,
}

/// An envelope holds a message on its way to another device.
pub struct Envelope {
    pub job: u64,
    pub message: Message,
    pub payload: Payload,
    pub ready: Ready,
}

pub enum InboxItem {
    Message(Envelope),
    /// A collective that this device started is done.
    Done(Envelope),
    /// The device that sent this item has announced one more receive.
    Expected,
    Vote(Vote),
    /// This wakes a device that is waiting, so that it looks at the failure.
    WakeUp,
}

/// An inbox yields each item with the device that it is from.
pub type Inbox = Receiver<(usize, InboxItem)>;

#[derive(Serialize, Deserialize)]
enum Broadcast {
    Vote { from: usize, vote: Vote },
    Failure { job: u64, error: Error },
}

pub struct MessageBus {
    pub devices: Vec<DeviceLocation>,
    /// This is the mesh to the other processes, if there are any, with this pipeline's number on it.
    pub mesh: Option<(Arc<Mesh>, u64)>,
    /// Each device has an inbox here, except those of other processes.
    inboxes: Vec<Option<Sender<(usize, InboxItem)>>>,
    /// This is the first job that has failed, or `u64::MAX`. Earlier jobs go on, so that a device that
    /// is behind still finishes an update that the others have applied.
    failed_job: AtomicU64,
    error: Mutex<Option<Error>>,
    /// This is, per device of this process, the last job that it has ended.
    ended: Mutex<HashMap<usize, u64>>,
}

impl MessageBus {
    /// Creates the bus, and also returns each device of this process with its inbox.
    pub fn new(
        devices: Vec<DeviceLocation>,
        mesh: Option<&Arc<Mesh>>,
    ) -> (Arc<Self>, Vec<(usize, Inbox)>) {
        let rank = mesh.map_or(0, |mesh| mesh.rank);
        let (mut senders, mut inboxes) = (vec![None; devices.len()], Vec::new());
        for device in (0..devices.len()).filter(|&device| devices[device].rank == rank) {
            let (sender, inbox) = unbounded();
            senders[device] = Some(sender);
            inboxes.push((device, inbox));
        }
        let bus = Arc::new_cyclic(|bus: &Weak<Self>| Self {
            devices,
            mesh: mesh.map(|mesh| (mesh.clone(), mesh.listen(bus.clone()))),
            inboxes: senders,
            failed_job: u64::MAX.into(),
            error: Mutex::new(None),
            ended: Mutex::new(inboxes.iter().map(|&(device, _)| (device, 0)).collect()),
        });
        (bus, inboxes)
    }

    /// Returns what error messages call the device.
    pub fn name(&self, device: usize) -> String {
        let DeviceLocation { memory, rank, .. } = self.devices[device];
        let rank = if self.mesh.is_some() { format!(" of rank {rank}") } else { String::new() };
        match memory {
            Device::Cuda(index) => format!("GPU {index}{rank}"),
            _ => format!("CPU device {device}{rank}"),
        }
    }

    pub fn is_local(&self, device: usize) -> bool {
        self.inboxes[device].is_some()
    }

    /// Returns whether transfers among these devices go over NCCL.
    pub fn uses_nccl(&self, members: &[usize]) -> bool {
        uses_nccl(
            members.iter().map(|&member| &self.devices[member]).map(|it| (it.memory, it.rank)),
        )
    }

    /// Returns whether a pair's messages go over NCCL. Those between replicas do not: they are a
    /// whole-batch loss's small inputs and gradients, and its GPU would need a communicator for each.
    pub fn pair_uses_nccl(&self, one: usize, other: usize) -> bool {
        self.devices[one].replica == self.devices[other].replica && self.uses_nccl(&[one, other])
    }

    /// Puts an item into a device's inbox. It reaches only the devices of this process.
    pub fn deliver(&self, from: usize, to: usize, item: InboxItem) {
        // A device goes only after a failure has been raised, which `check` reports.
        if let Some(inbox) = &self.inboxes[to] {
            let _ = inbox.send((from, item));
        }
    }

    /// Gives a vote to every device, the voter too.
    pub fn broadcast_vote(&self, from: usize, vote: &Vote) -> Result<()> {
        self.deliver_to_all(from, || InboxItem::Vote(vote.clone()));
        self.broadcast(|| Broadcast::Vote { from, vote: vote.clone() })
    }

    /// Ends that job and all later ones on every device. Returns the first error, which is `error`
    /// unless another came before.
    pub fn raise(&self, job: u64, device: usize, error: Error) -> Error {
        let error = with_memory_advice(error, &self.name(device));
        if self.check(job).is_ok() {
            // The error is this rank's to report, whether or not the others hear of it.
            let _ = self.broadcast(|| Broadcast::Failure { job, error: error.clone() });
        }
        self.raise_here(job, error)
    }

    /// Does what [`Self::raise`] does, but in this process alone.
    pub fn raise_here(&self, job: u64, error: Error) -> Error {
        let mut first = self.error.lock();
        if job < self.failed_job.load(Ordering::Acquire) {
            *first = Some(error.clone());
            self.failed_job.store(job, Ordering::Release);
        }
        let first_error = first.clone().unwrap_or(error);
        drop(first);
        self.deliver_to_all(0, || InboxItem::WakeUp);
        self.release_gpus();
        first_error
    }

    pub fn note_ended(&self, device: usize, job: u64) {
        self.ended.lock().insert(device, job);
        self.release_gpus();
    }

    /// Returns whether a job has failed, and this process has ended all those before it.
    pub fn has_stopped(&self) -> bool {
        self.first_open_job() >= self.failed_job.load(Ordering::Acquire)
    }

    fn first_open_job(&self) -> u64 {
        self.ended.lock().values().min().map_or(1, |job| job + 1)
    }

    /// Aborts the pipeline's communicators once a failure has stopped it, since a GPU that waits for a
    /// transfer hears of nothing else. Job 0 is none: it fails when a pipeline is dropped, whose last
    /// transfers may still be wanted, and when the whole group ends, which aborts them itself.
    fn release_gpus(&self) {
        if let Some((mesh, pipeline)) = &self.mesh
            && self.has_stopped()
            && self.failed_job.load(Ordering::Acquire) > 0
        {
            mesh.communicators.abort_of(*pipeline);
        }
    }

    /// Fails if a device has failed in this job or an earlier one.
    pub fn check(&self, job: u64) -> Result<()> {
        if job < self.failed_job.load(Ordering::Acquire) {
            return Ok(());
        }
        self.error.lock().clone().map_or(Ok(()), Err)
    }

    fn deliver_to_all(&self, from: usize, item: impl Fn() -> InboxItem) {
        let local = (0..self.devices.len()).filter(|&to| self.is_local(to));
        local.for_each(|to| self.deliver(from, to, item()));
    }

    fn broadcast(&self, make: impl FnOnce() -> Broadcast) -> Result<()> {
        if let Some((mesh, pipeline)) = &self.mesh {
            mesh.broadcast(*pipeline, wire::encode(&make())?);
        }
        Ok(())
    }
}

impl Listener for MessageBus {
    fn receive(&self, text: &str) -> Result<()> {
        match wire::decode(text)? {
            Broadcast::Vote { from, vote } => {
                self.deliver_to_all(from, || InboxItem::Vote(vote.clone()))
            }
            Broadcast::Failure { job, error } => _ = self.raise_here(job, error),
        }
        Ok(())
    }

    fn failure(&self, error: Error) {
        self.raise_here(0, error);
    }

    fn broken(&self, device: usize, cause: &str) {
        // After a failure, this comes of another rank's abort.
        if self.failed_job.load(Ordering::Acquire) == u64::MAX {
            let reason = format!("a transfer failed on {}: {cause}", self.name(device));
            self.raise(self.first_open_job(), device, Error::Failed(reason));
        }
    }
}
