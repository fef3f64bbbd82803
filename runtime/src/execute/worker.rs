//! The threads that drive the physical devices.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::imitation;
use baton_torch_ext::memory::Account;
use baton_torch_ext::stream::{self, Ready, SideStream};
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use tch::{Device, Tensor};

use super::collective::Counterparts;
use super::link::Link;
use super::message_bus::{DeviceLocation, MessageBus};
use super::replay::Graphs;
use super::run::{Job, JobResult, Run};
use super::store::Store;
use crate::error::with_memory_advice;
use crate::model::Kept;
use crate::panics::catching;
use crate::plan::Shard;
use crate::{Error, LayerId, Model, Options, ProcessGroup, Progress, Result, Split};

/// A field with fewer elements is copied in the order of the kernels, since a side stream costs more
/// than it hides.
const FEWEST_ELEMENTS_FOR_A_SIDE_STREAM: usize = 1 << 18;

/// A worker has all that one physical device owns. It is made on its thread and never leaves it.
pub struct Worker {
    /// This is the device's index among the devices of all replicas.
    pub index: usize,
    pub device: Device,
    pub model: Arc<Model>,
    pub options: Options,
    pub started: Instant,
    /// This is `None` where every pass is launched plainly.
    pub graphs: Option<Graphs>,
    pub store: Store,
    pub kept: Kept,
    pub link: Link,
    /// This stream copies the batch's large fields to a GPU.
    pub input_stream: SideStream,
    pub progress: Progress,
    /// These count the temporary memory of each logical device.
    pub accounts: Vec<Account>,
}

impl Worker {
    pub fn name(&self) -> String {
        self.link.name()
    }

    /// Returns whether a copy of this field to the device should run beside the kernels.
    pub fn wants_side_stream(&self, field: &Tensor) -> bool {
        field.device() != self.device && field.numel() >= FEWEST_ELEMENTS_FOR_A_SIDE_STREAM
    }

    /// Returns a field of the batch in this device's memory.
    pub fn on_device(&mut self, field: &Tensor) -> Result<Tensor> {
        if !self.wants_side_stream(field) {
            return Ok(field.f_to_device_(self.device, field.kind(), true, imitation::is_on())?);
        }
        let (copy, ready) =
            self.input_stream.copy(field, Ready::after_work_on(field.device())?, self.device)?;
        ready.admit(&copy)?;
        Ok(copy)
    }

    /// Waits until the device has done what it was given.
    pub fn synchronize(&self) {
        if let Device::Cuda(index) = self.device {
            tch::Cuda::synchronize(index as i64);
        }
    }

    pub fn run(&mut self, job: &Job) -> Result<JobResult> {
        self.link.begin(job.number);
        let result = match self.link.mesh() {
            Some(mesh) => mesh.pulse.working(|| catching(|| Run::execute(self, job))),
            None => catching(|| Run::execute(self, job)),
        };
        self.link.end(result)
    }
}

type Command = Box<dyn FnOnce(&mut Worker) + Send>;

/// This is the host's end of the workers. Dropping it stops and joins them, even in mid-update.
pub struct Workers {
    commands: Vec<Sender<Command>>,
    threads: Vec<JoinHandle<()>>,
    bus: Arc<MessageBus>,
}

/// This stands for one answer to come from each worker.
pub struct Pending<T>(Vec<Receiver<Result<T>>>);

impl Workers {
    /// Starts the workers of this process, and returns once they have made their parameters. `ranks`
    /// has the process of each of the split's devices.
    pub fn spawn(
        model: &Arc<Model>,
        split: &Split,
        options: &Options,
        group: &ProcessGroup,
        ranks: &[usize],
    ) -> Result<Self> {
        let folding = split.folding(model)?;
        let used = folding.iter().max().map_or(1, |highest| highest + 1);
        let location = |index: usize| {
            let listed = index / used * split.devices_per_replica() + index % used;
            DeviceLocation {
                memory: split.devices[listed],
                rank: ranks[listed],
                replica: index / used,
            }
        };
        let devices: Vec<_> = (0..split.replicas * used).map(location).collect();
        if let Some(idle) =
            (0..group.size()).find(|&rank| devices.iter().all(|location| location.rank != rank))
        {
            return Err(Error::Invalid(format!(
                "rank {idle} would have no layer: a replica has {} devices, and the placement only \
                 {used}. Use fewer processes, more replicas or more logical devices",
                split.devices_per_replica()
            )));
        }
        let (bus, inboxes) = MessageBus::new(devices, group.mesh());
        let mut workers = Self { commands: Vec::new(), threads: Vec::new(), bus };
        let (started, mut readiness) = (Instant::now(), Vec::new());
        let mut counterparts = Counterparts::of_local_devices(&workers.bus, split.replicas);
        for (index, inbox) in inboxes {
            let counterparts = counterparts.remove(&index);
            let (model, options, bus) = (model.clone(), options.clone(), workers.bus.clone());
            let (split, folding, device) =
                (split.clone(), folding.clone(), bus.devices[index].memory);
            let (commands, queue) = unbounded::<Command>();
            let (ready, is_ready) = bounded(1);
            let serve = move || {
                baton_torch_ext::device::set_kernel_threads(options.threads);
                let here = |layer: LayerId| folding[split.placement.of(layer)] == index % used;
                let prepare = || -> Result<_> {
                    stream::use_device(device)?;
                    let shard = Shard { replica: index / used, replicas: split.replicas };
                    let Options { compute, seed, .. } = options;
                    let store = Store::new(model.clone(), here, shard, device, compute, seed)?;
                    let replays = split.cuda_graphs && counts_launches(device);
                    let graphs = replays.then(|| Graphs::new(&store)).transpose()?;
                    Ok((store, graphs))
                };
                let (store, graphs) = match prepare() {
                    Ok(prepared) => prepared,
                    Err(error) => {
                        return drop(ready.send(Err(with_memory_advice(error, &bus.name(index)))));
                    }
                };
                let counterparts = counterparts.map(|it| it.with_room_for(store.longest_bucket()));
                let mut worker = Worker {
                    index,
                    device,
                    model,
                    options,
                    started,
                    graphs,
                    store,
                    kept: Kept::default(),
                    link: Link::new(&bus, index, inbox, split.queue_depth, counterparts),
                    input_stream: SideStream::default(),
                    progress: Progress::default(),
                    accounts: folding.iter().map(|_| Account::default()).collect(),
                };
                let _ = ready.send(Ok(()));
                queue.into_iter().for_each(|command| command(&mut worker));
            };
            let thread = thread::Builder::new().name(format!("device-{index}")).spawn(serve);
            workers.threads.push(
                thread.map_err(|error| Error::no_thread(&format!("device {index}"), &error))?,
            );
            workers.commands.push(commands);
            readiness.push(is_ready);
        }
        Pending(readiness).wait()?;
        Ok(workers)
    }

    /// Fails if a device has failed in this job or an earlier one.
    pub fn check(&self, job: u64) -> Result<()> {
        self.bus.check(job)
    }

    /// Returns whether this process drives that device.
    pub fn has(&self, device: usize) -> bool {
        self.bus.is_local(device)
    }

    pub fn has_a_gpu(&self) -> bool {
        let mut devices = self.bus.devices.iter().enumerate();
        devices.any(|(device, location)| self.has(device) && location.memory.is_cuda())
    }

    /// Queues on each worker a command that `make` returns. Workers run commands in order.
    pub fn ask<T, F>(&self, mut make: impl FnMut() -> F) -> Pending<T>
    where
        T: Send + 'static,
        F: FnOnce(&mut Worker) -> Result<T> + Send + 'static,
    {
        let queue = |commands: &Sender<Command>| {
            let ((reply, answer), command) = (bounded(1), make());
            let command = move |worker: &mut Worker| drop(reply.send(catching(|| command(worker))));
            // If the worker has gone, the answer never comes, and `wait` says so.
            let _ = commands.send(Box::new(command));
            answer
        };
        Pending(self.commands.iter().map(queue).collect())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.bus.raise_here(0, Error::Failed("the pipeline was dropped".to_owned()));
        self.commands.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl<T> Pending<T> {
    /// Waits for the answers, and returns them in device order, or the first error.
    pub fn wait(self) -> Result<Vec<T>> {
        let gone = |_| Err(Error::Failed("a device's thread has ended".to_owned()));
        let answers: Vec<_> =
            self.0.iter().map(|answer| answer.recv().unwrap_or_else(gone)).collect();
        answers.into_iter().collect()
    }
}
