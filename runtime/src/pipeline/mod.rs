//! The host's view of a model that is spread over devices.

mod changes;
mod parameters;

use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tch::Device;

use crate::execute::{Job, JobResult, Pending, Worker, Workers};
use crate::model::Loss;
use crate::process_group::Audience;
use crate::{
    Batch, Error, Model, Optimizer, Options, Plan, ProcessGroup, Progress, Result, Span, Split,
};

/// A report says what one update did.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct UpdateReport {
    /// This is the update's number, from 1.
    pub update: u64,
    /// This is the number of samples in the update.
    pub rows: usize,
    /// This is the loss before the step, unscaled.
    pub loss: f64,
    /// These are the loss's own parameters of one element before the step, such as a temperature, by name.
    pub loss_parameters: BTreeMap<String, f64>,
    /// This is the learning rate of the update's step.
    pub learning_rate: f64,
    /// This is the global norm of the unscaled gradients, before clipping.
    pub gradient_norm: f64,
    /// This is the factor on the loss in the update's backward pass.
    pub loss_scale: f64,
    /// This says whether the gradients were not finite, so that no device stepped.
    pub skipped: bool,
    /// This process's devices had nothing to do for this long, because the update's inputs were late.
    pub input_wait: Duration,
    /// These are the actions of this process's devices, in the [traced
    /// updates](Options::traced_updates).
    pub timeline: Vec<Span>,
}

/// A pipeline is a model with its weights, spread over devices that each have a thread.
///
/// After a device has failed, the weights of the last whole update can still be read and saved,
/// and all else returns that failure.
pub struct Pipeline {
    workers: Workers,
    pub(crate) group: ProcessGroup,
    pub(crate) model: Arc<Model>,
    split: Split,
    plans: HashMap<(String, usize, usize), Arc<Plan>>,
    jobs: u64,
    updates_to_trace: u64,
    peak_bytes: Vec<u64>,
    replayed_passes: u64,
    progress: Progress,
    /// This has, by name, the steps that the run took before a parameter began to train, if any.
    pub(crate) missed_steps: BTreeMap<String, u64>,
}

impl Pipeline {
    /// Creates a pipeline in this process alone, with each parameter on the devices that use it.
    pub fn new(model: impl Into<Arc<Model>>, split: Split, options: &Options) -> Result<Self> {
        let own_devices = split.devices.len();
        Self::in_group(model, split, options, &ProcessGroup::default(), own_devices)
    }

    /// Creates this process's part of a pipeline that spans a process group. It drives `own_devices` of
    /// the split's devices: those that follow the earlier ranks'. All else must be the same on every
    /// rank.
    ///
    /// Every rank then makes the same calls, and gets the same reports and outputs. Each gives
    /// every micro-batch, with what the loss's denominators count, but may leave out any other
    /// field that it never [reads](Self::reads).
    pub fn in_group(
        model: impl Into<Arc<Model>>,
        split: Split,
        options: &Options,
        group: &ProcessGroup,
        own_devices: usize,
    ) -> Result<Self> {
        let model = model.into();
        let ranks = ranks_of_devices(&model, &split, options, group, own_devices)?;
        let own = split.devices.iter().zip(&ranks).filter(|(_, rank)| **rank == group.rank());
        let own: Vec<_> = own.map(|(&device, _)| device).collect();
        let workers = check_graphs(&split, &own)
            .and_then(|()| options.prepare(&own))
            .and_then(|()| Workers::spawn(&model, &split, options, group, &ranks));
        // Also so that no vote comes before its receiver listens.
        let started =
            group.exchange("the start", workers.as_ref().map(drop).map_err(Error::clone))?;
        started.into_iter().collect::<Result<()>>()?;
        Ok(Self {
            workers: workers?,
            group: group.clone(),
            model,
            peak_bytes: vec![0; split.placement.device_count()],
            split,
            plans: HashMap::new(),
            jobs: 0,
            updates_to_trace: options.traced_updates,
            replayed_passes: 0,
            progress: Progress::default(),
            missed_steps: BTreeMap::new(),
        })
    }

    /// Returns, for each replica, whether this process reads that field in its micro-batches. Of a
    /// call's or an update's micro-batches, number `i` goes to replica `i % replicas`.
    pub fn reads(&self, graph: &str, field: &str) -> Result<Vec<bool>> {
        let layout = self.split.layout(&self.model, graph, self.split.replicas)?;
        let fields = |replica| layout.fields(replica, |device| self.workers.has(device));
        Ok((0..layout.replicas)
            .map(|replica| fields(replica).iter().any(|name| name == field))
            .collect())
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
            let mut idle_since = Instant::now();
            let (next, arrived) = (updates.next(), Instant::now());
            let next = next.map(|batches| -> Result<_, E> {
                let batches = batches?;
                let rows = batches.iter().map(Batch::rows).sum::<usize>();
                Ok((self.submit(graph, Some(optimizer), &batches)?, rows))
            });
            if let Some(((pending, rows), input_wait)) = running.take() {
                let results = self.wait(pending)?;
                idle_since =
                    results.iter().filter_map(|it| it.ended).fold(idle_since, Instant::max);
                report(self.finish_update(results, rows, input_wait));
            }
            match next {
                Some(submitted) => running = Some((submitted?, arrived - idle_since)),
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
        let own = results.into_iter().flat_map(|result| result.outputs);
        let own = own.map(|(index, name, output)| ((index, name), output)).collect();
        for ((index, name), output) in self.group.gather("the outputs", own, Audience::All)? {
            outputs[index].insert(&name, output.f_to_device(Device::Cpu)?);
        }
        Ok(outputs)
    }

    /// Drops all that layers have [kept](crate::Context::keep).
    pub fn forget(&mut self) -> Result<()> {
        let forget = || {
            |worker: &mut Worker| {
                worker.kept = Default::default();
                Ok(())
            }
        };
        self.workers.ask(forget).wait().map(drop)
    }

    /// Returns whether a device has failed.
    #[doc(hidden)]
    pub fn has_failed(&self) -> bool {
        self.workers.check(self.jobs).is_err()
    }

    /// Returns how far training has come.
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    /// Returns, per logical device, the most temporary memory that it has had, by the allocator's
    /// count. Only this process's devices count. The first peak over a budget is a warning through
    /// `tracing`.
    pub fn peak_bytes(&self) -> &[u64] {
        &self.peak_bytes
    }

    /// Returns, per logical device, the most temporary memory in the plan of anything that has run. The
    /// CUDA graphs of all the model's graphs stay beside that, as far as the budget allows.
    pub fn predicted_bytes(&self) -> Vec<u64> {
        let most = |device: usize| {
            let (mut plain, mut for_graphs) = (0, HashMap::new());
            for ((graph, ..), plan) in &self.plans {
                plain = plan.plain_peak_bytes()[device].max(plain);
                let wanted = for_graphs.entry(graph).or_insert(0);
                *wanted = plan.graph_room.wanted.get(device).map_or(0, |&it| it.max(*wanted));
            }
            self.budget(device).min(plain + for_graphs.values().sum::<u64>())
        };
        (0..self.peak_bytes.len()).map(most).collect()
    }

    /// Returns how many forward passes and halves of backward passes this process has run as a [CUDA
    /// graph](Split::cuda_graphs).
    pub fn replayed_passes(&self) -> u64 {
        self.replayed_passes
    }

    fn budget(&self, device: usize) -> u64 {
        self.split.budgets.as_ref().and_then(|all| all.get(device)).map_or(u64::MAX, |&it| it)
    }

    fn submit(
        &mut self,
        name: &str,
        optimizer: Option<&Optimizer>,
        batches: &[Batch],
    ) -> Result<Pending<JobResult>> {
        let graph = self.model.wiring(name)?;
        let term_weights = match (&graph.loss, optimizer) {
            (_, Some(Optimizer { momentum: Some(_), trust_ratio: Some(_), .. })) => {
                return Err(Error::Invalid("SGD has no trust ratio".to_owned()));
            }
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
        let rows = batches.iter().map(Batch::rows).max().unwrap_or(0);
        let key = (name.to_owned(), batches.len(), rows);
        if !self.plans.contains_key(&key) {
            let plan = Plan::new(&self.model, &self.split, name, batches.len(), rows)?;
            self.plans.insert(key.clone(), Arc::new(plan));
        }
        let layout = &self.plans[&key].layout;
        let fields = |replica| layout.fields(replica, |device| self.workers.has(device));
        let fields: Vec<_> = (0..layout.replicas).map(fields).collect();
        let only_read = batches
            .iter()
            .zip(fields.iter().cycle())
            .map(|(batch, fields)| batch.with_only(fields));
        let mut batches = only_read.collect::<Result<Vec<_>>>()?;
        if self.split.counts_launches() {
            batches =
                batches.into_iter().map(|batch| graph.padded(batch)).collect::<Result<_>>()?;
        }
        if self.workers.has_a_gpu() {
            batches.iter_mut().try_for_each(Batch::pin)?;
        }
        self.jobs += 1;
        let is_traced = optimizer.is_some() && self.updates_to_trace > 0;
        self.updates_to_trace -= u64::from(is_traced);
        let is_limited = self.split.cuda_graphs && self.split.budgets.is_some();
        let limits = is_limited.then(|| self.predicted_bytes());
        Ok(self.workers.ask(|| {
            let job = Job {
                number: self.jobs,
                plan: self.plans[&key].clone(),
                batches: batches.clone(),
                optimizer: optimizer.cloned(),
                term_weights: term_weights.clone(),
                is_traced,
                limits: limits.clone(),
            };
            move |worker| worker.run(&job)
        }))
    }

    fn wait(&mut self, pending: Pending<JobResult>) -> Result<Vec<JobResult>> {
        let results = pending.wait()?;
        for (device, &bytes) in
            results.iter().flat_map(|result| result.peak_bytes.iter().enumerate())
        {
            let budget = self.budget(device);
            if (self.peak_bytes[device]..bytes).contains(&budget) {
                tracing::warn!(
                    "logical device {device} took {bytes} bytes of temporary memory, {} more than its \
                     budget of {budget}",
                    bytes - budget
                );
            }
            self.peak_bytes[device] = self.peak_bytes[device].max(bytes);
        }
        self.replayed_passes += results.iter().map(|result| result.replayed_passes).sum::<u64>();
        Ok(results)
    }

    fn finish_update(
        &mut self,
        mut results: Vec<JobResult>,
        rows: usize,
        input_wait: Duration,
    ) -> UpdateReport {
        let (verdict, outcome) = results[0].update.take().expect("every device has the outcome");
        self.progress = outcome.next;
        UpdateReport {
            update: self.progress.updates(),
            rows,
            loss: verdict.loss,
            loss_parameters: verdict.loss_parameters,
            learning_rate: outcome.learning_rate,
            gradient_norm: outcome.gradient_norm,
            loss_scale: outcome.loss_scale,
            skipped: outcome.step.is_none(),
            input_wait,
            timeline: results.into_iter().flat_map(|result| result.spans).collect(),
        }
    }
}

/// Refuses a GPU that is listed twice under CUDA graphs. During a capture, no other thread may wait for
/// that GPU or draw from its generator.
fn check_graphs(split: &Split, own: &[Device]) -> Result<()> {
    let is_repeated = |index: &usize| own[*index].is_cuda() && own[..*index].contains(&own[*index]);
    match (0..own.len()).find(is_repeated).filter(|_| split.cuda_graphs) {
        Some(index) => Err(Error::Invalid(format!(
            "{:?} is listed twice, and CUDA graphs need it to themselves. List it once",
            own[index]
        ))),
        None => Ok(()),
    }
}

/// Returns the rank of each of the split's devices. It fails unless all ranks describe the same
/// pipeline.
fn ranks_of_devices(
    model: &Model,
    split: &Split,
    options: &Options,
    group: &ProcessGroup,
    own_devices: usize,
) -> Result<Vec<usize>> {
    let shapes: Vec<_> = model.parameter_shapes().collect();
    let Options { seed, compute, tf32, threads, check_finite, .. } = options;
    let description =
        format!("{shapes:?} {split:?} {seed} {compute:?} {tf32} {threads} {check_finite}");
    let fingerprint = rustc_hash::FxBuildHasher.hash_one(description);
    let all = group.exchange("the split", (own_devices, fingerprint))?;
    if let Some(rank) = all.iter().position(|other| other.1 != all[0].1) {
        return Err(Error::Invalid(format!(
            "rank {rank} has another model, split or options than rank 0"
        )));
    }
    let ranks = all.iter().enumerate().flat_map(|(rank, &(count, _))| vec![rank; count]);
    let ranks: Vec<_> = ranks.collect();
    if ranks.len() != split.devices.len() {
        let (driven, listed) = (ranks.len(), split.devices.len());
        return Err(Error::Invalid(format!(
            "the ranks drive {driven} devices, and the split has {listed}"
        )));
    }
    Ok(ranks)
}
