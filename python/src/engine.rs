//! A running pipeline, as Python holds it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, anyhow};
use baton_runtime::{Checkpoint, Optimizer, Options, Pipeline, Profiler, ShardedSnapshot};
use baton_trainer::error::OrBadInput;
use baton_trainer::setup::{Purpose, Setup};
use baton_trainer::{Ranks, Use, bad_input, run_folder};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde_json::{Value, json};

use crate::exceptions::detached;
use crate::feed;
use crate::handover::{self, Layout};
use crate::network::TRAIN;
use crate::setting::{Setting, parts, take_examples};

#[pyclass(frozen)]
pub struct Engine {
    /// This is `None` once the engine is closed.
    running: Mutex<Option<Running>>,
    ranks: Ranks,
    /// The devices' threads are in this process, and not in one that is forked from it.
    process: u32,
    /// This has the plan's text and its JSON.
    #[pyo3(get)]
    plan: (String, String),
}

struct Running {
    pipeline: Pipeline,
    model: Arc<baton_runtime::Model>,
    optimizer: Optimizer,
    device: tch::Device,
    options: Options,
}

#[pymethods]
impl Engine {
    /// Measures and places the layers, and starts the devices. `read` puts the weight of the name that
    /// it is given. Without it all are zero, for a checkpoint to replace.
    #[new]
    fn new(py: Python, setting: &Setting, read: Option<Py<PyAny>>) -> PyResult<Self> {
        let start = |job: baton_trainer::Job| {
            job.join_ranks(json!({"the command": "baton.Pipeline"}))?;
            let mut setup = Setup::of_spec(&job, job.open(Use::Plan)?.spec()?, Purpose::Run)?;
            let plans = setup.checked_plans()?;
            let plan = parts(baton_trainer::describe(&setup, &plans)?);
            let weights = read.map(|read| feed::weights(&setup.model, &Arc::new(read)));
            let running = Running {
                pipeline: setup.pipeline_with(weights.unwrap_or_default())?,
                optimizer: setting.optimizer.clone(),
                device: setup.split.devices[0],
                options: setup.options,
                model: setup.model,
            };
            let (ranks, process) = (job.session.ranks.clone(), std::process::id());
            Ok(Self { running: Mutex::new(Some(running)), ranks, process, plan })
        };
        detached(py, || setting.job(start))
    }

    /// Takes the further graphs of a setting's network.
    fn extend(&self, py: Python, setting: &Setting) -> PyResult<()> {
        self.with(py, |running| {
            let model = Arc::new(setting.network.model()?);
            running.pipeline.extend_model(model.clone())?;
            running.model = model;
            Ok(())
        })
    }

    /// Takes the largest and a typical micro-batch of a graph's work, and plans for those too.
    fn measure(&self, py: Python, graph: &str, layout: Layout, count: usize) -> PyResult<()> {
        self.with(py, |Running { pipeline, model, device, options, .. }| {
            let (examples, profiler) =
                (take_examples(&layout)?, Profiler::new(*device, options.clone()));
            let measure = || Ok(profiler.measure(model, graph, examples, count)?);
            pipeline.raise_costs(self.ranks.on_leader("the layers' costs", measure)?);
            Ok(())
        })
    }

    fn step(&self, py: Python, layout: Layout, rate: f64) -> PyResult<String> {
        self.with(py, |Running { pipeline, optimizer, .. }| {
            optimizer.learning_rate = Arc::new(move |_| rate);
            let (update, mut report) = ([handover::take_batches(&layout)], Value::Null);
            pipeline.train(TRAIN, optimizer, update, |ended| report = feed::report(&ended))?;
            Ok(report.to_string())
        })
    }

    /// Puts these outputs of one micro-batch after another.
    fn forward(&self, py: Python, graph: &str, layout: Layout, names: Vec<String>) -> PyResult<()> {
        self.with(py, |running| {
            let batches = running.pipeline.forward(graph, &handover::take_batches(&layout)?)?;
            let all = batches.iter().flat_map(|it| names.iter().filter_map(|name| it.field(name)));
            handover::put(all.map(tch::Tensor::shallow_clone))
        })
    }

    fn has_failed(&self) -> bool {
        let running = self.running.try_lock();
        running.is_some_and(|it| it.as_ref().is_some_and(|it| it.pipeline.has_failed()))
    }

    fn updates(&self, py: Python) -> PyResult<u64> {
        self.with(py, |running| Ok(running.pipeline.progress().updates()))
    }

    /// Returns each logical device's measured peak in this process, and its predicted one.
    fn memory(&self, py: Python) -> PyResult<(Vec<u64>, Vec<u64>)> {
        self.with(py, |it| Ok((it.pipeline.peak_bytes().to_vec(), it.pipeline.predicted_bytes())))
    }

    /// Puts a copy of the weight, or nothing if only other ranks hold it.
    fn weight(&self, py: Python, name: &str) -> PyResult<()> {
        self.with(py, |running| handover::put(running.pipeline.held_weight(name)?))
    }

    fn holds(&self, py: Python, name: &str) -> PyResult<bool> {
        self.with(py, |running| Ok(running.pipeline.needs_weight(name)?))
    }

    /// Puts copies of all weights, or of all gradients, and returns their names. Rank 0 gets them.
    fn gather(&self, py: Python, gradients: bool) -> PyResult<Vec<String>> {
        self.with(py, |Running { pipeline, .. }| {
            let all = if gradients { pipeline.gradients()? } else { pipeline.weights()? };
            let (names, tensors): (_, Vec<_>) = all.into_iter().unzip();
            handover::put(tensors).map(|()| names)
        })
    }

    /// [`saved_notes`] gives the `notes` back.
    fn save(&self, py: Python, folder: PathBuf, notes: &str) -> PyResult<()> {
        self.with(py, |Running { pipeline, .. }| match self.ranks.is_alone() {
            true => Checkpoint::save(pipeline, &folder, &notes).or_bad_input(),
            false => ShardedSnapshot::take(pipeline, &notes)?.write(&folder).or_bad_input(),
        })
    }

    /// Restores a checkpoint, or the newest one of a run.
    fn restore(&self, py: Python, folder: PathBuf) -> PyResult<()> {
        self.with(py, |running| {
            let restored = open(&folder).and_then(|it| it.restore(&mut running.pipeline));
            self.ranks.agree("the checkpoint", restored.or_bad_input())
        })
    }

    #[getter]
    fn rank(&self) -> usize {
        self.ranks.rank()
    }

    #[getter]
    fn is_alone(&self) -> bool {
        self.ranks.is_alone()
    }

    /// Returns every rank's text. If any has a `failure`, all fail.
    fn exchange(&self, py: Python, text: String, failure: Option<String>) -> PyResult<Vec<String>> {
        let own = failure.map_or(Ok(text), |failure| Err(anyhow!(failure)));
        detached(py, || self.ranks.gather("what Python has", own))
    }

    /// Returns the mean loss of the batches that `iterator` puts.
    fn evaluate(&self, py: Python, iterator: Py<PyAny>) -> PyResult<f64> {
        self.with(py, |it| Ok(feed::mean_loss(&mut it.pipeline, iterator, || Ok(()))?.0))
    }

    /// Stops the devices, and frees their memory.
    fn close(&self, py: Python) {
        match self.process == std::process::id() {
            true => py.detach(|| drop(self.running.lock().take())),
            false => std::mem::forget(self.running.try_lock().and_then(|mut it| it.take())),
        }
    }
}

impl Engine {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Running) -> Result<T> + Send,
    ) -> PyResult<T> {
        detached(py, || {
            if self.process != std::process::id() {
                return Err(bad_input!("a pipeline serves only the process that made it"));
            }
            let busy = || bad_input!("the pipeline is busy with another call");
            let mut running = self.running.try_lock().ok_or_else(busy)?;
            work(running.as_mut().ok_or_else(|| bad_input!("the pipeline is closed"))?)
        })
    }
}

/// Returns as JSON what was saved beside the tensors of a checkpoint, or of the newest one of a run. That
/// is null if it cannot be read, which a restore would report.
#[pyfunction]
pub fn saved_notes(py: Python, folder: PathBuf) -> PyResult<String> {
    let notes = || open(&folder).and_then(|checkpoint| checkpoint.caller_state::<Value>());
    detached(py, || Ok(notes().unwrap_or_default().to_string()))
}

fn open(folder: &Path) -> baton_runtime::Result<Checkpoint> {
    let newest = run_folder::newest(folder).ok().flatten();
    run_folder::open_checkpoint(newest.as_deref().unwrap_or(folder))
}

/// A device's thread may need the GIL to end.
impl Drop for Engine {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py));
    }
}
