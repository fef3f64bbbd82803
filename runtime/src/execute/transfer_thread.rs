//! Carries a device's messages to and from devices of other processes, and runs its collectives.
//!
//! Each such pair has backends of its own, over which a thread at either end makes its transfers
//! one at a time, in the schedule's order, with no tags and no buffer. That is all that NCCL
//! offers, and Gloo is held to the same. Where the plan does not know a message's shape, a header over
//! Gloo says what comes. The data goes over NCCL between two GPUs of a replica, and else over Gloo.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::thread;

use baton_torch_ext::c10d::Backend;
use baton_torch_ext::stream::{self, Ready, SideStream};
use crossbeam_channel::{Sender, unbounded};
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::collective::{Counterparts, ReplicaGroup};
use super::link::Payload;
use super::message_bus::{Envelope, InboxItem, MessageBus};
use crate::error::cause;
use crate::panics::catching;
use crate::plan::{Collective, Message};
use crate::process_group::Purpose;
use crate::process_group::wire::{self, Form};
use crate::{Error, Result};

/// This is the handle of a thread that makes a device's transfers. The thread ends after its last
/// request, or when the process group does.
pub struct TransferThread(Sender<(u64, Transfer)>);

pub enum Transfer {
    Send {
        to: usize,
        envelope: Envelope,
        needs_header: bool,
    },
    /// A message with a `length` has that many f32 elements, and comes without a header.
    Receive {
        from: usize,
        message: Message,
        length: Option<i64>,
    },
    Collective {
        collective: Collective,
        buffer: Tensor,
        ready: Ready,
    },
}

#[derive(Serialize, Deserialize)]
struct Header {
    job: u64,
    message: Message,
    wants_gradient: bool,
    /// A form of `None` says "no gradient", and no data follows.
    form: Option<Form>,
}

struct Connection {
    bus: Arc<MessageBus>,
    own: usize,
    peer: usize,
    headers: Arc<Backend>,
    data: Arc<Backend>,
    /// The `data` backend takes and leaves tensors in this memory.
    data_memory: Device,
    stream: SideStream,
}

/// This is what the thread owns.
struct Carrier {
    bus: Arc<MessageBus>,
    own: usize,
    connections: HashMap<usize, Connection>,
    replicas: Option<ReplicaGroup>,
}

impl TransferThread {
    pub fn start(
        bus: &Arc<MessageBus>,
        own: usize,
        counterparts: Option<Counterparts>,
    ) -> Result<Self> {
        let ((requests, queue), bus) = (unbounded::<(u64, Transfer)>(), bus.clone());
        let serve = move || {
            let replicas = counterparts.map(|counterparts| ReplicaGroup::new(&bus, counterparts));
            let mut carrier = Carrier { bus, own, connections: HashMap::new(), replicas };
            for (job, transfer) in queue {
                let peer = match transfer {
                    Transfer::Send { to: peer, .. } | Transfer::Receive { from: peer, .. } => {
                        Some(peer)
                    }
                    Transfer::Collective { .. } => None,
                };
                if let Err(error) = catching(|| carrier.make(job, transfer)) {
                    return carrier.report(job, peer, error);
                }
            }
        };
        let thread = thread::Builder::new().name(format!("transfer-{own}")).spawn(serve);
        thread.map_err(|error| Error::no_thread(&format!("device {own}"), &error))?;
        Ok(Self(requests))
    }

    pub fn request(&self, job: u64, transfer: Transfer) {
        // The thread goes early only with a failure, which wakes every device.
        let _ = self.0.send((job, transfer));
    }
}

impl Carrier {
    fn make(&mut self, job: u64, transfer: Transfer) -> Result<()> {
        stream::use_device(self.bus.devices[self.own].memory)?;
        match transfer {
            Transfer::Send { to, envelope, needs_header } => {
                self.connection(to)?.send(envelope, needs_header)
            }
            Transfer::Receive { from, message, length } => {
                let form = length.map(Form::of_floats);
                let known = Header { job, message, wants_gradient: false, form };
                self.connection(from)?.receive(length.map(|_| known))
            }
            Transfer::Collective { collective, buffer, ready } => {
                let replicas = self.replicas.as_mut().expect("this lane has the collectives");
                let ready = replicas.run(&self.bus, collective, &buffer, ready)?;
                let payload = Payload { tensor: Some(buffer), wants_gradient: false };
                let done = Envelope { job, message: Message::Done(collective), payload, ready };
                self.bus.deliver(self.own, self.own, InboxItem::Done(done));
                Ok(())
            }
        }
    }

    /// The other end opens its connection for the same transfer, the pair's first.
    fn connection(&mut self, peer: usize) -> Result<&mut Connection> {
        Ok(match self.connections.entry(peer) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(place) => {
                place.insert(Connection::open(self.bus.clone(), self.own, peer)?)
            }
        })
    }

    /// Reports a failed transfer with a peer, or a failed collective. Only a broken Gloo connection is
    /// the peer's fault. Any other error is this device's: it fails the job, and leaves the process
    /// group able to save.
    fn report(&self, job: u64, peer: Option<usize>, error: Error) {
        let Self { bus, own, .. } = self;
        if bus.has_stopped() || bus.check(job).is_err() {
            return;
        }
        if let Some((mesh, _)) = &bus.mesh {
            mesh.await_news_of_a_death();
            if let (Error::Lost { how, .. }, Some(peer)) = (&error, peer) {
                let _ =
                    mesh.end(Err(Error::Lost { rank: bus.devices[peer].rank, how: how.clone() }));
            }
        }
        let other = peer.map_or("the other replicas".to_owned(), |peer| bus.name(peer));
        let reason =
            format!("a transfer with {other} failed on {}: {}", bus.name(*own), cause(&error));
        bus.raise(job, *own, Error::Failed(reason));
    }
}

impl Connection {
    fn open(bus: Arc<MessageBus>, own: usize, peer: usize) -> Result<Self> {
        let (mesh, pipeline) = bus.mesh.as_ref().expect("the peer is in another process");
        let name = format!("{pipeline}/{}-{}", own.min(peer), own.max(peer));
        let (side, memory) = (usize::from(own > peer), bus.devices[own].memory);
        let headers = mesh.keep(mesh.meeting.gloo(&name, side, 2)?);
        let (data, data_memory) = match bus.pair_uses_nccl(own, peer) {
            true => {
                let backend = mesh.meeting.nccl(&name, side, 2, Purpose::Pair)?;
                (mesh.communicators.keep(backend, *pipeline, own), memory)
            }
            false => (headers.clone(), Device::Cpu),
        };
        Ok(Self { bus, own, peer, headers, data, data_memory, stream: SideStream::default() })
    }

    fn send(&mut self, envelope: Envelope, needs_header: bool) -> Result<()> {
        let Envelope { job, message, payload: Payload { tensor, wants_gradient }, ready } =
            envelope;
        if needs_header {
            let form = tensor.as_ref().map(Form::of).transpose()?;
            let header = Header { job, message, wants_gradient, form };
            wire::send_note(&self.headers, self.other_side(), &header)?;
        }
        self.deliver(InboxItem::Expected);
        let (to, Some(tensor)) = (self.other_side(), tensor) else { return Ok(()) };
        let (data, ready) = match tensor.device() == self.data_memory {
            true => (tensor.shallow_clone(), ready),
            false => self.stream.copy(&tensor, ready, self.data_memory)?,
        };
        self.stream.on(self.data_memory, |_| {
            ready.admit(&data)?;
            let sent = wire::send_data(&self.data, to, &data);
            // The transfer, and not just its start, must be over before the memory is reused.
            Ready::after_work_on(self.data_memory)?.admit(&data).map(|()| sent)
        })??;
        Ok(())
    }

    fn receive(&mut self, known: Option<Header>) -> Result<()> {
        let from = self.other_side();
        let Header { job, message, wants_gradient, form } =
            known.map_or_else(|| wire::receive_note(&self.headers, from), Ok)?;
        let (mut tensor, mut ready) = (None, Ready::default());
        if let Some(form) = form {
            let memory = self.data_memory;
            (tensor, ready) = self.stream.on(memory, |_| {
                let received = form.empty(memory).and_then(|tensor| {
                    wire::receive_data(&self.data, from, &tensor)?;
                    Ok((Some(tensor), Ready::after_work_on(memory)?))
                });
                Ok(received)
            })??;
        }
        let payload = Payload { tensor, wants_gradient };
        self.deliver(InboxItem::Message(Envelope { job, message, payload, ready }));
        Ok(())
    }

    /// Returns the peer's rank in the pair's backends.
    fn other_side(&self) -> usize {
        usize::from(self.peer > self.own)
    }

    fn deliver(&self, item: InboxItem) {
        self.bus.deliver(self.peer, self.own, item);
    }
}
