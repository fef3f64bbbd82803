//! When devices use NCCL, what it costs them, and the end of its communicators.
//!
//! A GPU that waits for a transfer does so inside CUDA, where no timeout and no other rank reaches it.
//! Only aborting the communicator lets it go on.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use baton_torch_ext::c10d::{Backend, HAS_NCCL};
use parking_lot::Mutex;
use tch::Device;

use crate::error::cause;

/// A communicator takes about this much of a GPU, for the buffers of its first peer.
const COMMUNICATOR_BYTES: u64 = 300 << 20;
/// It takes about this much more for each further peer on its machine. Those on other machines share
/// their buffers.
const PEER_BYTES: u64 = 32 << 20;
const MOST_GPUS_IN_A_MACHINE: usize = 8;

/// This says what a communicator carries.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Pair,
    Replicas,
}

impl Purpose {
    /// Returns how many thread blocks a transfer may have. They spin at high priority until the other end
    /// comes, and each keeps a multiprocessor from the layers meanwhile.
    pub fn most_blocks(self) -> usize {
        match self {
            Self::Pair => 4,
            Self::Replicas => 16,
        }
    }
}

/// Estimates what a communicator of two or more takes of each member's memory.
pub fn communicator_bytes(members: usize) -> u64 {
    COMMUNICATOR_BYTES + PEER_BYTES * (members.min(MOST_GPUS_IN_A_MACHINE) as u64 - 2)
}

/// Returns whether devices, each with its rank, exchange tensors over NCCL in this build.
pub fn uses_nccl(members: impl IntoIterator<Item = (Device, usize)>) -> bool {
    HAS_NCCL && suits_nccl(members)
}

/// NCCL needs GPUs, and each in a process of its own, since threads that share a communicator can
/// deadlock in CUDA.
pub fn suits_nccl(members: impl IntoIterator<Item = (Device, usize)>) -> bool {
    let mut ranks = BTreeSet::new();
    let are_apart =
        members.into_iter().all(|(device, rank)| device.is_cuda() && ranks.insert(rank));
    are_apart && ranks.len() > 1
}

/// These are the NCCL backends of one process.
#[derive(Default)]
pub struct Communicators(Mutex<State>);

#[derive(Default)]
struct State {
    live: Vec<Communicator>,
    /// These pipelines have failed, and `None` stands for all.
    failed: BTreeSet<Option<u64>>,
    aborting: Vec<JoinHandle<()>>,
}

struct Communicator {
    backend: Arc<Backend>,
    pipeline: u64,
    device: usize,
}

impl Communicators {
    /// Keeps a device's backend until it is aborted, since closing it may lose data that another end has
    /// not read.
    pub fn keep(&self, backend: Backend, pipeline: u64, device: usize) -> Arc<Backend> {
        let (backend, mut state) = (Arc::new(backend), self.0.lock());
        state.live.push(Communicator { backend: backend.clone(), pipeline, device });
        state.abort_failed();
        backend
    }

    /// Starts to abort a pipeline's communicators, and any that it forms later.
    pub fn abort_of(&self, pipeline: u64) {
        self.abort(Some(pipeline));
    }

    pub fn abort_all(&self) {
        self.abort(None);
    }

    /// Waits for the aborts that have begun.
    pub fn join(&self) {
        let aborting = std::mem::take(&mut self.0.lock().aborting);
        aborting.into_iter().for_each(|thread| _ = thread.join());
    }

    /// Returns the pipeline, the device and the cause for each communicator that has failed by itself.
    pub fn failures(&self) -> Vec<(u64, usize, String)> {
        let failure =
            |it: &Communicator| Some((it.pipeline, it.device, cause(&it.backend.check().err()?)));
        self.0.lock().live.iter().filter_map(failure).collect()
    }

    fn abort(&self, pipeline: Option<u64>) {
        let mut state = self.0.lock();
        state.failed.insert(pipeline);
        state.abort_failed();
    }
}

impl State {
    /// Each abort has a thread, since one waits for the GPU, which may be waiting for another.
    fn abort_failed(&mut self) {
        let has_failed = |it: &mut Communicator| {
            self.failed.contains(&None) || self.failed.contains(&Some(it.pipeline))
        };
        for Communicator { backend, .. } in self.live.extract_if(.., has_failed) {
            // Nothing more can be done about a backend that will not even abort.
            let abort = move || drop(backend.abort());
            self.aborting.extend(thread::Builder::new().name("abort".to_owned()).spawn(abort));
        }
    }
}
