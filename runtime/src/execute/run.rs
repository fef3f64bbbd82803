//! Runs one device's list of actions for one update or one forward run.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use baton_torch_ext::autograd::compact;
use baton_torch_ext::{memory, storage};
use tch::Tensor;

use super::link::Payload;
use super::loss::{Extremes, Terms};
use super::passes::{Held, Made};
use super::peaks::Peaks;
use super::worker::Worker;
use crate::model::Wiring;
use crate::panics::catching;
use crate::plan::{Action, Message, Messages};
use crate::update::{BufferValue, Outcome, Verdict};
use crate::{Batch, Error, Optimizer, Plan, Result, Span};

/// A job is what the host hands to each device.
pub struct Job {
    /// This is the job's number among its pipeline's jobs.
    pub number: u64,
    pub plan: Arc<Plan>,
    pub batches: Vec<Batch>,
    /// Only an update has an optimizer.
    pub optimizer: Option<Optimizer>,
    /// Each term of the loss has a weight, which is one over its denominator.
    pub term_weights: Vec<f64>,
    pub is_traced: bool,
    /// Under budgets, these are the logical devices' predicted peaks, which CUDA graphs must keep to.
    pub limits: Option<Vec<u64>>,
}

#[derive(Default)]
pub struct JobResult {
    /// These are the graph's outputs that this device computed, each as micro-batch, name and value.
    pub outputs: Vec<(usize, String, Tensor)>,
    /// An update gives its loss and its outcome here.
    pub update: Option<(Verdict, Outcome)>,
    pub spans: Vec<Span>,
    /// This is the peak of temporary memory per logical device, and zero for those of other workers.
    pub peak_bytes: Vec<u64>,
    /// This counts the actions that ran as a CUDA graph.
    pub replayed_passes: u64,
    pub ended: Option<std::time::Instant>,
}

pub struct Run<'a> {
    pub worker: &'a mut Worker,
    pub job: &'a Job,
    pub graph: &'a Wiring,
    pub held: HashMap<(usize, usize), Held>,
    pub terms: Terms,
    pub extremes: Extremes,
    /// Among several replicas, the verdict brings the buffers of the first.
    pub agreed_buffers: Vec<BufferValue>,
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
            agreed_buffers: Vec::new(),
            result: JobResult::default(),
        }
    }

    pub fn execute(worker: &'a mut Worker, job: &'a Job) -> Result<JobResult> {
        let actions = &job.plan.lists[worker.index];
        worker.store.renew_casts()?;
        worker.store.discard_drafts();
        if let Some(graphs) = &mut worker.graphs {
            graphs.begin(job);
        }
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
        let ended = Some(std::time::Instant::now());
        Ok(JobResult { peak_bytes: peaks.finish(run.worker), ended, ..run.result })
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
                if let Some(tensor) = payload.tensor.as_ref() {
                    memory::discharge(tensor)?;
                }
                link.send(to, message, payload, layout.known_length(message).is_none())
            }
            Action::Receive { message, from } => {
                let account =
                    layout.route(message).map(|route| accounts[route.user.logical].clone());
                link.expect(from, message, layout.known_length(message), account)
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
            _ => self.update_parameters(action, needed).map(|()| Made::new())?,
        };
        // A copy for this device leaves its maker's account at once, and one for another device stays
        // until it is sent. The plan counts the two kinds apart, so the passing ones come first.
        let (layout, index) = (&self.job.plan.layout, self.worker.index);
        wanted.sort_by_key(|&message| layout.destination(index, message) != index);
        for message in wanted {
            let tensor = self.buffer_for(message)?.or_else(|| made.remove(&message));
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
                self.worker.accounts[route.user.logical].adopt(&tensor)?;
            }
        }
        Ok(tensor)
    }

    fn label(&self, node: usize) -> &str {
        &self.worker.model.layers[self.graph.nodes[node].layer.0].label
    }

    /// Names a node's place for an error, counting micro-batches and updates from 1:
    /// `vid_blocks[3] on logical device 5 (micro-batch 2 of update 7)`.
    pub fn place(&self, node: usize, micro_batch: Option<usize>) -> String {
        if self.job.plan.lists.is_empty() {
            return format!("{}, while its cost was measured,", self.label(node));
        }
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
        if !self.job.is_traced || !action.computes() {
            return;
        }
        self.worker.synchronize();
        let Worker { model, index, started, .. } = &*self.worker;
        let (layout, since) = (&self.job.plan.layout, start - *started);
        self.result.spans.push(Span::of(model, layout, *index, action, since, start.elapsed()));
    }
}
