//! Carries a device's messages to and from one device of another process.
//!
//! Each such pair has backends of its own, and a thread at either end that makes its transfers one
//! at a time, in the schedule's order, with no tags and no buffer. That is all that NCCL offers,
//! and Gloo is held to the same, so the tests on Gloo cover both. A header over Gloo says what
//! comes. The data follows over NCCL between two GPUs, and else over Gloo.

use std::sync::Arc;
use std::thread;

use baton_torch_ext::c10d::{Backend, HAS_NCCL};
use baton_torch_ext::memory;
use baton_torch_ext::stream::{self, Lane, Ready};
use crossbeam_channel::{Receiver, Sender, unbounded};
use serde::{Deserialize, Serialize};
use tch::Device;

use super::board::{Board, Parcel, Post};
use super::link::Payload;
use super::panics::catching;
use crate::group::Mesh;
use crate::group::wire::{self, Form};
use crate::plan::Message;
use crate::{Error, Result};

/// The thread ends after its last errand, or when the group does.
pub struct Courier(Sender<Errand>);

pub enum Errand {
    Send(Parcel),
    Receive,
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

impl Courier {
    /// The other end starts its courier for the same transfer, the pair's first.
    pub fn start(board: &Arc<Board>, own: usize, peer: usize) -> Result<Self> {
        let (errands, queue) = unbounded();
        let board = board.clone();
        let serve = move || {
            let (mesh, pipeline) = board.mesh.clone().expect("the peer is in another process");
            let rank = board.seats[peer].rank;
            let served = catching(|| Road::open(board, &mesh, pipeline, own, peer)?.serve(&queue));
            if let Err(error) = served {
                mesh.lose(rank, &error);
            }
        };
        let thread = thread::Builder::new().name(format!("courier-{own}-{peer}")).spawn(serve);
        thread.map_err(|error| Error::Failed(format!("no thread: {error}")))?;
        Ok(Self(errands))
    }

    pub fn ask(&self, errand: Errand) {
        // A courier goes early only with the group's failure, which wakes every device.
        let _ = self.0.send(errand);
    }
}

impl Road {
    fn open(
        board: Arc<Board>,
        mesh: &Mesh,
        pipeline: u64,
        own: usize,
        peer: usize,
    ) -> Result<Self> {
        let name = format!("{pipeline}/{}-{}", own.min(peer), own.max(peer));
        let (side, memory) = (usize::from(own > peer), board.seats[own].memory);
        stream::use_device(memory)?;
        let headers = mesh.keep(mesh.meeting.gloo(&name, side, 2)?);
        let (data, data_memory) =
            match HAS_NCCL && memory.is_cuda() && board.seats[peer].memory.is_cuda() {
                true => (mesh.keep(mesh.meeting.nccl(&name, side, 2)?), memory),
                false => (headers.clone(), Device::Cpu),
            };
        Ok(Self { board, own, peer, headers, data, data_memory, lane: Lane::default() })
    }

    fn serve(mut self, errands: &Receiver<Errand>) -> Result<()> {
        errands.iter().try_for_each(|errand| match errand {
            Errand::Send(parcel) => self.send(parcel),
            Errand::Receive => self.receive(),
        })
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
        drop(data);
        self.deliver(Post::Copied(tensor));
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
                let received = memory::aside(memory, || form.empty(memory)).and_then(|tensor| {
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
