//! The host's view of a model that is spread over devices.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tch::{Device, Kind, Tensor};

use crate::execute::{Job, JobResult, Pending, Slot, Workers};
use crate::model::Loss;
use crate::{Batch, Error, Model, Optimizer, Plan, Progress, Result, Span, Split};

/// How layers compute. The first three change the result, which nothing in a [`Split`] does.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// Sets the first weights and the dropout masks.
    pub seed: u64,
    /// The dtype of matrix products: `Float`, `Half` or `BFloat16`. Weights stay in f32.
    pub compute: Kind,
    /// Threads for each CPU device's kernels. It sets the order of some sums.
    pub threads: usize,
    /// Whether a layer output that is not finite ends the run.
    pub check_finite: bool,
    /// Whether each [`UpdateReport`] has a timeline. A GPU then waits after every action.
    pub trace: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self { seed: 0, compute: Kind::Float, threads: 1, check_finite: false, trace: false }
    }
}

impl Options {
    /// Checks the options, and loads what the devices need.
    pub(crate) fn prepare(&self, devices: &[Device]) -> Result<()> {
        if !matches!(self.compute, Kind::Float | Kind::Half | Kind::BFloat16) {
            return Err(Error::Invalid(format!("layers cannot compute in {:?}", self.compute)));
        }
        if self.threads == 0 {
            return Err(Error::Invalid("a device needs at least one thread".to_owned()));
        }
        if devices.iter().any(|device| device.is_cuda()) {
            let unusable = |reason| Error::Invalid(format!("CUDA cannot be loaded: {reason}"));
            baton_torch_ext::device::load_cuda().map_err(unusable)?;
        }
        Ok(())
    }
}

/// What one update did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct UpdateReport {
    /// Its number, from 1.
    pub update: u64,
    /// The samples in it.
    pub rows: usize,
    /// The loss before the step, unscaled.
    pub loss: f64,
    /// The learning rate of its step.
    pub learning_rate: f64,
    /// The global norm of the unscaled gradients, before clipping.
    pub gradient_norm: f64,
    /// The factor on the loss in its backward pass.
    pub loss_scale: f64,
    /// Whether the gradients were not finite, so that no device stepped.
    pub skipped: bool,
    /// The devices' actions, if [`Options::trace`] is on.
    pub timeline: Vec<Span>,
}

/// A model with its weights, spread over devices that each have a thread.
///
/// After a device has failed, the weights of the last whole update can still be read and saved,
/// and all else returns that failure.
pub struct Pipeline {
    workers: Workers,
    pub(crate) model: Arc<Model>,
    split: Split,
    plans: HashMap<(String, usize, usize), Arc<Plan>>,
    jobs: u64,
    peak_bytes: Vec<u64>,
    progress: Progress,
}

impl Pipeline {
    /// Creates each parameter on the devices that use it.
    pub fn new(model: impl Into<Arc<Model>>, split: Split, options: &Options) -> Result<Self> {
        options.prepare(&split.devices)?;
        let model = model.into();
        let peak_bytes = vec![0; split.placement.device_count()];
        let workers = Workers::spawn(&model, &split, options)?;
        Ok(Self {
            workers,
            model,
            split,
            plans: HashMap::new(),
            jobs: 0,
            peak_bytes,
            progress: Progress::default(),
        })
    }

    /// Runs one update for each list of micro-batches, and reports each as it ends.
    ///
    /// The devices go from one update to the next without the host, which stays one input ahead.
    /// If an input is an error, the updates before it are finished and reported first.
    pub fn train<E: From<Error>>(
        &mut self,
        graph: &str,
        optimizer: &Optimizer,
        updates: impl IntoIterator<Item = Result<Vec<Batch>, E>>,
        mut report: impl FnMut(UpdateReport),
    ) -> Result<(), E> {
        let mut updates = updates.into_iter();
        let mut running = None;
        loop {
            let next = updates.next().map(|batches| -> Result<_, E> {
                let batches = batches?;
                let rows = batches.iter().map(Batch::rows).sum::<usize>();
                Ok((self.submit(graph, Some(optimizer), &batches)?, rows))
            });
            if let Some((pending, rows)) = running.take() {
                report(self.finish_update(pending, rows)?);
            }
            match next {
                Some(submitted) => running = Some(submitted?),
                None => return Ok(()),
            }
        }
    }

    /// Runs a graph forward, without dropout. Returns each micro-batch's outputs, on the CPU.
    pub fn forward(&mut self, graph: &str, micro_batches: &[Batch]) -> Result<Vec<Batch>> {
        let mut outputs: Vec<_> =
            micro_batches.iter().map(|batch| Batch::new(batch.rows())).collect();
        let pending = self.submit(graph, None, micro_batches)?;
        let results = self.wait(pending)?;
        for (index, name, output) in results.into_iter().flat_map(|result| result.outputs) {
            outputs[index].insert(&name, output.f_to_device(Device::Cpu)?);
        }
        Ok(outputs)
    }

    /// How far training has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Per logical device, the most temporary memory that it has had, by the allocator's count.
    pub fn peak_bytes(&self) -> &[u64] {
        &self.peak_bytes
    }

    /// Per logical device, the most temporary memory in the plan of anything that has run.
    pub fn predicted_bytes(&self) -> Vec<u64> {
        let most = |device: usize| {
            self.plans.values().map(|plan| plan.peak_bytes()[device]).max().unwrap_or(0)
        };
        (0..self.peak_bytes.len()).map(most).collect()
    }

    /// A copy of every weight, on the CPU.
    pub fn weights(&self) -> Result<BTreeMap<String, Tensor>> {
        self.copies(Slot::Weight)
    }

    /// A copy of the gradients that the last update stepped with, unscaled and clipped. Those of
    /// a skipped update are neither.
    pub fn gradients(&self) -> Result<BTreeMap<String, Tensor>> {
        self.workers.check(self.jobs)?;
        self.copies(Slot::Gradient)
    }

    /// Replaces one weight, on every device that holds it. `value` may have any float dtype.
    pub fn set_weight(&mut self, name: &str, value: &Tensor) -> Result<()> {
        self.write(name, Slot::Weight, value)
    }

    pub(crate) fn write(&mut self, name: &str, slot: Slot, value: &Tensor) -> Result<()> {
        self.workers.check(self.jobs)?;
        let parameter = self.model.parameter_of_shape(name, &value.size())?;
        let written = self.workers.ask(|| {
            let value = value.detach();
            move |worker| worker.store.write(parameter, slot, &value)
        });
        written.wait().map(drop)
    }

    /// The tensors share their data with the devices, so they hold until the next update only.
    pub(crate) fn read(&self, slot: Slot) -> Result<BTreeMap<String, Tensor>> {
        let tensors = self.workers.ask(|| move |worker| Ok(worker.store.read(slot))).wait()?;
        let named = tensors.into_iter().flatten();
        Ok(named.map(|(id, tensor)| (self.model.parameters[id.0].name.clone(), tensor)).collect())
    }

    pub(crate) fn set_progress(&mut self, progress: &Progress) -> Result<()> {
        self.progress = progress.clone();
        let set = self.workers.ask(|| {
            let progress = progress.clone();
            move |worker| {
                worker.progress = progress;
                Ok(())
            }
        });
        set.wait().map(drop)
    }

    fn copies(&self, slot: Slot) -> Result<BTreeMap<String, Tensor>> {
        let copy = |(name, tensor): (String, Tensor)| {
            Ok((name, tensor.f_to_device_(Device::Cpu, Kind::Float, false, true)?))
        };
        self.read(slot)?.into_iter().map(copy).collect()
    }

    fn submit(
        &mut self,
        name: &str,
        optimizer: Option<&Optimizer>,
        batches: &[Batch],
    ) -> Result<Pending<JobResult>> {
        let graph = self.model.wiring(name)?;
        let term_weights = match (&graph.loss, optimizer) {
            (Some(Loss::Summed(denominators)), Some(_)) => denominators
                .iter()
                .map(|count| batches.iter().map(count).sum::<f64>())
                .map(|total| if total == 0.0 { 0.0 } else { 1.0 / total })
                .collect(),
            (Some(Loss::WholeBatch), Some(_)) => vec![1.0],
            (None, None) => Vec::new(),
            (None, _) => {
                return Err(Error::Invalid(format!("graph `{name}` has no loss to train")));
            }
            (_, None) => return Err(Error::Invalid(format!("graph `{name}` has no outputs"))),
        };
        let batches = batches
            .iter()
            .map(|batch| batch.with_only(&graph.fields))
            .collect::<Result<Vec<_>>>()?;
        let rows = batches.iter().map(Batch::rows).max().unwrap_or(0);
        let key = (name.to_owned(), batches.len(), rows);
        if !self.plans.contains_key(&key) {
            let plan = Plan::new(&self.model, &self.split, name, batches.len(), rows)?;
            self.plans.insert(key.clone(), Arc::new(plan));
        }
        self.jobs += 1;
        Ok(self.workers.ask(|| {
            let job = Job {
                number: self.jobs,
                plan: self.plans[&key].clone(),
                batches: batches.clone(),
                optimizer: optimizer.cloned(),
                term_weights: term_weights.clone(),
            };
            move |worker| worker.run(&job)
        }))
    }

    fn wait(&mut self, pending: Pending<JobResult>) -> Result<Vec<JobResult>> {
        let results = pending.wait()?;
        for (device, &bytes) in
            results.iter().flat_map(|result| result.peak_bytes.iter().enumerate())
        {
            self.peak_bytes[device] = self.peak_bytes[device].max(bytes);
        }
        Ok(results)
    }

    fn finish_update(&mut self, pending: Pending<JobResult>, rows: usize) -> Result<UpdateReport> {
        let mut results = self.wait(pending)?;
        let (loss, outcome) = results[0].update.take().expect("every device has the outcome");
        self.progress = outcome.next;
        Ok(UpdateReport {
            update: self.progress.updates(),
            rows,
            loss,
            learning_rate: outcome.learning_rate,
            gradient_norm: outcome.gradient_norm,
            loss_scale: outcome.loss_scale,
            skipped: outcome.step.is_none(),
            timeline: results.into_iter().flat_map(|result| result.spans).collect(),
        })
    }
}
