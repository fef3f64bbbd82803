//! The threads that drive the physical devices.

use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use baton_torch_ext::memory::Account;
use crossbeam_channel::{Receiver, Sender, bounded, unbounded};
use tch::Device;

use super::link::{Failure, Link, connect};
use super::panics::catching;
use super::run::{Job, JobResult, Run};
use super::store::Store;
use crate::{Error, LayerId, Model, Options, Progress, Result, Split};

/// All that one physical device owns. It is made on its thread and never leaves it.
pub struct Worker {
    pub index: usize,
    pub device: Device,
    pub model: Arc<Model>,
    pub options: Options,
    pub started: Instant,
    pub store: Store,
    pub link: Link,
    pub progress: Progress,
    /// The temporary memory of each logical device.
    pub accounts: Vec<Account>,
}

impl Worker {
    pub fn name(&self) -> String {
        match self.device {
            Device::Cuda(index) => format!("GPU {index}"),
            _ => format!("CPU device {}", self.index),
        }
    }

    /// Waits until the device has done what it was given.
    pub fn synchronize(&self) {
        if let Device::Cuda(index) = self.device {
            tch::Cuda::synchronize(index as i64);
        }
    }

    pub fn run(&mut self, job: &Job) -> Result<JobResult> {
        self.link.begin(job.number);
        catching(|| Run::execute(self, job)).map_err(|error| self.link.fail(error))
    }
}

type Command = Box<dyn FnOnce(&mut Worker) + Send>;

/// The host's end of the workers. Dropping it stops and joins them, even in mid-update.
pub struct Workers {
    commands: Vec<Sender<Command>>,
    threads: Vec<JoinHandle<()>>,
    failure: Arc<Failure>,
}

/// One answer to come from each worker.
pub struct Pending<T>(Vec<Receiver<Result<T>>>);

impl Workers {
    /// Returns once every worker has made its parameters.
    pub fn spawn(model: &Arc<Model>, split: &Split, options: &Options) -> Result<Self> {
        let folding = split.folding(model)?;
        let count = folding.iter().max().map_or(1, |highest| highest + 1);
        let (links, failure) = connect(&split.devices[..count], split.queue_depth);
        let accounts: Vec<_> =
            folding.iter().map(|&physical| Account::new(split.devices[physical])).collect();
        let mut workers = Self { commands: Vec::new(), threads: Vec::new(), failure };
        let (started, mut readiness) = (Instant::now(), Vec::new());
        for (index, link) in links.into_iter().enumerate() {
            let (model, options, device) = (model.clone(), options.clone(), split.devices[index]);
            let (placement, folding) = (split.placement.clone(), folding.clone());
            let (commands, inbox) = unbounded::<Command>();
            let (ready, is_ready) = bounded(1);
            let accounts = accounts.clone();
            let serve = move || {
                baton_torch_ext::device::set_kernel_threads(options.threads);
                let here = |layer: LayerId| folding[placement.of(layer)] == index;
                let store =
                    match Store::new(model.clone(), here, device, options.compute, options.seed) {
                        Ok(store) => store,
                        Err(error) => return drop(ready.send(Err(error))),
                    };
                let progress = Progress::default();
                let mut worker = Worker {
                    index,
                    device,
                    model,
                    options,
                    started,
                    store,
                    link,
                    progress,
                    accounts,
                };
                let _ = ready.send(Ok(()));
                inbox.into_iter().for_each(|command| command(&mut worker));
            };
            let thread = thread::Builder::new().name(format!("device-{index}")).spawn(serve);
            workers
                .threads
                .push(thread.map_err(|error| Error::Failed(format!("no thread: {error}")))?);
            workers.commands.push(commands);
            readiness.push(is_ready);
        }
        Pending(readiness).wait()?;
        Ok(workers)
    }

    /// Fails if a device has failed in this job or an earlier one.
    pub fn check(&self, job: u64) -> Result<()> {
        self.failure.check(job)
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
        self.failure.raise(0, Error::Failed("the pipeline was dropped".to_owned()));
        self.commands.clear();
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

impl<T> Pending<T> {
    /// The answers in device order, or the first error.
    pub fn wait(self) -> Result<Vec<T>> {
        let gone = |_| Err(Error::Failed("a device's thread has ended".to_owned()));
        let answers: Vec<_> =
            self.0.iter().map(|answer| answer.recv().unwrap_or_else(gone)).collect();
        answers.into_iter().collect()
    }
}
