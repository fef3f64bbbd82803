//! Runs one node's actions through the executor, with a stopwatch and an account.
//!
//! Each layer counts as a logical device of its own, so every figure includes handing over the
//! results, and holds under any placement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::memory::Account;
use baton_torch_ext::random;
use baton_torch_ext::stream::SideStream;
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::link::{Link, Payload};
use super::profiler::Profiler;
use super::run::{Job, Run};
use super::store::Store;
use super::worker::Worker;
use crate::model::{Input, Kept, Wiring};
use crate::plan::{Action, Layout, Message, Pass, Retain, Shard};
use crate::process_group::wire;
use crate::update::{TrustRatios, Verdict};
use crate::{Batch, LayerCost, Model, Optimizer, Placement, Plan, Progress, Result};

/// After a first round that warms up, a layer's rounds go on for this long, within `TIMED_ROUNDS`.
const TIME_PER_LAYER: Duration = Duration::from_millis(1500);
/// A whole-batch loss runs only once in an update, so its time matters less.
const TIME_FOR_A_WHOLE_BATCH: Duration = Duration::from_millis(200);
const TIMED_ROUNDS: std::ops::RangeInclusive<usize> = 1..=12;

/// Writing this much empties the caches that a core has to itself.
const CORE_CACHE_BYTES: usize = 2 << 20;

/// This is all that a layer's cost may depend on, of a value that the layer reads.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ValueForm {
    #[serde(flatten)]
    tensor: wire::Form,
    wants_gradient: bool,
}

pub struct Value {
    pub form: ValueForm,
    /// The tensor is `None` if its producer's cost was known, so that the producer did not run.
    tensor: Option<Tensor>,
}

impl Value {
    pub fn like(form: ValueForm) -> Self {
        Self { form, tensor: None }
    }

    fn of(Payload { tensor, wants_gradient }: Payload) -> Result<Self> {
        let tensor = tensor.expect("every edge carries a value");
        let form = ValueForm { tensor: wire::Form::of(&tensor)?, wants_gradient };
        Ok(Self { form, tensor: Some(tensor) })
    }

    /// Returns a new tensor with the value, or else with noise, or with zeros that are valid indices.
    fn materialise(&self, device: Device) -> Result<Tensor> {
        let mut fresh = self.form.tensor.empty(device)?.f_zero_()?;
        match &self.tensor {
            Some(tensor) => fresh.f_copy_(tensor)?,
            None if fresh.is_floating_point() => fresh = random::normal(fresh, 0, 1.0)?,
            None => {}
        }
        Ok(fresh)
    }

    fn bytes(&self) -> u64 {
        self.form.tensor.bytes()
    }
}

pub struct Probe {
    worker: Worker,
    job: Job,
}

/// A reading has one action's figures. The bytes are counted from an empty account.
#[derive(Default, Clone, Copy)]
struct Reading {
    seconds: f64,
    before: u64,
    peak: u64,
    after: u64,
}

impl Probe {
    pub fn new(
        model: &Arc<Model>,
        graph: &Arc<Wiring>,
        profiler: &Profiler,
        batch: Batch,
        micro_batches: usize,
    ) -> Result<Self> {
        let mut batch = batch.with_only(&graph.fields)?;
        let (device, options) = (profiler.device, profiler.options.clone());
        if counts_launches(device) {
            batch = graph.padded(batch)?;
        }
        if device.is_cuda() {
            batch.pin()?;
        }
        let layers = model.layers.len();
        let (apart, folding) = (Placement::apart(model), vec![0; layers]);
        let layout = Layout::new(model, graph.clone(), &apart, &folding, micro_batches, 1);
        let job = Job {
            number: 0,
            plan: Arc::new(Plan::unscheduled(layout)),
            batches: vec![batch; micro_batches],
            optimizer: graph.loss.as_ref().map(|_| Optimizer::adamw(0.0)),
            term_weights: vec![1.0; graph.nodes.last().map_or(0, |node| node.output_count)],
            is_traced: false,
            limits: None,
        };
        let worker = Worker {
            index: 0,
            device,
            model: model.clone(),
            started: Instant::now(),
            graphs: None,
            store: Store::new(model.clone(), |_| false, Shard::WHOLE, device, options.compute, 0)?,
            kept: Kept::default(),
            options,
            link: Link::alone(device),
            input_stream: SideStream::default(),
            progress: Progress::default(),
            accounts: (0..layers).map(|_| Account::default()).collect(),
        };
        Ok(Self { worker, job })
    }

    /// Returns a key that is equal for nodes that cost the same, or `None` if the layer gives none.
    pub fn cost_key(&self, node: usize, inputs: &[Value]) -> Option<String> {
        let (model, layout) = (&self.worker.model, &self.job.plan.layout);
        let (graph, spec) = (&layout.graph, &model.layers[layout.graph.nodes[node].layer.0]);
        let parameters = spec.parameters.iter().map(|parameter| &model.parameters[parameter.0]);
        let parameters: Vec<_> = parameters.map(|spec| (&spec.shape, spec.frozen)).collect();
        let field = |input: &Input| match input {
            Input::Field(name) => {
                self.job.batches[0].field(name).map(|field| (field.size(), field.kind()))
            }
            Input::Edge(_) => None,
        };
        let fields: Vec<_> = graph.nodes[node].inputs.iter().map(field).collect();
        let forms: Vec<_> = inputs.iter().map(|input| &input.form).collect();
        let uses = graph.nodes[node].outgoing.iter().map(|&edge| &graph.edges[edge]);
        let uses: Vec<_> =
            uses.map(|edge| (edge.value.slot, layout.nodes[edge.consumer].backward)).collect();
        let joined = (graph.barrier() == Some(node)).then_some(layout.micro_batches);
        let role = (graph.loss.is_some(), graph.is_loss(node), layout.nodes[node].backward, joined);
        Some(format!(
            "{} {} {parameters:?} {fields:?} {forms:?} {uses:?} {role:?}",
            spec.type_name,
            spec.layer.cost_key()?
        ))
    }

    /// Returns the node's cost, and the value on each of its outgoing edges.
    pub fn measure(&mut self, node: usize, inputs: &[Value]) -> Result<(LayerCost, Vec<Value>)> {
        let Worker { model, device, options, .. } = &self.worker;
        let layer = self.job.plan.layout.graph.nodes[node].layer;
        self.worker.store = Store::new(
            model.clone(),
            |user| user == layer,
            Shard::WHOLE,
            *device,
            options.compute,
            0,
        )?;
        // The old account is still charged for `inputs`, which their producers handed over to it.
        self.worker.accounts[layer.0] = Account::default();
        let (first, outputs) = self.round(node, inputs)?;
        let (started, mut rounds) = (Instant::now(), Vec::new());
        let is_barrier = self.job.plan.layout.graph.barrier() == Some(node);
        let time = if is_barrier { TIME_FOR_A_WHOLE_BATCH } else { TIME_PER_LAYER };
        while rounds.len() < *TIMED_ROUNDS.start()
            || (rounds.len() < *TIMED_ROUNDS.end() && started.elapsed() < time)
        {
            rounds.push(self.round(node, inputs)?.0);
        }
        let [forward, input_backward, weight_backward] =
            [0, 1, 2].map(|pass| usual(rounds.iter().map(|round| round[pass].seconds).collect()));
        // The first round overwrites the gradients, and the others add to them.
        rounds.push(first);
        let most = |pass: usize, bytes: fn(&Reading) -> u64| {
            rounds.iter().map(|round| bytes(&round[pass])).max().unwrap_or(0)
        };
        let scratch = |pass| most(pass, |reading| reading.peak - reading.before);
        let cost = LayerCost {
            forward,
            input_backward,
            weight_backward,
            step: self.time_step()?,
            saved_bytes: most(0, |reading| reading.after.saturating_sub(reading.before)),
            deferred_bytes: most(1, |reading| reading.after),
            forward_scratch_bytes: scratch(0),
            input_backward_scratch_bytes: scratch(1),
            weight_backward_scratch_bytes: scratch(2),
            output_bytes: outputs.iter().map(Value::bytes).max().unwrap_or(0),
        };
        self.worker.store.clear();
        Ok((cost, outputs))
    }

    /// Measures the forward pass and both backward halves. A whole-batch loss is all in the first.
    fn round(&mut self, node: usize, inputs: &[Value]) -> Result<([Reading; 3], Vec<Value>)> {
        let layout = &self.job.plan.layout;
        self.worker.kept = Kept::default();
        let mut run = Run::new(&mut self.worker, &self.job);
        let on_edge = |edge: usize, edges: &mut dyn Iterator<Item = usize>| {
            edges.take_while(|&other| other != edge).count()
        };
        let input = |edge| &inputs[on_edge(edge, &mut layout.graph.incoming(node))];
        let mut readings = [Reading::default(); 3];
        if layout.graph.barrier() == Some(node) {
            readings[0] = read(&mut run, Action::Loss { node }, &input)?.0;
            return Ok((readings, Vec::new()));
        }
        let (micro_batch, backward) = (0, layout.nodes[node].backward);
        let retain = if backward { Retain::Activations } else { Retain::Nothing };
        let forward = Action::Forward { node, micro_batch, pass: Pass::First, retain };
        let (reading, made) = read(&mut run, forward, &input)?;
        let outputs = made.into_iter().map(Value::of).collect::<Result<Vec<_>>>()?;
        readings[0] = reading;
        if backward {
            // An output serves as its own gradient: it has the right form.
            let output = |edge| {
                &outputs[on_edge(edge, &mut layout.graph.nodes[node].outgoing.iter().copied())]
            };
            readings[1] = read(&mut run, Action::InputBackward { node, micro_batch }, &output)?.0;
            readings[2] = read(&mut run, Action::WeightBackward { node, micro_batch }, &output)?.0;
        }
        Ok((readings, outputs))
    }

    fn time_step(&mut self) -> Result<f64> {
        let Some(optimizer) = &self.job.optimizer else { return Ok(0.0) };
        let outcome =
            Verdict::of(&[], &self.worker.model).outcome(optimizer, &Progress::default())?;
        self.worker.store.reduce()?;
        let mut time = || {
            let start = Instant::now();
            self.worker.store.gradient_sizes(false)?;
            let step = |step| self.worker.store.step(step, optimizer, &TrustRatios::new());
            outcome.step.iter().try_for_each(step)?;
            self.worker.store.renew_casts()?;
            self.worker.synchronize();
            Ok(start.elapsed().as_secs_f64())
        };
        Ok(usual((0..3).map(|_| time()).collect::<Result<_>>()?))
    }
}

/// Performs an action on copies of the values on its edges. Returns what it yields, too.
fn read<'v>(
    run: &mut Run,
    action: Action,
    on_edge: &dyn Fn(usize) -> &'v Value,
) -> Result<(Reading, Vec<Payload>)> {
    let layout = &run.job.plan.layout;
    let account =
        run.worker.accounts[layout.nodes[action.node().expect("it runs a layer")].logical].clone();
    for message in layout.needs(0, action) {
        let value = on_edge(layout.route(message).expect("layers need values and gradients").edge);
        let wants_gradient = value.form.wants_gradient;
        let present = wants_gradient || matches!(message, Message::Value { .. });
        let tensor = present
            .then(|| account.charging(|| value.materialise(run.worker.device)))
            .transpose()?;
        run.worker.link.put(message, Payload { tensor, wants_gradient });
    }
    // In a pipeline, other layers have run since this one last did.
    std::hint::black_box(vec![1_u8; CORE_CACHE_BYTES]);
    run.worker.synchronize();
    account.take_peak();
    let (before, start) = (account.live(), Instant::now());
    run.perform(action)?;
    run.worker.synchronize();
    let seconds = start.elapsed().as_secs_f64();
    let made = layout.yields(0, action).into_iter().map(|message| run.worker.link.take(message));
    let reading = Reading { seconds, before, peak: account.take_peak(), after: account.live() };
    Ok((reading, made.collect::<Result<_>>()?))
}

/// Returns the mean without the slowest. An update adds up many passes, so a median would be too
/// hopeful.
fn usual(mut seconds: Vec<f64>) -> f64 {
    seconds.sort_by(f64::total_cmp);
    seconds.truncate(seconds.len().saturating_sub(1).max(1));
    seconds.iter().sum::<f64>() / seconds.len() as f64
}
