//! A device's mailbox, and its ways to the other devices: a channel to each in its process, and a
//! courier to each in another.
//!
//! Each pair of devices has one order of transfers, set by the schedule. The receiver announces
//! what it expects next, and a message that arrives out of that order is an error.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use baton_torch_ext::memory::{Account, uncharged};
use baton_torch_ext::stream::{Lane, Ready};
use tch::{Device, Tensor};

use super::board::{Board, Inbox, Parcel, Post, Seat};
use super::courier::{Courier, Errand, uses_nccl};
use crate::group::Mesh;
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

pub struct Link {
    device: usize,
    job: u64,
    queue_depth: usize,
    board: Arc<Board>,
    inbox: Inbox,
    peers: Vec<Peer>,
    /// By peer. The one under `None` serves several.
    couriers: HashMap<Option<usize>, Courier>,
    mailbox: HashMap<Message, (Payload, Ready)>,
    /// Of the current job's messages from other devices.
    arrived_bytes: HashMap<Message, u64>,
}

#[derive(Default)]
struct Peer {
    sent: usize,
    /// How many of our messages it has announced.
    announced: usize,
    expected: VecDeque<((u64, Message), Option<Account>)>,
    arrived: VecDeque<Parcel>,
    votes: VecDeque<Vote>,
    /// For copies of its messages into this device's memory.
    lane: Lane,
}

impl Link {
    pub fn new(board: &Arc<Board>, device: usize, inbox: Inbox, queue_depth: usize) -> Self {
        Self {
            device,
            job: 0,
            queue_depth,
            board: board.clone(),
            inbox,
            peers: board.seats.iter().map(|_| Peer::default()).collect(),
            couriers: HashMap::new(),
            mailbox: HashMap::new(),
            arrived_bytes: HashMap::new(),
        }
    }

    /// For a device that has no peers.
    pub fn alone(memory: Device) -> Self {
        let (board, mut inboxes) = Board::new(vec![Seat { memory, rank: 0 }], None);
        Self::new(&board, 0, inboxes.remove(0).1, 0)
    }

    pub fn name(&self) -> String {
        self.board.name(self.device)
    }

    pub fn mesh(&self) -> Option<Arc<Mesh>> {
        self.board.mesh.as_ref().map(|(mesh, _)| mesh.clone())
    }

    pub fn begin(&mut self, job: u64) {
        self.job = job;
        self.arrived_bytes.clear();
    }

    /// Takes in what has come, and fails if any device has failed in this job or an earlier one.
    pub fn poll(&mut self) -> Result<()> {
        self.board.mesh.iter().for_each(|(mesh, _)| mesh.pulse.step());
        while let Ok(post) = self.inbox.try_recv() {
            self.open(post)?;
        }
        self.board.check(self.job)
    }

    pub fn fail(&mut self, error: Error) -> Error {
        self.mailbox.clear();
        self.board.raise(self.job, self.device, error)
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
        self.mailbox.insert(message, (payload, Ready::default()));
    }

    /// Waits for a message that was put here or announced.
    pub fn take(&mut self, message: Message) -> Result<Payload> {
        let (payload, ready) = self.wait_for(|link| link.mailbox.remove(&message))?;
        if let Some(tensor) = &payload.tensor {
            ready.admit(tensor)?;
        }
        Ok(payload)
    }

    /// Returns once the peer is no more than the queue's depth behind.
    pub fn send(&mut self, to: usize, message: Message, payload: Payload) -> Result<()> {
        let ready = Ready::after_work_on(self.memory())?;
        let parcel = Parcel { job: self.job, message, payload, ready };
        match self.board.is_near(to) {
            true => self.board.post(self.device, to, Post::Parcel(parcel)),
            false => self.ask_courier(to, Errand::Send(parcel))?,
        }
        self.peers[to].sent += 1;
        self.wait_for(|link| {
            let peer = &link.peers[to];
            (peer.sent <= peer.announced.saturating_add(link.queue_depth)).then_some(())
        })
    }

    /// From its arrival on, the message is charged to `account`.
    pub fn expect(
        &mut self,
        from: usize,
        message: Message,
        account: Option<Account>,
    ) -> Result<()> {
        self.peers[from].expected.push_back(((self.job, message), account));
        match self.board.is_near(from) {
            true => self.board.post(self.device, from, Post::Expected),
            false => self.ask_courier(from, Errand::Receive { job: self.job })?,
        }
        self.match_arrivals(from)
    }

    /// Gives `vote` to every device, and returns all votes in device order.
    pub fn exchange(&mut self, vote: &Vote) -> Result<Vec<Vote>> {
        self.board.cast(self.device, vote)?;
        let devices = 0..self.peers.len();
        devices.map(|from| self.wait_for(|link| link.peers[from].votes.pop_front())).collect()
    }

    fn memory(&self) -> Device {
        self.board.seats[self.device].memory
    }

    /// NCCL can deadlock unless all of a GPU's transfers start in the one order of the schedule, so
    /// they share a courier. So do all transfers without a queue, which is how Gloo tests that.
    /// Otherwise a slow peer need not hold up the others.
    fn ask_courier(&mut self, peer: usize, errand: Errand) -> Result<()> {
        let in_one_order = self.queue_depth == 0 || uses_nccl(&self.board, self.device, peer);
        let courier = match self.couriers.entry((!in_one_order).then_some(peer)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => place.insert(Courier::start(&self.board, self.device)?),
        };
        courier.ask(peer, errand);
        Ok(())
    }

    fn wait_for<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = ready(self) {
                return Ok(found);
            }
            self.board.check(self.job)?;
            let post = match &self.board.mesh {
                Some((mesh, _)) => mesh.pulse.waiting(|| self.inbox.recv()),
                None => self.inbox.recv(),
            };
            self.open(post.expect("the board holds a sender to the inbox"))?;
        }
    }

    fn open(&mut self, (from, post): (usize, Post)) -> Result<()> {
        match post {
            Post::Parcel(parcel) => {
                self.peers[from].arrived.push_back(parcel);
                self.match_arrivals(from)?;
            }
            Post::Expected => self.peers[from].announced += 1,
            Post::Vote(vote) => self.peers[from].votes.push_back(vote),
            Post::Alarm => {}
        }
        Ok(())
    }

    fn match_arrivals(&mut self, from: usize) -> Result<()> {
        let memory = self.memory();
        let Peer { expected, arrived, lane, .. } = &mut self.peers[from];
        let count = expected.len().min(arrived.len());
        for ((expected, account), parcel) in expected.drain(..count).zip(arrived.drain(..count)) {
            let Parcel { job, message, mut payload, mut ready } = parcel;
            if expected != (job, message) {
                let arrived = (job, message);
                let mismatch = format!("device {from} sent {arrived:?} in place of {expected:?}");
                return Err(Error::Failed(mismatch));
            }
            if let Some(tensor) = payload.tensor.as_mut().filter(|tensor| tensor.device() != memory)
            {
                (*tensor, ready) = uncharged(|| lane.copy(tensor, ready, memory))?;
            }
            if let Some((account, tensor)) = account.zip(payload.tensor.as_ref()) {
                account.adopt(tensor)?;
                let bytes = tensor.numel() * tensor.kind().elt_size_in_bytes();
                self.arrived_bytes.insert(message, bytes as u64);
            }
            self.mailbox.insert(message, (payload, ready));
        }
        Ok(())
    }
}
