//! A device's mailbox, and its channels to the other devices of the process.
//!
//! Each pair of devices has one order of transfers, set by the schedule. The receiver announces
//! what it expects next, and a message that arrives out of that order is an error.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use baton_torch_ext::memory::Account;
use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use tch::{Device, Tensor};

use crate::plan::Message;
use crate::update::Vote;
use crate::{Error, Result};

/// What a message carries. The tensor is detached, and `None` says "no gradient".
#[derive(Default)]
pub struct Payload {
    pub tensor: Option<Tensor>,
    /// For a value: whether its producer can use a gradient.
    pub wants_gradient: bool,
}

enum Post {
    Message {
        job: u64,
        message: Message,
        payload: Payload,
    },
    /// The sender of this post has announced one more receive.
    Expected,
    /// A message that its receiver has copied into other memory. Its maker frees it, since a GPU's
    /// memory is counted by what its own thread allocates and frees.
    Copied(Tensor),
    Vote(Vote),
    /// Wakes a device that is waiting, so that it looks at the failure.
    Alarm,
}

/// The first failure of a pipeline, which ends that job and all later ones on every device.
pub struct Failure {
    /// `u64::MAX` while all is well. Earlier jobs go on, so that a device that is behind still
    /// finishes an update that the others have applied.
    job: AtomicU64,
    error: Mutex<Option<Error>>,
    devices: Vec<Sender<(usize, Post)>>,
}

impl Failure {
    /// Returns the first error, which is `error` unless another came before.
    pub fn raise(&self, job: u64, error: Error) -> Error {
        let mut first = self.error.lock();
        if job < self.job.load(Ordering::Acquire) {
            *first = Some(error.clone());
            self.job.store(job, Ordering::Release);
        }
        for device in &self.devices {
            // A device that has gone needs no waking.
            let _ = device.send((0, Post::Alarm));
        }
        first.clone().unwrap_or(error)
    }

    pub fn check(&self, job: u64) -> Result<()> {
        if job < self.job.load(Ordering::Acquire) {
            return Ok(());
        }
        self.error.lock().clone().map_or(Ok(()), Err)
    }
}

pub struct Link {
    device: usize,
    /// Where this device keeps its tensors.
    memory: Device,
    job: u64,
    queue_depth: usize,
    inbox: Receiver<(usize, Post)>,
    peers: Vec<Peer>,
    mailbox: HashMap<Message, Payload>,
    /// Of the current job's messages from other devices.
    arrived_bytes: HashMap<Message, u64>,
    failure: Arc<Failure>,
}

#[derive(Default)]
struct Peer {
    sent: usize,
    /// How many of our messages it has announced.
    announced: usize,
    expected: VecDeque<((u64, Message), Option<Account>)>,
    arrived: VecDeque<((u64, Message), Payload)>,
    votes: VecDeque<Vote>,
}

/// One link for each device.
pub fn connect(memories: &[Device], queue_depth: usize) -> (Vec<Link>, Arc<Failure>) {
    let count = memories.len();
    let (devices, inboxes): (Vec<_>, Vec<_>) = (0..count).map(|_| unbounded()).unzip();
    let failure = Arc::new(Failure { job: u64::MAX.into(), error: Mutex::new(None), devices });
    let link = |(device, inbox)| Link {
        device,
        memory: memories[device],
        job: 0,
        queue_depth,
        inbox,
        peers: (0..count).map(|_| Peer::default()).collect(),
        mailbox: HashMap::new(),
        arrived_bytes: HashMap::new(),
        failure: failure.clone(),
    };
    (inboxes.into_iter().enumerate().map(link).collect(), failure)
}

impl Link {
    pub fn begin(&mut self, job: u64) {
        self.job = job;
        self.arrived_bytes.clear();
    }

    /// Takes in what has come, and fails if any device has failed in this job or an earlier one.
    pub fn poll(&mut self) -> Result<()> {
        while let Ok(post) = self.inbox.try_recv() {
            self.open(post)?;
        }
        self.failure.check(self.job)
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.mailbox.clear();
        self.failure.raise(self.job, error)
    }

    pub fn is_drained(&self) -> bool {
        self.mailbox.is_empty() && self.awaited().next().is_none()
    }

    /// The messages that were announced and have not been taken in yet.
    pub fn awaited(&self) -> impl Iterator<Item = Message> {
        self.peers.iter().flat_map(|peer| peer.expected.iter().map(|&((_, message), _)| message))
    }

    pub fn arrived_bytes(&self, message: Message) -> u64 {
        self.arrived_bytes.get(&message).copied().unwrap_or(0)
    }

    pub fn put(&mut self, message: Message, payload: Payload) {
        self.mailbox.insert(message, payload);
    }

    /// Waits for a message that was put here or announced.
    pub fn take(&mut self, message: Message) -> Result<Payload> {
        self.wait_for(|link| link.mailbox.remove(&message))
    }

    /// Waits only while the peer is more than the queue's depth behind.
    pub fn send(&mut self, to: usize, message: Message, payload: Payload) -> Result<()> {
        self.wait_for(|link| {
            let peer = &link.peers[to];
            (peer.sent < peer.announced.saturating_add(link.queue_depth)).then_some(())
        })?;
        self.peers[to].sent += 1;
        self.post(to, Post::Message { job: self.job, message, payload });
        Ok(())
    }

    /// From its arrival on, the message is charged to `account`.
    pub fn expect(
        &mut self,
        from: usize,
        message: Message,
        account: Option<Account>,
    ) -> Result<()> {
        self.peers[from].expected.push_back(((self.job, message), account));
        self.post(from, Post::Expected);
        self.match_arrivals(from)
    }

    /// Gives `vote` to every device, and returns all votes in device order.
    pub fn exchange(&mut self, vote: &Vote) -> Result<Vec<Vote>> {
        let devices = 0..self.peers.len();
        devices.clone().for_each(|to| self.post(to, Post::Vote(vote.clone())));
        devices.map(|from| self.wait_for(|link| link.peers[from].votes.pop_front())).collect()
    }

    fn post(&self, to: usize, post: Post) {
        // A device goes only after a failure has been raised, which `poll` reports.
        let _ = self.failure.devices[to].send((self.device, post));
    }

    fn wait_for<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = ready(self) {
                return Ok(found);
            }
            self.failure.check(self.job)?;
            let post = self.inbox.recv().expect("the link holds a sender to itself");
            self.open(post)?;
        }
    }

    fn open(&mut self, (from, post): (usize, Post)) -> Result<()> {
        match post {
            Post::Message { job, message, payload } => {
                self.peers[from].arrived.push_back(((job, message), payload));
                self.match_arrivals(from)?;
            }
            Post::Expected => self.peers[from].announced += 1,
            Post::Copied(tensor) => drop(tensor),
            Post::Vote(vote) => self.peers[from].votes.push_back(vote),
            Post::Alarm => {}
        }
        Ok(())
    }

    fn match_arrivals(&mut self, from: usize) -> Result<()> {
        let Peer { expected, arrived, .. } = &mut self.peers[from];
        let count = expected.len().min(arrived.len());
        let pairs: Vec<_> = expected.drain(..count).zip(arrived.drain(..count)).collect();
        for ((expected, account), (arrived, mut payload)) in pairs {
            if expected != arrived {
                let mismatch = format!("device {from} sent {arrived:?} in place of {expected:?}");
                return Err(Error::Failed(mismatch));
            }
            if let Some(tensor) =
                payload.tensor.as_mut().filter(|tensor| tensor.device() != self.memory)
            {
                let copy = tensor.f_to_device(self.memory)?;
                self.post(from, Post::Copied(std::mem::replace(tensor, copy)));
            }
            if let Some((account, tensor)) = account.zip(payload.tensor.as_ref()) {
                account.adopt(tensor)?;
                let bytes = tensor.numel() * tensor.kind().elt_size_in_bytes();
                self.arrived_bytes.insert(arrived.1, bytes as u64);
            }
            self.mailbox.insert(arrived.1, payload);
        }
        Ok(())
    }
}
