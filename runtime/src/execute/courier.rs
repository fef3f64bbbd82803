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
use baton_torch_ext::stream::{self, Lane, Ready};
use crossbeam_channel::{Sender, unbounded};
use serde::{Deserialize, Serialize};
use tch::Device;

use super::board::{Board, Parcel, Post};
use super::link::Payload;
use super::panics::catching;
use crate::error::first_line;
use crate::group::wire::{self, Form};
use crate::plan::Message;
use crate::{Error, Result};

/// The thread ends after its last errand, or when the group does.
pub struct Courier(Sender<(usize, Errand)>);

pub enum Errand {
    Send(Parcel),
    Receive { job: u64 },
}

#[derive(Serialize, Deserialize)]
struct Header {
    job: u64,
    message: Message,
    wants_gradient: bool,
    /// `None` says "no gradient", and no data follows.
    form: Option<Form>,
}

struct Road {
    board: Arc<Board>,
    own: usize,
    peer: usize,
    headers: Arc<Backend>,
    data: Arc<Backend>,
    /// Where `data` takes and leaves tensors.
    data_memory: Device,
    lane: Lane,
}

pub fn uses_nccl(board: &Board, own: usize, peer: usize) -> bool {
    HAS_NCCL && board.seats[own].memory.is_cuda() && board.seats[peer].memory.is_cuda()
}

impl Courier {
    pub fn start(board: &Arc<Board>, own: usize) -> Result<Self> {
        let ((errands, queue), board) = (unbounded(), board.clone());
        let serve = move || {
            let mut roads = HashMap::new();
            for (peer, errand) in queue {
                let (Errand::Send(Parcel { job, .. }) | Errand::Receive { job }) = errand;
                let done = catching(|| {
                    // The other end opens its road for the same transfer, the pair's first.
                    let road = match roads.entry(peer) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(place) => place.insert(Road::open(board.clone(), own, peer)?),
                    };
                    match errand {
                        Errand::Send(parcel) => road.send(parcel),
                        Errand::Receive { .. } => road.receive(),
                    }
                });
                if let Err(error) = done {
                    return report(&board, job, [own, peer], error);
                }
            }
        };
        let thread = thread::Builder::new().name(format!("courier-{own}")).spawn(serve);
        thread.map_err(|error| Error::no_thread(&format!("device {own}"), &error))?;
        Ok(Self(errands))
    }

    pub fn ask(&self, peer: usize, errand: Errand) {
        // A courier goes early only with a failure, which wakes every device.
        let _ = self.0.send((peer, errand));
    }
}

/// Only a broken transfer is the peer's fault. Any other error, such as a lack of memory, fails the
/// job and leaves the group able to save.
fn report(board: &Board, job: u64, [own, peer]: [usize; 2], error: Error) {
    if let (Error::Lost { how, .. }, Some((mesh, _))) = (&error, &board.mesh) {
        return mesh.lose(Error::Lost { rank: board.seats[peer].rank, how: how.clone() });
    }
    let (here, there, cause) = (board.name(own), board.name(peer), first_line(&error));
    board.raise(
        job,
        own,
        Error::Failed(format!("a transfer with {there} failed on {here}: {cause}")),
    );
}

impl Road {
    fn open(board: Arc<Board>, own: usize, peer: usize) -> Result<Self> {
        let (mesh, pipeline) = board.mesh.as_ref().expect("the peer is in another process");
        let name = format!("{pipeline}/{}-{}", own.min(peer), own.max(peer));
        let (side, memory) = (usize::from(own > peer), board.seats[own].memory);
        stream::use_device(memory)?;
        let headers = mesh.keep(mesh.meeting.gloo(&name, side, 2)?);
        let (data, data_memory) = match uses_nccl(&board, own, peer) {
            true => (mesh.keep(mesh.meeting.nccl(&name, side, 2)?), memory),
            false => (headers.clone(), Device::Cpu),
        };
        Ok(Self { board, own, peer, headers, data, data_memory, lane: Lane::default() })
    }

    fn send(&mut self, Parcel { job, message, payload, ready }: Parcel) -> Result<()> {
        let (to, Payload { tensor, wants_gradient }) = (self.other_side(), payload);
        let form = tensor.as_ref().map(Form::of).transpose()?;
        wire::send_note(&self.headers, to, &Header { job, message, wants_gradient, form })?;
        self.deliver(Post::Expected);
        let Some(tensor) = tensor else { return Ok(()) };
        let (data, ready) = match tensor.device() == self.data_memory {
            true => (tensor.shallow_clone(), ready),
            false => self.lane.copy(&tensor, ready, self.data_memory)?,
        };
        self.lane.on(self.data_memory, |_| {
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
            (tensor, ready) = self.lane.on(memory, |_| {
                let received = form.empty(memory).and_then(|tensor| {
                    wire::receive_data(&self.data, from, &tensor)?;
                    Ok((Some(tensor), Ready::after_work_on(memory)?))
                });
                Ok(received)
            })??;
        }
        let payload = Payload { tensor, wants_gradient };
        self.deliver(Post::Parcel(Parcel { job, message, payload, ready }));
        Ok(())
    }

    /// The peer's rank in the pair's backends.
    fn other_side(&self) -> usize {
        usize::from(self.peer > self.own)
    }

    fn deliver(&self, post: Post) {
        self.board.post(self.peer, self.own, post);
    }
}
