//! Makes a trainer's job of a captured model, so that it is placed, planned, tuned and trained as any
//! other is.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use baton_runtime::{Model, Optimizer, Pipeline, TensorFile, UpdateReport};
use baton_stages::weights::Unread;
use baton_trainer::config::{Curve, RateSchedule, TrainerConfig};
use baton_trainer::{
    ConfigInput, DataSummary, Epoch, Inputs, Job, JobLoader, ParsedConfig, Phase, Recipe, Session,
    Task, TaskSpec, Updates, Validation, Workload,
};
use pyo3::prelude::*;
use serde::Deserialize;
use serde_json::{Value, json};
use tch::Kind;

use crate::feed;
use crate::network::{EVALUATE, Network, TRAIN};

const RECIPE: Recipe = Recipe::new("a PyTorch model", &["pytorch"], read, |job, _| {
    let run = CURRENT.with_borrow(Clone::clone).expect("a source has loaded the job");
    Ok(Box::new(Captured { job, run }))
});

thread_local! {
    /// A recipe is plain functions, and finds here what no config can hold.
    static CURRENT: RefCell<Option<Rc<Source>>> = const { RefCell::new(None) };
}

pub struct Source {
    pub network: Arc<Network>,
    pub optimizer: Optimizer,
    /// The training graph's comes first.
    pub work: Vec<Workload>,
    pub fit: Option<Fit>,
}

/// This is what `fit` adds to a setting.
pub struct Fit {
    pub options: FitOptions,
    /// This object has the methods of `_Feed` in `baton/_fit.py`.
    pub feed: Py<PyAny>,
}

#[derive(Deserialize)]
pub struct FitOptions {
    pub out: PathBuf,
    pub resume: bool,
    epochs: u64,
    pub max_updates: Option<u64>,
    updates_per_epoch: usize,
    /// Each update has its learning rate.
    rates: Vec<f64>,
}

impl Source {
    /// Runs `body` on the job that has this config.
    pub fn with_job<T>(
        self,
        session: &Session,
        config: &Value,
        body: impl FnOnce(Job) -> Result<T>,
    ) -> Result<T> {
        let outer = CURRENT.replace(Some(Rc::new(self)));
        let loader = JobLoader::new(session, &[RECIPE]);
        let job = loader.load_document(config.clone(), Path::new("baton.Pipeline"));
        let result = job.and_then(body);
        CURRENT.set(outer);
        result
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
        self.run.work[0].samples()
    }
}

impl Task for Captured<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let options = self.run.fit.as_ref().map(|fit| &fit.options);
        let rates = options.map_or(Curve::Constant, |it| Curve::Table(it.rates[..].into()));
        let (update, optimizer) = (self.run.work[0].clone(), self.run.optimizer.clone());
        debug_assert_eq!(update.graph, TRAIN);
        let mut phase = Phase::new(update, optimizer, RateSchedule::new(1.0, rates));
        if let Some(options) = options {
            phase.epochs = options.epochs;
            phase.epoch_samples = Some(options.updates_per_epoch * self.positions());
        }
        let mut spec = TaskSpec::new(self.run.network.model()?, vec![phase]);
        spec.inference = self.run.work[1..].to_vec();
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
        if self.run.work.iter().all(|work| work.graph != EVALUATE) {
            return Ok(None);
        }
        let (iterator, pause) =
            (self.call("validation", Value::Null)?, || self.job.session.check_for_stop());
        let (loss, rows) = feed::mean_loss(pipeline, iterator, pause)?;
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
