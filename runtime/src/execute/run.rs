//! Runs one device's list of actions for one update or one forward run.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Instant;

use baton_torch_ext::autograd::compact;
use baton_torch_ext::storage;
use tch::Tensor;

use super::link::Payload;
use super::loss::{Extremes, Terms};
use super::packing::{pack, unpack};
use super::panics::catching;
use super::passes::{Held, Made};
use super::peaks::Peaks;
use super::worker::Worker;
use crate::model::Wiring;
use crate::plan::{Action, Message, Messages};
use crate::update::{Outcome, Verdict, Vote};
use crate::{Batch, Error, LossScaling, Optimizer, Parameter, Plan, Result, Span};

/// What the host hands to each device.
pub struct Job {
    /// Counts a pipeline's jobs.
    pub number: u64,
    pub plan: Arc<Plan>,
    pub batches: Vec<Batch>,
    /// Present for an update.
    pub optimizer: Option<Optimizer>,
    /// Per term of the loss, one over its denominator.
    pub term_weights: Vec<f64>,
}

#[derive(Default)]
pub struct JobResult {
    /// The graph's outputs that this device computed: micro-batch, name and value.
    pub outputs: Vec<(usize, String, Tensor)>,
    /// An update's loss and outcome.
    pub update: Option<(f64, Outcome)>,
    pub spans: Vec<Span>,
    /// Temporary memory per logical device, zero for those of other workers.
    pub peak_bytes: Vec<u64>,
}

pub struct Run<'a> {
    pub worker: &'a mut Worker,
    pub job: &'a Job,
    pub graph: &'a Wiring,
    pub held: HashMap<(usize, usize), Held>,
    pub terms: Terms,
    pub extremes: Extremes,
    pub result: JobResult,
}

impl<'a> Run<'a> {
    pub fn new(worker: &'a mut Worker, job: &'a Job) -> Self {
        Self {
            worker,
            job,
            graph: &job.plan.layout.graph,
            held: HashMap::new(),
            terms: Terms::default(),
            extremes: Extremes::default(),
            result: JobResult::default(),
        }
    }

    pub fn execute(worker: &'a mut Worker, job: &'a Job) -> Result<JobResult> {
        let actions = &job.plan.lists[worker.index];
        let (mut run, mut peaks) = (Self::new(worker, job), Peaks::default());
        for &action in actions {
            run.worker.link.poll()?;
            run.perform(action)?;
            if let Some(node) = action.node() {
                peaks.read(run.worker, &job.plan.layout, job.plan.layout.nodes[node].logical);
            }
        }
        if !run.held.is_empty() || !run.worker.link.is_drained() {
            return Err(Error::Failed(format!("{} was left with work undone", run.worker.name())));
        }
        Ok(JobResult { peak_bytes: peaks.finish(run.worker), ..run.result })
    }

    pub fn perform(&mut self, action: Action) -> Result<()> {
        let (layout, index) = (&self.job.plan.layout, self.worker.index);
        let mut needed = Vec::new();
        for message in layout.needs(index, action) {
            needed.push((message, self.worker.link.take(message)?));
        }
        let Worker { link, accounts, .. } = &mut *self.worker;
        match action {
            Action::Send { message, to } => {
                let (_, payload) = needed.remove(0);
                if let Some((route, tensor)) = layout.route(message).zip(payload.tensor.as_ref()) {
                    accounts[route.maker.logical].give_up(tensor)?;
                }
                link.send(to, message, payload)
            }
            Action::Receive { message, from } => {
                let account =
                    layout.route(message).map(|route| accounts[route.user.logical].clone());
                link.expect(from, message, account)
            }
            Action::Verdict => self.verdict(),
            _ => {
                let start = Instant::now();
                let account =
                    action.node().map(|node| accounts[layout.nodes[node].logical].clone());
                let compute =
                    || catching(|| self.compute(action, needed, layout.yields(index, action)));
                match account {
                    Some(account) => account.charging(compute),
                    None => compute(),
                }
                .map_err(|error| self.blame(action, &error))?;
                self.trace(action, start);
                Ok(())
            }
        }
    }

    fn compute(
        &mut self,
        action: Action,
        needed: Vec<(Message, Payload)>,
        mut wanted: Messages,
    ) -> Result<()> {
        let mut made = match action {
            Action::Forward { node, micro_batch, pass, retain } => {
                self.forward(node, micro_batch, pass, retain, needed)?
            }
            Action::Recompute { node, micro_batch } => self.recompute(node, micro_batch)?,
            Action::Loss { node } => self.whole_batch_loss(node, needed)?,
            Action::InputBackward { node, micro_batch } => {
                self.input_backward(node, micro_batch, needed)?
            }
            Action::WeightBackward { node, micro_batch } => {
                self.weight_backward(node, micro_batch)?
            }
            _ => self.update_parameters(action, needed)?,
        };
        // A copy for this device leaves its maker's account at once, and one for another device stays
        // until it is sent. The plan counts the two kinds apart, so the passing ones come first.
        let layout = &self.job.plan.layout;
        wanted.sort_by_key(|&message| layout.destination(message) != self.worker.index);
        // Each serves several messages.
        let (mut sums, mut weights) = (HashMap::new(), HashMap::new());
        for message in wanted {
            let store = &mut self.worker.store;
            let (model, buckets) = (&self.worker.model, &self.job.plan.layout.buckets);
            let tensor = match message {
                Message::Share { bucket, node, .. } => {
                    let sum = |&one: &Parameter| {
                        let sum = sums.entry(one).or_insert_with(|| store.take_sum(one, node));
                        sum.as_ref().map(Tensor::shallow_clone)
                    };
                    pack(
                        model,
                        &buckets[bucket],
                        buckets[bucket].parameters.iter().map(sum).collect(),
                    )?
                }
                // It may share the weight's data: a holder copies it before its next vote, and so
                // before the owner's next step.
                Message::Weights { bucket, .. } => match weights.entry(bucket) {
                    Entry::Occupied(packed) => packed.into_mut(),
                    Entry::Vacant(place) => {
                        let parameters = &buckets[bucket].parameters;
                        let parts =
                            parameters.iter().map(|&one| Some(store.weight(one).shallow_clone()));
                        place.insert(pack(model, &buckets[bucket], parts.collect())?)
                    }
                }
                .as_ref()
                .map(Tensor::shallow_clone),
                _ => made.remove(&message),
            };
            let wants_gradient = tensor.as_ref().is_some_and(Tensor::requires_grad);
            let tensor = tensor.map(|tensor| self.hand_over(message, tensor)).transpose()?;
            self.worker.link.put(message, Payload { tensor, wants_gradient });
        }
        Ok(())
    }

    /// Makes a tensor fit to be a message. One for another logical device gets memory of its own,
    /// which is charged to its user as soon as it is on the user's physical device.
    fn hand_over(&self, message: Message, made: Tensor) -> Result<Tensor> {
        let mut tensor = compact(&made)?;
        drop(made);
        let route = self.job.plan.layout.route(message);
        if let Some(route) = route.filter(|route| route.maker != route.user) {
            if storage::is_shared(&tensor)? {
                tensor = tensor.f_to_device_(tensor.device(), tensor.kind(), false, true)?;
            }
            if route.user.device == route.maker.device {
                self.worker.accounts[route.maker.logical].give_up(&tensor)?;
                self.worker.accounts[route.user.logical].adopt(&tensor)?;
            }
        }
        Ok(tensor)
    }

    fn update_parameters(
        &mut self,
        action: Action,
        needed: Vec<(Message, Payload)>,
    ) -> Result<Made> {
        let store = &mut self.worker.store;
        let (model, buckets, mut parts) =
            (&self.worker.model, &self.job.plan.layout.buckets, Vec::new());
        for (message, payload) in needed {
            if let (Message::Share { bucket, .. } | Message::Weights { bucket, .. }, Some(packed)) =
                (message, payload.tensor)
            {
                let unpacked = unpack(model, &buckets[bucket], &packed)?.into_iter();
                parts.extend(unpacked.map(|part| (buckets[bucket].shard, part)));
            }
        }
        match (action, &self.result.update) {
            (Action::Reduce, _) => {
                store.reduce(parts.into_iter().map(|(_, share)| share).collect())?
            }
            (Action::Step, Some((_, outcome))) => {
                outcome.step.iter().try_for_each(|step| store.step(step))?;
                self.worker.progress = outcome.next.clone();
            }
            _ => parts.into_iter().try_for_each(|(shard, (parameter, value))| {
                store.refresh(parameter, shard, &value)
            })?,
        }
        Ok(Made::new())
    }

    fn verdict(&mut self) -> Result<()> {
        let optimizer = self.job.optimizer.as_ref();
        let vote = Vote {
            loss: self.terms.total(&self.job.term_weights)?.unwrap_or(0.0),
            non_finite: self.extremes.first_non_finite()?,
            gradients: match optimizer {
                Some(Optimizer { loss_scaling, .. }) => {
                    self.worker.store.gradient_sizes(*loss_scaling == LossScaling::LogMax)?
                }
                None => Vec::new(),
            },
        };
        let verdict = Verdict::of(&self.worker.link.exchange(&vote)?, &self.worker.model);
        if let Some((micro_batch, node)) = verdict.non_finite {
            let place =
                self.place(node, (self.graph.barrier() != Some(node)).then_some(micro_batch));
            return Err(Error::Failed(format!("{place} gave a value that is not finite")));
        }
        if let Some(optimizer) = optimizer {
            self.result.update =
                Some((verdict.loss, verdict.outcome(optimizer, &self.worker.progress)?));
        }
        Ok(())
    }

    fn label(&self, node: usize) -> &str {
        &self.worker.model.layers[self.graph.nodes[node].layer.0].label
    }

    /// `vid_blocks[3] on logical device 5 (micro-batch 2 of update 7)`, counting both from 1.
    fn place(&self, node: usize, micro_batch: Option<usize>) -> String {
        let logical = self.job.plan.layout.nodes[node].logical;
        let micro_batch = micro_batch.map(|index| format!("micro-batch {} of ", index + 1));
        let job = match self.job.optimizer {
            Some(_) => format!("update {}", self.worker.progress.updates() + 1),
            None => "a forward run".to_owned(),
        };
        let (label, micro_batch) = (self.label(node), micro_batch.unwrap_or_default());
        format!("{label} on logical device {logical} ({micro_batch}{job})")
    }

    fn blame(&self, action: Action, error: &Error) -> Error {
        let (verb, device) = (action.verb(), self.worker.name());
        // libtorch appends its C++ stack.
        let reason = error.to_string();
        let reason = reason.split("\nException raised from").next().unwrap_or_default();
        Error::Failed(match action.node() {
            Some(node) => {
                let place = self.place(node, action.node_and_micro_batch().map(|(_, index)| index));
                format!("{place} failed in its {verb} pass on {device}: {reason}")
            }
            None => format!("{device} failed in its {verb}: {reason}"),
        })
    }

    fn trace(&mut self, action: Action, start: Instant) {
        if !self.worker.options.trace {
            return;
        }
        self.worker.synchronize();
        let Worker { model, index, started, .. } = &*self.worker;
        let span = Span::of(
            model,
            &self.job.plan.layout,
            *index,
            action,
            start - *started,
            start.elapsed(),
        );
        self.result.spans.push(span);
    }
}
