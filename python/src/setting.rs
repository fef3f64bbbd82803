//! What Python plans, tunes and fits, and what it starts an engine from.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use baton_runtime::{Batch, Gpu, Optimizer};
use baton_trainer::config::parse_bytes;
use baton_trainer::{
    Accelerator, Example, Job, Outcome, Session, TrainOptions, TuneOptions, Workload, bad_input,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::Value;

use crate::exceptions::{detached, in_python};
use crate::handover::{self, Layout};
use crate::network::Network;
use crate::program::Handle;
use crate::recipe::{Fit, FitOptions, Source};
use crate::{feed, optimizer, ranks};

#[derive(Deserialize)]
struct Machine {
    on_gpus: bool,
    devices: Option<String>,
    replicas: std::num::NonZeroU16,
    threads: Option<std::num::NonZeroU16>,
    /// A plan that is made for no pipeline is one process's own affair.
    is_alone: bool,
    /// It may be for cards of this name and size, which are not here.
    gpu: Option<String>,
    gpu_memory: Option<String>,
}

/// A setting has all that decides how a model runs: its layers, its config, its machine, and the shapes
/// of its work.
#[pyclass(frozen)]
pub struct Setting {
    pub network: Arc<Network>,
    pub optimizer: Optimizer,
    pub session: Session,
    document: Value,
    examples: Mutex<Vec<Examples>>,
}

struct Examples {
    graph: String,
    micro_batches: usize,
    largest: Batch,
    typical: Batch,
}

#[pymethods]
impl Setting {
    #[new]
    fn new(
        py: Python,
        network: &str,
        programs: Vec<PyRef<Handle>>,
        config: &str,
        machine: &str,
        optimizer: &str,
    ) -> PyResult<Self> {
        let programs = programs.iter().map(|program| program.0.clone()).collect();
        detached(py, || {
            let mut network: Network = serde_json::from_str(network)?;
            network.programs = programs;
            let (given, mut session) =
                (serde_json::from_str::<Machine>(machine)?, Session::default());
            if !given.is_alone {
                session.ranks = ranks::launched()?;
            }
            let devices = given.devices.map(|text| text.parse()).transpose();
            let machine = &mut session.machine;
            machine.devices = devices.map_err(|fault| bad_input!("devices: {fault}"))?;
            machine.accelerator = match given.on_gpus {
                _ if given.gpu.is_some() => Accelerator::Auto,
                true => Accelerator::Cuda,
                false => Accelerator::Cpu,
            };
            (machine.replicas, machine.threads) = (Some(given.replicas), given.threads);
            machine.gpu = given.gpu.as_deref().map(gpu_named).transpose()?;
            let bytes = given.gpu_memory.iter().map(|size| parse_bytes(size));
            machine.gpu_memory = bytes
                .collect::<Result<_, _>>()
                .map_err(|fault| bad_input!("gpu_memory: {fault}"))?;
            Ok(Self {
                network: network.into(),
                optimizer: serde_json::from_str::<optimizer::Description>(optimizer)?.optimizer(),
                session,
                document: serde_json::from_str(config)?,
                examples: Mutex::default(),
            })
        })
    }

    /// Takes the largest and a typical micro-batch of a graph's work. The training graph comes first.
    fn add_work(&self, py: Python, graph: String, layout: Layout, count: usize) -> PyResult<()> {
        detached(py, || {
            let [largest, typical] = take_examples(&layout)?;
            self.examples.lock().push(Examples { graph, micro_batches: count, largest, typical });
            Ok(())
        })
    }

    fn plan(&self, py: Python) -> PyResult<(String, String)> {
        detached(py, || {
            self.with_job(None, |job| baton_trainer::plan(&job, &Default::default())).map(parts)
        })
    }

    /// Writes the tuned config to `out`.
    fn tune(&self, py: Python, out: PathBuf) -> PyResult<(String, String)> {
        let mut options = TuneOptions::default();
        options.same_bits = true;
        let tune = |job| baton_trainer::tune(&job, &out, options);
        detached(py, || self.with_job(None, tune).map(parts))
    }

    fn fit(&self, py: Python, options: &str, feed: Py<PyAny>) -> PyResult<(String, String)> {
        let live_log = feed::live_log(feed.clone_ref(py));
        detached(py, || {
            let options: FitOptions = serde_json::from_str(options)?;
            let mut train = TrainOptions::default();
            (train.out, train.resume) = (Some(options.out.clone()), options.resume);
            train.max_updates = options.max_updates;
            let fit = Some(Fit { options, feed });
            let run = || self.with_job(fit, |job| baton_trainer::train(job, &train));
            TrainOptions::with_live_log(live_log, run).map(parts)
        })
    }

    /// Has `fit` stop with a checkpoint.
    fn request_stop(&self) {
        self.session.request_stop();
    }
}

impl Setting {
    /// Runs `body` on the setting's job.
    pub fn job<T>(&self, body: impl FnOnce(Job) -> Result<T>) -> Result<T> {
        self.with_job(None, body)
    }

    fn with_job<T>(&self, fit: Option<Fit>, body: impl FnOnce(Job) -> Result<T>) -> Result<T> {
        let work = self.examples.lock().iter().map(Examples::workload).collect();
        let (network, optimizer) = (self.network.clone(), self.optimizer.clone());
        Source { network, optimizer, work, fit }.with_job(&self.session, &self.document, body)
    }
}

fn gpu_named(name: &str) -> Result<Gpu> {
    let known = Vec::from_iter(Gpu::ALL.iter().map(|gpu| gpu.name)).join(", ");
    Gpu::named(name).ok_or_else(|| bad_input!("`gpu` is one of {known}, not {name:?}"))
}

pub fn take_examples(layout: &Layout) -> Result<[Batch; 2]> {
    handover::take_batches(layout)?.try_into().map_err(|_| anyhow!("two examples are needed"))
}

pub fn parts(Outcome { json, text }: Outcome) -> (String, String) {
    (in_python(&text), json.to_string())
}

impl Examples {
    fn workload(&self) -> Workload {
        let (largest, typical) = (self.largest.clone(), self.typical.clone());
        let (size, bytes) = ([self.micro_batches, largest.rows()], largest.bytes());
        Workload::new(&self.graph, size, bytes, move |example| match example {
            Example::Largest => Ok(largest.clone()),
            Example::Typical(_) => Ok(typical.clone()),
        })
    }
}
