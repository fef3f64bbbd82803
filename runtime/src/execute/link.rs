//! A device's mailbox, and its ways to the other devices: a channel to each in its process, and a
//! transfer thread for those in another, and for collectives.
//!
//! Each pair of devices has one order of transfers, set by the schedule. The receiver announces
//! what it expects next, and a message that arrives out of that order is an error.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use baton_torch_ext::memory::{Account, uncharged};
use baton_torch_ext::stream::{Ready, SideStream};
use tch::{Device, Tensor};

use super::collective::Counterparts;
use super::message_bus::{DeviceLocation, Envelope, Inbox, InboxItem, MessageBus};
use super::transfer_thread::{Transfer, TransferThread};
use crate::plan::{Collective, Message};
use crate::process_group::Mesh;
use crate::update::Vote;
use crate::{Error, Result};

/// A payload is what a message carries. The tensor is detached, and `None` says "no gradient".
#[derive(Default)]
pub struct Payload {
    pub tensor: Option<Tensor>,
    /// For a value, this says whether its producer can use a gradient.
    pub wants_gradient: bool,
}

pub struct Link {
    device: usize,
    job: u64,
    queue_depth: usize,
    bus: Arc<MessageBus>,
    inbox: Inbox,
    peers: Vec<Peer>,
    transfer_threads: HashMap<Lane, TransferThread>,
    /// The thread of this lane makes the collectives. It takes the counterparts when it starts.
    collective_lane: Lane,
    counterparts: Option<Counterparts>,
    mailbox: HashMap<Message, (Payload, Ready)>,
    /// These are the sizes of the current job's messages from other devices.
    arrived_bytes: HashMap<Message, u64>,
}

/// A lane is the transfers that one thread makes.
///
/// NCCL can deadlock unless all of a GPU's transfers start in the one order of the schedule, so they
/// share a thread. So do all transfers without a queue, which is how Gloo tests that. Otherwise a slow
/// peer need not hold up the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Lane {
    InOneOrder,
    Peer(usize),
    Collectives,
}

#[derive(Default)]
struct Peer {
    sent: usize,
    /// This counts the messages of ours that the peer has announced.
    announced: usize,
    expected: VecDeque<((u64, Message), Option<Account>)>,
    arrived: VecDeque<Envelope>,
    votes: VecDeque<Vote>,
    /// This stream copies the peer's messages into this device's memory.
    stream: SideStream,
}

impl Link {
    pub fn new(
        bus: &Arc<MessageBus>,
        device: usize,
        inbox: Inbox,
        queue_depth: usize,
        counterparts: Option<Counterparts>,
    ) -> Self {
        let uses_nccl = counterparts.as_ref().is_some_and(|it| bus.uses_nccl(it.members()));
        Self {
            device,
            job: 0,
            queue_depth,
            bus: bus.clone(),
            inbox,
            peers: bus.devices.iter().map(|_| Peer::default()).collect(),
            transfer_threads: HashMap::new(),
            collective_lane: if queue_depth == 0 || uses_nccl {
                Lane::InOneOrder
            } else {
                Lane::Collectives
            },
            counterparts,
            mailbox: HashMap::new(),
            arrived_bytes: HashMap::new(),
        }
    }

    /// Creates the link of a device that has no peers.
    pub fn alone(memory: Device) -> Self {
        let (bus, mut inboxes) =
            MessageBus::new(vec![DeviceLocation { memory, rank: 0, replica: 0 }], None);
        Self::new(&bus, 0, inboxes.remove(0).1, 0, None)
    }

    pub fn name(&self) -> String {
        self.bus.name(self.device)
    }

    pub fn mesh(&self) -> Option<Arc<Mesh>> {
        self.bus.mesh.as_ref().map(|(mesh, _)| mesh.clone())
    }

    pub fn begin(&mut self, job: u64) {
        self.job = job;
        self.arrived_bytes.clear();
    }

    /// Takes in what has come, and fails if any device has failed in this job or an earlier one.
    pub fn poll(&mut self) -> Result<()> {
        self.bus.mesh.iter().for_each(|(mesh, _)| mesh.pulse.step());
        while let Ok(item) = self.inbox.try_recv() {
            self.open(item)?;
        }
        self.bus.check(self.job)
    }

    /// Ends the job. If it has failed, this tells all devices, and returns the first error.
    pub fn end<T>(&mut self, outcome: Result<T>) -> Result<T> {
        let outcome = outcome.map_err(|error| {
            self.mailbox.clear();
            self.bus.raise(self.job, self.device, error)
        });
        self.bus.note_ended(self.device, self.job);
        outcome
    }

    pub fn is_drained(&self) -> bool {
        self.mailbox.is_empty() && self.awaited().next().is_none()
    }

    /// Returns the messages that were announced and have not been taken in yet.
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

    /// Sends a message, and returns once the peer is no more than the queue's depth behind.
    /// `needs_header` says that the plan does not know its shape.
    pub fn send(
        &mut self,
        to: usize,
        message: Message,
        payload: Payload,
        needs_header: bool,
    ) -> Result<()> {
        let ready = Ready::after_work_on(self.memory())?;
        let envelope = Envelope { job: self.job, message, payload, ready };
        match self.bus.is_local(to) {
            true => self.bus.deliver(self.device, to, InboxItem::Message(envelope)),
            false => self.request(self.lane(to), Transfer::Send { to, envelope, needs_header })?,
        }
        self.peers[to].sent += 1;
        self.wait_for(|link| {
            let peer = &link.peers[to];
            (peer.sent <= peer.announced.saturating_add(link.queue_depth)).then_some(())
        })
    }

    /// Announces the next message from that device. From its arrival on, it is charged to `account`.
    /// `length` is the number of its f32 elements, if the plan knows that.
    pub fn expect(
        &mut self,
        from: usize,
        message: Message,
        length: Option<i64>,
        account: Option<Account>,
    ) -> Result<()> {
        self.peers[from].expected.push_back(((self.job, message), account));
        match self.bus.is_local(from) {
            true => self.bus.deliver(self.device, from, InboxItem::Expected),
            false => self.request(self.lane(from), Transfer::Receive { from, message, length })?,
        }
        self.match_arrivals(from)
    }

    /// Starts a collective on a bucket's buffer, which is not to be touched until it is done.
    pub fn start(&mut self, collective: Collective, buffer: Tensor) -> Result<()> {
        let ready = Ready::after_work_on(self.memory())?;
        self.request(self.collective_lane, Transfer::Collective { collective, buffer, ready })
    }

    /// Gives `vote` to every device, and returns all votes in device order.
    pub fn exchange(&mut self, vote: &Vote) -> Result<Vec<Vote>> {
        self.bus.broadcast_vote(self.device, vote)?;
        let devices = 0..self.peers.len();
        devices.map(|from| self.wait_for(|link| link.peers[from].votes.pop_front())).collect()
    }

    fn memory(&self) -> Device {
        self.bus.devices[self.device].memory
    }

    fn lane(&self, peer: usize) -> Lane {
        match self.queue_depth == 0 || self.bus.pair_uses_nccl(self.device, peer) {
            true => Lane::InOneOrder,
            false => Lane::Peer(peer),
        }
    }

    fn request(&mut self, lane: Lane, transfer: Transfer) -> Result<()> {
        let thread = match self.transfer_threads.entry(lane) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                let counterparts = self.counterparts.take_if(|_| lane == self.collective_lane);
                place.insert(TransferThread::start(&self.bus, self.device, counterparts)?)
            }
        };
        thread.request(self.job, transfer);
        Ok(())
    }

    fn wait_for<T>(&mut self, mut ready: impl FnMut(&mut Self) -> Option<T>) -> Result<T> {
        loop {
            if let Some(found) = ready(self) {
                return Ok(found);
            }
            self.bus.check(self.job)?;
            let item = match &self.bus.mesh {
                Some((mesh, _)) => mesh.pulse.waiting(|| self.inbox.recv()),
                None => self.inbox.recv(),
            };
            self.open(item.expect("the bus holds a sender to the inbox"))?;
        }
    }

    fn open(&mut self, (from, item): (usize, InboxItem)) -> Result<()> {
        match item {
            InboxItem::Message(envelope) => {
                self.peers[from].arrived.push_back(envelope);
                self.match_arrivals(from)?;
            }
            InboxItem::Done(Envelope { message, payload, ready, .. }) => {
                self.mailbox.insert(message, (payload, ready));
            }
            InboxItem::Expected => self.peers[from].announced += 1,
            InboxItem::Vote(vote) => self.peers[from].votes.push_back(vote),
            InboxItem::WakeUp => {}
        }
        Ok(())
    }

    fn match_arrivals(&mut self, from: usize) -> Result<()> {
        let memory = self.memory();
        let Peer { expected, arrived, stream, .. } = &mut self.peers[from];
        let count = expected.len().min(arrived.len());
        for ((expected, account), envelope) in expected.drain(..count).zip(arrived.drain(..count)) {
            let Envelope { job, message, mut payload, mut ready } = envelope;
            if expected != (job, message) {
                let arrived = (job, message);
                let mismatch = format!("device {from} sent {arrived:?} in place of {expected:?}");
                return Err(Error::Failed(mismatch));
            }
            if let Some(tensor) = payload.tensor.as_mut().filter(|tensor| tensor.device() != memory)
            {
                (*tensor, ready) = uncharged(|| stream.copy(tensor, ready, memory))?;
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
