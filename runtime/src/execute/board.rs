//! What all devices of a pipeline can reach: each other's inboxes, and the first failure. Across
//! processes, votes and failures go as bulletins over the group's mesh.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use baton_torch_ext::stream::Ready;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::link::Payload;
use crate::error::with_memory_advice;
use crate::group::{Listener, Mesh, wire};
use crate::plan::Message;
use crate::update::Vote;
use crate::{Error, Result};

/// A physical device of any replica, in any process.
#[derive(Clone, Copy)]
pub struct Seat {
    /// Where it keeps its tensors.
    pub memory: Device,
    /// Of its process.
    pub rank: usize,
}

/// A message on its way.
pub struct Parcel {
    pub job: u64,
    pub message: Message,
    pub payload: Payload,
    pub ready: Ready,
}

pub enum Post {
    Parcel(Parcel),
    /// The sender of this post has announced one more receive.
    Expected,
    Vote(Vote),
    /// Wakes a device that is waiting, so that it looks at the failure.
    Alarm,
}

/// Posts with the devices that they are from.
pub type Inbox = Receiver<(usize, Post)>;

#[derive(Serialize, Deserialize)]
enum Bulletin {
    Vote { from: usize, vote: Vote },
    Failure { job: u64, error: Error },
}

pub struct Board {
    pub seats: Vec<Seat>,
    /// With this pipeline's number on it.
    pub mesh: Option<(Arc<Mesh>, u64)>,
    /// `None` for the devices of other processes.
    inboxes: Vec<Option<Sender<(usize, Post)>>>,
    /// The first job that has failed, or `u64::MAX`. Earlier jobs go on, so that a device that is
    /// behind still finishes an update that the others have applied.
    failed_job: AtomicU64,
    error: Mutex<Option<Error>>,
}

impl Board {
    /// Also returns each device of this process, with its inbox.
    pub fn new(seats: Vec<Seat>, mesh: Option<&Arc<Mesh>>) -> (Arc<Self>, Vec<(usize, Inbox)>) {
        let rank = mesh.map_or(0, |mesh| mesh.rank);
        let (mut senders, mut inboxes) = (vec![None; seats.len()], Vec::new());
        for device in (0..seats.len()).filter(|&device| seats[device].rank == rank) {
            let (sender, inbox) = unbounded();
            senders[device] = Some(sender);
            inboxes.push((device, inbox));
        }
        let board = Arc::new_cyclic(|board: &Weak<Self>| Self {
            seats,
            mesh: mesh.map(|mesh| (mesh.clone(), mesh.listen(board.clone()))),
            inboxes: senders,
            failed_job: u64::MAX.into(),
            error: Mutex::new(None),
        });
        (board, inboxes)
    }

    /// For messages.
    pub fn name(&self, device: usize) -> String {
        let Seat { memory, rank } = self.seats[device];
        let rank = if self.mesh.is_some() { format!(" of rank {rank}") } else { String::new() };
        match memory {
            Device::Cuda(index) => format!("GPU {index}{rank}"),
            _ => format!("CPU device {device}{rank}"),
        }
    }

    pub fn is_near(&self, device: usize) -> bool {
        self.inboxes[device].is_some()
    }

    /// Reaches only the devices of this process.
    pub fn post(&self, from: usize, to: usize, post: Post) {
        // A device goes only after a failure has been raised, which `check` reports.
        let _ = self.inboxes[to].as_ref().map(|inbox| inbox.send((from, post)));
    }

    /// Gives a vote to every device, the voter too.
    pub fn cast(&self, from: usize, vote: &Vote) -> Result<()> {
        self.post_to_all(from, || Post::Vote(vote.clone()));
        self.announce(|| Bulletin::Vote { from, vote: vote.clone() })
    }

    /// Ends that job and all later ones on every device. Returns the first error, which is `error`
    /// unless another came before.
    pub fn raise(&self, job: u64, device: usize, error: Error) -> Error {
        let error = with_memory_advice(error, &self.name(device));
        if self.check(job).is_ok() {
            // The error is this rank's to report, whether or not the others hear of it.
            let _ = self.announce(|| Bulletin::Failure { job, error: error.clone() });
        }
        self.raise_here(job, error)
    }

    /// The same in this process alone.
    pub fn raise_here(&self, job: u64, error: Error) -> Error {
        let mut first = self.error.lock();
        if job < self.failed_job.load(Ordering::Acquire) {
            *first = Some(error.clone());
            self.failed_job.store(job, Ordering::Release);
        }
        self.post_to_all(0, || Post::Alarm);
        first.clone().unwrap_or(error)
    }

    /// Fails if a device has failed in this job or an earlier one.
    pub fn check(&self, job: u64) -> Result<()> {
        if job < self.failed_job.load(Ordering::Acquire) {
            return Ok(());
        }
        self.error.lock().clone().map_or(Ok(()), Err)
    }

    fn post_to_all(&self, from: usize, post: impl Fn() -> Post) {
        let near = (0..self.seats.len()).filter(|&to| self.is_near(to));
        near.for_each(|to| self.post(from, to, post()));
    }

    fn announce(&self, bulletin: impl FnOnce() -> Bulletin) -> Result<()> {
        if let Some((mesh, pipeline)) = &self.mesh {
            mesh.announce(*pipeline, wire::encode(&bulletin())?);
        }
        Ok(())
    }
}

impl Listener for Board {
    fn bulletin(&self, text: &str) -> Result<()> {
        match wire::decode(text)? {
            Bulletin::Vote { from, vote } => self.post_to_all(from, || Post::Vote(vote.clone())),
            Bulletin::Failure { job, error } => _ = self.raise_here(job, error),
        }
        Ok(())
    }

    fn failure(&self, error: Error) {
        self.raise_here(0, error);
    }
}
