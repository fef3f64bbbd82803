//! Runs one node's actions through the executor, with a stopwatch and an account.
//!
//! Each layer counts as a logical device of its own, so every figure includes handing over the
//! results, and holds under any placement.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_torch_ext::device::counts_launches;
use baton_torch_ext::memory::Account;
use baton_torch_ext::stream::SideStream;
use baton_torch_ext::{imitation, random};
use tch::{Device, Tensor};

use super::gpu::Gpu;
use super::link::{Link, Payload};
use super::profiler::{CostSource, Profiler};
use super::run::{Job, Run};
use super::stopwatch::{Timing, timed, usual};
use super::store::Store;
use super::worker::Worker;
use crate::model::{Input, Kept, Wiring};
use crate::plan::{Action, Layout, Message, Pass, Retain, Shard, ValueForm};
use crate::process_group::wire;
use crate::update::{TrustRatios, Verdict};
use crate::{Batch, LayerCost, Model, Optimizer, Placement, Plan, Progress, Result};

/// After a first round that warms up, a layer's rounds go on for this long. They end sooner once there
/// are `MOST_TIMED_ROUNDS`, unless other programs have spoiled them all.
const TIME_PER_LAYER: Duration = Duration::from_millis(1500);
/// A whole-batch loss runs only once in an update, so its time matters less.
const TIME_FOR_A_WHOLE_BATCH: Duration = Duration::from_millis(200);
const MOST_TIMED_ROUNDS: usize = 12;

/// An estimate adds one part in this many to a pass's bytes, for what CUDA's kernels take for themselves.
const UNSEEN_PART: u64 = 32;

/// Writing this much empties the caches that a core has to itself.
const CORE_CACHE_BYTES: usize = 2 << 20;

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
    /// With a data sheet, the thread imitates that GPU. It comes with whether passes are replayed.
    sheet: Option<(Gpu, bool)>,
}

pub struct Measurement {
    pub cost: LayerCost,
    /// There is a value for each of the node's outgoing edges.
    pub outputs: Vec<Value>,
    /// This says whether other programs disturbed every timing of some pass.
    pub is_spoiled: bool,
}

/// A reading has one action's figures. The bytes are counted from an empty account.
#[derive(Default, Clone, Copy)]
struct Reading {
    timing: Timing,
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
        let (device, options) = (profiler.present_device(), profiler.options.clone());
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
        let sheet = match profiler.source {
            CostSource::DataSheet { gpu, cuda_graphs } => Some((gpu, cuda_graphs)),
            _ => None,
        };
        Ok(Self { worker, job, sheet })
    }

    /// Returns a key that is equal for nodes of this model that cost the same, and whether it also is
    /// for those of other models.
    pub fn cost_key(&self, node: usize, inputs: &[Value]) -> (String, bool) {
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
        let (name, own) = (&spec.type_name, spec.layer.cost_key());
        let key = own.as_ref().unwrap_or(&spec.label);
        (
            format!("{name} {key} {parameters:?} {fields:?} {forms:?} {uses:?} {role:?}"),
            own.is_some(),
        )
    }

    pub fn measure(&mut self, node: usize, inputs: &[Value]) -> Result<Measurement> {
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
        let is_estimated = self.sheet.is_some();
        let most_rounds = if is_estimated { 1 } else { MOST_TIMED_ROUNDS };
        let lacks = |rounds: &[[Reading; 3]]| {
            let is_spoiled = |pass: usize| rounds.iter().all(|round| round[pass].timing.is_spoiled);
            rounds.len() < most_rounds || (0..3).any(is_spoiled)
        };
        while rounds.is_empty() || (lacks(&rounds) && started.elapsed() < time) {
            rounds.push(self.round(node, inputs)?.0);
        }
        let passes = [0, 1, 2].map(|pass| usual(rounds.iter().map(|round| round[pass].timing)));
        let [forward, input_backward, weight_backward] = passes.map(|timing| timing.seconds);
        // The first round overwrites the gradients, and the others add to them.
        rounds.push(first);
        let most = |pass: usize, bytes: fn(&Reading) -> u64| {
            let bytes = rounds.iter().map(|round| bytes(&round[pass])).max().unwrap_or(0);
            if is_estimated { bytes + bytes / UNSEEN_PART } else { bytes }
        };
        let scratch = |pass| most(pass, |reading| reading.peak - reading.before);
        let cost = LayerCost {
            forward,
            input_backward,
            weight_backward,
            step: self.time_step()?.seconds,
            saved_bytes: most(0, |reading| reading.after.saturating_sub(reading.before)),
            deferred_bytes: most(1, |reading| reading.after),
            forward_scratch_bytes: scratch(0),
            input_backward_scratch_bytes: scratch(1),
            weight_backward_scratch_bytes: scratch(2),
            output_bytes: outputs.iter().map(Value::bytes).max().unwrap_or(0),
        };
        self.worker.store.clear();
        Ok(Measurement { cost, outputs, is_spoiled: passes.iter().any(|timing| timing.is_spoiled) })
    }

    /// Measures the forward pass and both backward halves. A whole-batch loss is all in the first.
    fn round(&mut self, node: usize, inputs: &[Value]) -> Result<([Reading; 3], Vec<Value>)> {
        let layout = &self.job.plan.layout;
        self.worker.kept = Kept::default();
        // Neither a whole-batch loss nor a layer that reads a field on the host gets a graph.
        let on_host = |input: &Input| matches!(input, Input::Field(name) if layout.graph.host_fields.contains(name));
        let is_plain = layout.graph.barrier() == Some(node)
            || layout.graph.nodes[node].inputs.iter().any(on_host);
        let sheet = self.sheet.map(|(gpu, replays)| (gpu, replays && !is_plain));
        let mut run = Run::new(&mut self.worker, &self.job);
        let on_edge = |edge: usize, edges: &mut dyn Iterator<Item = usize>| {
            edges.take_while(|&other| other != edge).count()
        };
        let input = |edge| &inputs[on_edge(edge, &mut layout.graph.incoming(node))];
        let mut readings = [Reading::default(); 3];
        if layout.graph.barrier() == Some(node) {
            readings[0] = read(&mut run, sheet, Action::Loss { node }, &input)?.0;
            return Ok((readings, Vec::new()));
        }
        let (micro_batch, backward) = (0, layout.nodes[node].backward);
        let retain = if backward { Retain::Activations } else { Retain::Nothing };
        let forward = Action::Forward { node, micro_batch, pass: Pass::First, retain };
        let (reading, made) = read(&mut run, sheet, forward, &input)?;
        let outputs = made.into_iter().map(Value::of).collect::<Result<Vec<_>>>()?;
        readings[0] = reading;
        if backward {
            // An output serves as its own gradient: it has the right form.
            let output = |edge| {
                &outputs[on_edge(edge, &mut layout.graph.nodes[node].outgoing.iter().copied())]
            };
            readings[1] =
                read(&mut run, sheet, Action::InputBackward { node, micro_batch }, &output)?.0;
            readings[2] =
                read(&mut run, sheet, Action::WeightBackward { node, micro_batch }, &output)?.0;
        }
        Ok((readings, outputs))
    }

    fn time_step(&mut self) -> Result<Timing> {
        let Some(optimizer) = &self.job.optimizer else { return Ok(Timing::default()) };
        let outcome =
            Verdict::of(&[], &self.worker.model).outcome(optimizer, &Progress::default())?;
        self.worker.store.reduce()?;
        let (sheet, tf32) = (self.sheet.map(|(gpu, _)| (gpu, false)), self.worker.options.tf32);
        let mut step = || {
            self.worker.store.gradient_sizes(false)?;
            let step = |step| self.worker.store.step(step, optimizer, &TrustRatios::new());
            outcome.step.iter().try_for_each(step)?;
            self.worker.store.renew_casts().map(|()| self.worker.synchronize())
        };
        let timings = (0..3).map(|_| time(sheet, tf32, &mut step)).collect::<Result<Vec<_>>>()?;
        Ok(usual(timings.into_iter()))
    }
}

/// Performs an action on copies of the values on its edges. Returns what it yields, too.
fn read<'v>(
    run: &mut Run,
    sheet: Option<(Gpu, bool)>,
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
    let before = account.live();
    let timing = time(sheet, run.worker.options.tf32, || {
        run.perform(action).map(|_| run.worker.synchronize())
    })?;
    let made = layout.yields(0, action).into_iter().map(|message| run.worker.link.take(message));
    let reading = Reading { timing, before, peak: account.take_peak(), after: account.live() };
    Ok((reading, made.collect::<Result<_>>()?))
}

/// Times the work by the clock, or by the data sheet of the GPU that the thread imitates.
fn time(
    sheet: Option<(Gpu, bool)>,
    tf32: bool,
    work: impl FnOnce() -> Result<()>,
) -> Result<Timing> {
    imitation::take_kernels();
    let (result, timing) = timed(work);
    result?;
    Ok(sheet.map_or(timing, |(gpu, is_replayed)| Timing {
        seconds: gpu.seconds(&imitation::take_kernels(), tf32, is_replayed),
        is_spoiled: false,
    }))
}
