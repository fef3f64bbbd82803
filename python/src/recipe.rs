//! Makes a trainer's job of a captured model, so that it is placed, planned, tuned and trained as any
//! other is.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use baton_runtime::{Batch, Gpu, Model, Optimizer, Pipeline, TensorFile, UpdateReport};
use baton_stages::weights::Unread;
use baton_trainer::config::{Curve, RateSchedule, TrainerConfig, parse_bytes};
use baton_trainer::{
    Accelerator, ConfigInput, DataSummary, Epoch, Example, Inputs, Job, JobLoader, Outcome,
    ParsedConfig, Phase, Recipe, Session, Task, TaskSpec, TrainOptions, TuneOptions, Updates,
    Validation, Workload, bad_input,
};
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use tch::Kind;

use crate::handover::{self, Layout};
use crate::host::{self, detached};
use crate::network::{EVALUATE, Network, TRAIN};
use crate::program::Handle;
use crate::{feed, optimizer};

const RECIPE: Recipe = Recipe::new("a PyTorch model", &["pytorch"], read, |job, _| {
    let (work, run) = CURRENT.with_borrow(Clone::clone).expect("a setting has loaded the job");
    Ok(Box::new(Captured { job, work, run }))
});

type Current = (Rc<Vec<Workload>>, Rc<Source>);

thread_local! {
    /// A recipe is plain functions, and finds here what no config can hold.
    static CURRENT: RefCell<Option<Current>> = const { RefCell::new(None) };
}

struct Source {
    network: Arc<Network>,
    optimizer: Optimizer,
    fit: Option<Fit>,
}

/// This is what `fit` adds to a setting.
struct Fit {
    options: FitOptions,
    /// This object has the methods of `_Feed` in `baton/_fit.py`.
    feed: Py<PyAny>,
}

#[derive(Deserialize)]
struct FitOptions {
    out: PathBuf,
    resume: bool,
    epochs: u64,
    max_updates: Option<u64>,
    updates_per_epoch: usize,
    /// Each update has its learning rate.
    rates: Vec<f64>,
}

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
                session.ranks = host::ranks()?;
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
        detached(py, || {
            let options: FitOptions = serde_json::from_str(options)?;
            let mut train = TrainOptions::default();
            (train.out, train.resume) = (Some(options.out.clone()), options.resume);
            train.max_updates = options.max_updates;
            let fit = Some(Fit { options, feed });
            self.with_job(fit, |job| baton_trainer::train(job, &train)).map(parts)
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
        let source =
            Source { network: self.network.clone(), optimizer: self.optimizer.clone(), fit };
        let outer = CURRENT.replace(Some((Rc::new(work), Rc::new(source))));
        let loader = JobLoader::new(&self.session, &[RECIPE]);
        let job = loader.load_document(self.document.clone(), Path::new("baton.Pipeline"));
        let result = job.and_then(body);
        CURRENT.set(outer);
        result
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
    (host::in_python(&text), json.to_string())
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

fn read(ConfigInput { root, .. }: ConfigInput) -> Result<ParsedConfig, String> {
    // The block tells a resume what has changed.
    root.value("pytorch");
    let trainer = TrainerConfig::read(&root.section("trainer"), &["validation@loss".to_owned()]);
    let mut parsed = ParsedConfig::new(trainer);
    let kinds = [("f32", Kind::Float), ("bf16", Kind::BFloat16), ("f16", Kind::Half)];
    parsed.precision = root.choice("precision", &kinds).unwrap_or(Kind::Float);
    Ok(parsed)
}

struct Captured<'a> {
    job: &'a Job,
    work: Rc<Vec<Workload>>,
    run: Rc<Source>,
}

impl Captured<'_> {
    fn fit(&self) -> Result<&Fit> {
        self.run.fit.as_ref().ok_or_else(|| anyhow!("only `fit` has data"))
    }

    fn call(&self, method: &str, arguments: Value) -> Result<Py<PyAny>> {
        let feed = &self.fit()?.feed;
        Ok(Python::attach(|py| feed.call_method1(py, method, (arguments.to_string(),)))?)
    }

    /// Every batch of the loader counts as this many of the epoch's positions.
    fn positions(&self) -> usize {
        self.work[0].samples()
    }
}

impl Task for Captured<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let options = self.run.fit.as_ref().map(|fit| &fit.options);
        let rates = options.map_or(Curve::Constant, |it| Curve::Table(it.rates[..].into()));
        let (update, optimizer) = (self.work[0].clone(), self.run.optimizer.clone());
        debug_assert_eq!(update.graph, TRAIN);
        let mut phase = Phase::new(update, optimizer, RateSchedule::new(1.0, rates));
        if let Some(options) = options {
            phase.epochs = options.epochs;
            phase.epoch_samples = Some(options.updates_per_epoch * self.positions());
        }
        let mut spec = TaskSpec::new(self.run.network.model()?, vec![phase]);
        spec.inference = self.work[1..].to_vec();
        Ok(spec)
    }

    fn updates(&self, epoch: Epoch, from: usize, _: &Pipeline) -> Result<Updates<'_>> {
        let positions = self.positions();
        let iterator = self.call("epoch", json!([epoch.number, from / positions]))?;
        let inputs = feed::batches(iterator).map(move |item| {
            let mut inputs = Inputs::new(item?.0);
            inputs.positions = positions;
            Ok(inputs)
        });
        Ok(Updates::new(self.fit()?.options.updates_per_epoch * positions, inputs))
    }

    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        if self.work.iter().all(|work| work.graph != EVALUATE) {
            return Ok(None);
        }
        let (iterator, pause) =
            (self.call("validation", Value::Null)?, || self.job.session.check_for_stop());
        let (loss, rows) = feed::mean_loss(pipeline, iterator, pause)?;
        self.call("validated", json!([pipeline.progress().updates(), loss]))?;
        Ok(Some(Validation::new(json!({"validation": {"loss": loss}}), rows)))
    }

    fn data(&self) -> Result<DataSummary> {
        let mut data = DataSummary::default();
        data.sizes.push(("batches in an epoch".to_owned(), self.fit()?.options.updates_per_epoch));
        Ok(data)
    }

    fn find_weights(&self, model: &Model, _: Option<&TensorFile>) -> Result<Unread> {
        let feed = &self.fit()?.feed;
        Ok(feed::weights(model, &Arc::new(Python::attach(|py| feed.getattr(py, "read"))?)))
    }

    fn observe(&self, report: &UpdateReport) -> Result<()> {
        self.call("updated", feed::report(report)).map(drop)
    }
}
