//! The collectives between a device and its counterparts in the other replicas.
//!
//! Both are one all-to-all over a bucket's flat buffer, so no device waits for one that waits for
//! another. The transport only moves bytes. Gradients are added here, element by element and in a fixed
//! order, so threads, Gloo and NCCL give the same bits.

use std::collections::HashMap;
use std::sync::Arc;

use baton_torch_ext::c10d::Backend;
use baton_torch_ext::stream::{Ready, SideStream};
use crossbeam_channel::{Receiver, Sender, unbounded};
use tch::{Device, Kind, TchError, Tensor};

use super::message_bus::MessageBus;
use crate::Result;
use crate::plan::Collective;
use crate::process_group::Purpose;

/// These are the devices that have one place in every replica, as one of them sees them.
pub struct Counterparts {
    members: Vec<usize>,
    replica: usize,
    /// If all are in this process, these lead to and from each. Dropping them fails the others'
    /// collectives, so none waits for ever.
    channels: Option<Channels>,
    longest_bucket: i64,
}

type Row = (Tensor, Ready);

#[derive(Default)]
struct Channels {
    to: Vec<Sender<Row>>,
    from: Vec<Receiver<Row>>,
}

impl Counterparts {
    /// Returns the counterparts of each device of this process. A lone replica has none.
    pub fn of_local_devices(bus: &MessageBus, replicas: usize) -> HashMap<usize, Self> {
        let (count, mut all) = (bus.devices.len(), HashMap::new());
        for first in (0..count / replicas).filter(|_| replicas > 1) {
            let members: Vec<_> = (first..count).step_by(count / replicas).collect();
            let are_local = members.iter().all(|&member| bus.is_local(member));
            let mut channels = Channels::among(if are_local { replicas } else { 0 }).into_iter();
            for (replica, &device) in members.iter().enumerate().filter(|it| bus.is_local(*it.1)) {
                let (members, channels) = (members.clone(), channels.next());
                all.insert(device, Self { members, replica, channels, longest_bucket: 0 });
            }
        }
        all
    }

    pub fn with_room_for(self, longest_bucket: i64) -> Self {
        Self { longest_bucket, ..self }
    }

    pub fn members(&self) -> &[usize] {
        &self.members
    }
}

impl Channels {
    fn among(count: usize) -> Vec<Self> {
        let mut all: Vec<_> = (0..count).map(|_| Self::default()).collect();
        for (from, to) in (0..count).flat_map(|from| (0..count).map(move |to| (from, to))) {
            let (sender, receiver) = unbounded();
            all[from].to.push(sender);
            all[to].from.push(receiver);
        }
        all
    }
}

/// A replica group makes one device's collectives, on its transfer thread.
pub struct ReplicaGroup {
    counterparts: Counterparts,
    memory: Device,
    /// Across processes there is a backend, which takes and leaves tensors in that memory.
    backend: Option<(Arc<Backend>, Device)>,
    /// One collective at a time has this to work in.
    scratch: Option<Tensor>,
    stream: SideStream,
}

impl ReplicaGroup {
    pub fn new(bus: &MessageBus, counterparts: Counterparts) -> Self {
        let memory = bus.devices[counterparts.members[counterparts.replica]].memory;
        Self { counterparts, memory, backend: None, scratch: None, stream: SideStream::default() }
    }

    /// Runs a collective on a buffer that is there at `ready`, and returns when its result is.
    pub fn run(
        &mut self,
        bus: &MessageBus,
        collective: Collective,
        buffer: &Tensor,
        ready: Ready,
    ) -> Result<Ready> {
        self.connect(bus)?;
        let mut stream = std::mem::take(&mut self.stream);
        let done = stream.on(self.memory, |stream| {
            ready.admit(buffer)?;
            let replicas = self.counterparts.members.len() as i64;
            let runs = buffer.f_view([replicas, -1])?;
            let own = runs.f_get(self.counterparts.replica as i64)?;
            match collective {
                Collective::ReduceScatter { .. } => {
                    let received = self.scratch_like(&runs)?;
                    self.all_to_all(stream, &runs, &received)?;
                    add_rows(&received, &own)?;
                }
                Collective::AllGather { .. } => {
                    self.all_to_all(stream, &own.f_expand_as(&runs)?, &runs)?;
                }
            }
            Ready::after_work_on(self.memory)
        });
        self.stream = stream;
        Ok(done?)
    }

    /// Forms the backend if one is needed. All members do so for the same collective, their first.
    fn connect(&mut self, bus: &MessageBus) -> Result<()> {
        let Counterparts { members, replica, channels, .. } = &self.counterparts;
        let Some((mesh, pipeline)) = bus.mesh.as_ref().filter(|_| channels.is_none()) else {
            return Ok(());
        };
        if self.backend.is_none() {
            let (name, size) = (format!("{pipeline}/replicas-{}", members[0]), members.len());
            self.backend = Some(if bus.uses_nccl(members) {
                let backend = mesh.meeting.nccl(&name, *replica, size, Purpose::Replicas)?;
                (mesh.communicators.keep(backend, *pipeline, members[*replica]), self.memory)
            } else {
                (mesh.keep(mesh.meeting.gloo(&name, *replica, size)?), Device::Cpu)
            });
        }
        Ok(())
    }

    fn scratch_like(&mut self, runs: &Tensor) -> Result<Tensor, TchError> {
        let scratch = match self.scratch.take() {
            Some(scratch) => scratch,
            None => {
                Tensor::f_empty([self.counterparts.longest_bucket], (Kind::Float, self.memory))?
            }
        };
        self.scratch.insert(scratch).f_narrow(0, 0, runs.numel() as i64)?.f_view_as(runs)
    }

    /// Gives row `i` of `outgoing` to replica `i`, and fills row `i` of `incoming` from it. Threads read
    /// each other's rows where they are, which do not change before every device's next vote.
    fn all_to_all(
        &mut self,
        stream: &mut SideStream,
        outgoing: &Tensor,
        incoming: &Tensor,
    ) -> Result<(), TchError> {
        if let Some(Channels { to, from }) = &self.counterparts.channels {
            let gone = || TchError::Torch("another replica has stopped".to_owned());
            for (replica, to) in (0..).zip(to) {
                let row = (outgoing.f_get(replica)?, Ready::after_work_on(self.memory)?);
                to.send(row).map_err(|_| gone())?;
            }
            // Each starts with its own row, so that not all read from one GPU at once.
            let own = self.counterparts.replica;
            for replica in (own..from.len()).chain(0..own) {
                let (row, ready) = from[replica].recv().map_err(|_| gone())?;
                let other = if row.device() == self.memory { Device::Cpu } else { row.device() };
                stream.on(other, |_| {
                    ready.admit(&row)?;
                    incoming.f_get(replica as i64)?.f_copy_(&row)
                })?;
            }
            return Ok(());
        }
        let (backend, memory) = self.backend.clone().expect("the members are in several processes");
        if memory != self.memory {
            let staged = outgoing.f_to_device(memory)?.f_contiguous()?;
            let received = staged.f_empty_like()?;
            backend.all_to_all(&staged, &received)?;
            return incoming.shallow_clone().f_copy_(&received);
        }
        if outgoing.is_contiguous() {
            return backend.all_to_all(outgoing, incoming);
        }
        let mut repeated = self.scratch_like(outgoing)?;
        repeated.f_copy_(outgoing)?;
        backend.all_to_all(&repeated, incoming)
    }
}

/// Adds up two or more rows into `total`, by folding the last half onto the first again and again. That
/// takes a launch for each doubling of the replicas. The rows are used up.
fn add_rows(rows: &Tensor, total: &Tensor) -> Result<(), TchError> {
    let mut count = rows.size()[0];
    while count > 2 {
        let half = count / 2;
        count -= half;
        let _ = rows.f_narrow(0, 0, half)?.f_add_(&rows.f_narrow(0, count, half)?)?;
    }
    rows.f_get(0)?.f_add_out(total, &rows.f_get(1)?).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_added_once() {
        for count in 2..20 {
            let powers: Vec<f32> = (0..count).map(|row| (1 << row) as f32).collect();
            let total = Tensor::from_slice(&[f32::NAN]);
            add_rows(&Tensor::from_slice(&powers).view([count, 1]), &total).unwrap();
            assert_eq!(total.double_value(&[0]), f64::from((1 << count) - 1));
        }
    }
}
