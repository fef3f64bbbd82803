//! The processes of one run, on libtorch's distributed layer. They meet at a `rendezvous`, keep in
//! touch over a `mesh`, and `watch` each other. Their devices' tensors go through the executor's
//! transfer threads, and between GPUs over `nccl`.

mod mesh;
mod nccl;
mod rendezvous;
mod watch;
pub(crate) mod wire;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use baton_torch_ext::autograd::compact;
use mesh::Part;
pub(crate) use mesh::{Listener, Mesh};
pub(crate) use nccl::{Purpose, communicator_bytes, suits_nccl, uses_nccl};
pub use rendezvous::Rendezvous;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tch::{Device, Tensor};

use crate::{Error, Result};

/// A process group is the set of processes that share a [`Pipeline`](crate::Pipeline). The default is
/// this process alone.
///
/// All of them make the same calls in the same order, on the group and on its pipelines. When one
/// fails, dies or stalls, every call that waits for another rank fails, naming that one. Clones are
/// handles to one group, and dropping the last one before [`Self::finish`] counts as a failure.
#[derive(Clone, Default)]
pub struct ProcessGroup(Option<Arc<Membership>>);

struct Membership {
    mesh: Arc<Mesh>,
    threads: Vec<JoinHandle<()>>,
}

/// An audience says which ranks get the tensors of an exchange.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Audience {
    All,
    RankZero,
}

impl ProcessGroup {
    /// Joins a process group, and waits for all of its ranks.
    ///
    /// A build with NCCL sets some of NCCL's environment variables here. So call this before the process
    /// has used NCCL, and while no other thread reads the environment from C.
    pub fn join(rendezvous: Rendezvous) -> Result<Self> {
        let Rendezvous { rank, size, timeout, .. } = rendezvous;
        if (rank, size) == (0, 1) {
            return Ok(Self::default());
        }
        baton_torch_ext::c10d::prepare_nccl(rendezvous.loopback().is_some());
        let (mesh, threads) = Mesh::start(rendezvous.meet()?, rank, size, timeout)?;
        Ok(Self(Some(Arc::new(Membership { mesh, threads }))))
    }

    /// Returns this process's number, from 0.
    pub fn rank(&self) -> usize {
        self.mesh().map_or(0, |mesh| mesh.rank)
    }

    /// Returns the number of processes.
    pub fn size(&self) -> usize {
        self.mesh().map_or(1, |mesh| mesh.size())
    }

    /// Gives `value` to every rank, as JSON, and returns all ranks' values in order. `label` says
    /// what the exchange is for, and must be the same on all.
    pub fn exchange<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        value: T,
    ) -> Result<Vec<T>> {
        let parts = self.exchange_with_tensors(label, value, |_| Vec::new())?;
        Ok(parts.into_iter().map(|(value, _)| value).collect())
    }

    /// Ends the process group, and tells the other ranks why. Returns once they have been told.
    pub fn fail(&self, error: Error) {
        if let Some(mesh) = self.mesh() {
            let _ = mesh.end(Err(error));
            mesh.part();
        }
    }

    /// Waits for every rank to finish, and ends the process group.
    pub fn finish(&self) -> Result<()> {
        let Some(mesh) = self.mesh() else { return Ok(()) };
        let outcome = mesh.end(self.exchange("the end", ()).map(drop));
        mesh.part();
        outcome
    }

    /// Returns the failure that has ended the process group, or that does so within `limit`.
    pub fn failure(&self, limit: Duration) -> Option<Error> {
        self.mesh()?.wait_for_end(limit)?.err()
    }

    pub(crate) fn mesh(&self) -> Option<&Arc<Mesh>> {
        self.0.as_ref().map(|membership| &membership.mesh)
    }

    /// Returns every rank's keyed tensors, or outside the `audience` none. Those of other ranks come on
    /// the CPU, and this rank's own stay as they are.
    pub(crate) fn gather<K: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        tensors: Vec<(K, Tensor)>,
        audience: Audience,
    ) -> Result<Vec<(K, Tensor)>> {
        let (keys, tensors): (Vec<_>, Vec<_>) = tensors.into_iter().unzip();
        let parts = self.exchange_with_tensors(label, keys, |to| {
            let wanted = tensors.iter().filter(|_| audience == Audience::All || to == 0);
            wanted.map(Tensor::shallow_clone).collect()
        })?;
        // The caller may change its tensors once all have arrived.
        self.exchange(label, ())?;
        let parts = parts.into_iter().filter(|_| audience == Audience::All || self.rank() == 0);
        Ok(parts.flat_map(|(keys, tensors)| keys.into_iter().zip(tensors)).collect())
    }

    /// Works as [`Self::exchange`] does, and also sends each rank the tensors that `tensors_for` it. They
    /// come on the CPU, and the sender must not change them afterwards.
    #[doc(hidden)]
    pub fn exchange_with_tensors<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        value: T,
        tensors_for: impl Fn(usize) -> Vec<Tensor>,
    ) -> Result<Vec<(T, Vec<Tensor>)>> {
        let Some(mesh) = self.mesh() else { return Ok(vec![(value, tensors_for(0))]) };
        let others = || (0..mesh.size()).filter(|&rank| rank != mesh.rank);
        let exchange = || {
            let text = wire::encode(&value)?;
            for to in others() {
                let sendable = |tensor: &Tensor| compact(&tensor.f_to_device(Device::Cpu)?);
                let tensors = tensors_for(to).iter().map(sendable).collect::<Result<_, _>>()?;
                mesh.give(to, Part { label: label.to_owned(), value: text.clone(), tensors })?;
            }
            let take = |from| match mesh.take(from)? {
                part if part.label == label => Ok((wire::decode(&part.value)?, part.tensors)),
                Part { label: theirs, .. } => Err(Error::Failed(format!(
                    "the ranks are out of step: rank {} is at \"{label}\", and rank {from} at \
                     \"{theirs}\". Give all of them the same command",
                    mesh.rank
                ))),
            };
            others().map(take).collect::<Result<Vec<_>>>()
        };
        let mut parts = exchange().inspect_err(|error| _ = mesh.end(Err(error.clone())))?;
        parts.insert(mesh.rank, (value, tensors_for(mesh.rank)));
        Ok(parts)
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        let _ =
            self.mesh.end(Err(Error::Lost { rank: self.mesh.rank, how: "has left".to_owned() }));
        self.mesh.part();
        self.mesh.abort();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
