//! Carries a device's messages to and from devices of other processes.
//!
//! Each such pair has backends of its own, over which a thread at either end makes its transfers
//! one at a time, in the schedule's order, with no tags and no buffer. That is all that NCCL
//! offers, and Gloo is held to the same. A header over Gloo says what comes. The data follows over
//! NCCL between two GPUs, and else over Gloo.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::thread;

use baton_torch_ext::c10d::{Backend, HAS_NCCL};
use baton_torch_ext::stream::{self, Ready, SideStream};
use crossbeam_channel::{Sender, unbounded};
use serde::{Deserialize, Serialize};
use tch::Device;

use super::link::Payload;
use super::message_bus::{Envelope, InboxItem, MessageBus};
use crate::error::first_line;
use crate::panics::catching;
use crate::plan::Message;
use crate::process_group::wire::{self, Form};
use crate::{Error, Result};

/// This is the handle of a thread that makes a device's transfers with other processes. The thread ends
/// after its last request, or when the process group does.
pub struct TransferThread(Sender<(usize, Transfer)>);

pub enum Transfer {
    Send(Envelope),
    Receive { job: u64 },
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

pub fn uses_nccl(bus: &MessageBus, own: usize, peer: usize) -> bool {
    HAS_NCCL && bus.devices[own].memory.is_cuda() && bus.devices[peer].memory.is_cuda()
}

impl TransferThread {
    pub fn start(bus: &Arc<MessageBus>, own: usize) -> Result<Self> {
        let ((requests, queue), bus) = (unbounded(), bus.clone());
        let serve = move || {
            let mut connections = HashMap::new();
            for (peer, transfer) in queue {
                let (Transfer::Send(Envelope { job, .. }) | Transfer::Receive { job }) = transfer;
                let done = catching(|| {
                    // The other end opens its connection for the same transfer, the pair's first.
                    let connection = match connections.entry(peer) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(place) => {
                            place.insert(Connection::open(bus.clone(), own, peer)?)
                        }
                    };
                    match transfer {
                        Transfer::Send(envelope) => connection.send(envelope),
                        Transfer::Receive { .. } => connection.receive(),
                    }
                });
                if let Err(error) = done {
                    return report(&bus, job, [own, peer], error);
                }
            }
        };
        let thread = thread::Builder::new().name(format!("transfer-{own}")).spawn(serve);
        thread.map_err(|error| Error::no_thread(&format!("device {own}"), &error))?;
        Ok(Self(requests))
    }

    pub fn request(&self, peer: usize, transfer: Transfer) {
        // The thread goes early only with a failure, which wakes every device.
        let _ = self.0.send((peer, transfer));
    }
}

/// Reports a failed transfer. Only a broken connection is the peer's fault. Any other error, such as a
/// lack of memory, fails the job and leaves the process group able to save.
fn report(bus: &MessageBus, job: u64, [own, peer]: [usize; 2], error: Error) {
    if let (Error::Lost { how, .. }, Some((mesh, _))) = (&error, &bus.mesh) {
        return mesh.lose(Error::Lost { rank: bus.devices[peer].rank, how: how.clone() });
    }
    let (here, there, cause) = (bus.name(own), bus.name(peer), first_line(&error));
    let reason = format!("a transfer with {there} failed on {here}: {cause}");
    bus.raise(job, own, Error::Failed(reason));
}

impl Connection {
    fn open(bus: Arc<MessageBus>, own: usize, peer: usize) -> Result<Self> {
        let (mesh, pipeline) = bus.mesh.as_ref().expect("the peer is in another process");
        let name = format!("{pipeline}/{}-{}", own.min(peer), own.max(peer));
        let (side, memory) = (usize::from(own > peer), bus.devices[own].memory);
        stream::use_device(memory)?;
        let headers = mesh.keep(mesh.meeting.gloo(&name, side, 2)?);
        let (data, data_memory) = match uses_nccl(&bus, own, peer) {
            true => (mesh.keep(mesh.meeting.nccl(&name, side, 2)?), memory),
            false => (headers.clone(), Device::Cpu),
        };
        Ok(Self { bus, own, peer, headers, data, data_memory, stream: SideStream::default() })
    }

    fn send(&mut self, Envelope { job, message, payload, ready }: Envelope) -> Result<()> {
        let (to, Payload { tensor, wants_gradient }) = (self.other_side(), payload);
        let form = tensor.as_ref().map(Form::of).transpose()?;
        wire::send_note(&self.headers, to, &Header { job, message, wants_gradient, form })?;
        self.deliver(InboxItem::Expected);
        let Some(tensor) = tensor else { return Ok(()) };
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

    fn receive(&mut self) -> Result<()> {
        let from = self.other_side();
        let Header { job, message, wants_gradient, form } =
            wire::receive_note(&self.headers, from)?;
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
