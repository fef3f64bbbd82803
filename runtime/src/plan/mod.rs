//! From a model and a split to a schedule: plain data, one list of actions per physical device.
//!
//! `layout` gives the dataflow and `buckets` that of parameters, `stages` groups the layers,
//! `retention` says what they keep, `order` puts their work in order under a `policy`, `transfers` adds
//! the sends, receives and collectives, `simulate` checks and measures the result, and `search` keeps the
//! best one. `tune` does all that for many placements. `graph_room` adds the memory of CUDA graphs.

mod action;
mod buckets;
mod costs;
mod graph_room;
mod layout;
mod measured;
mod order;
mod placement;
mod policy;
mod retention;
mod search;
mod simulate;
mod span;
mod stages;
mod task;
#[cfg(test)]
mod tests;
mod transfers;
mod tune;

use std::collections::BTreeSet;
use std::time::Duration;

use baton_torch_ext::device::counts_launches;
use tch::{Device, Kind};

pub(crate) use action::{Action, Collective, Message, Pass, Retain};
pub(crate) use buckets::{Bucket, Shard, buckets};
use costs::Costs;
use graph_room::GraphRoom;
pub(crate) use layout::{Layout, Messages};
pub use measured::MeasuredCosts;
pub(crate) use measured::{KnownLayer, ValueForm};
pub use placement::{GroupDevices, Placement, Resident};
pub use policy::Schedule;
use simulate::Simulation;
pub use span::Span;

use crate::process_group::{communicator_bytes, suits_nccl};
use crate::{Error, Model, Result};

/// A split has everything that changes a run's speed and memory. Only the number of replicas changes
/// its result, and that by rounding.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Split {
    /// The placement gives the layers' logical devices.
    pub placement: Placement,
    /// These are the physical devices of all replicas and all processes, each driven by one thread.
    /// `Device::Cpu` may be listed many times. If a replica has fewer than there are logical devices,
    /// those are folded onto them, balanced by cost.
    pub devices: Vec<Device>,
    /// There are this many copies of the pipeline, each on an equal run of `devices`. They take the
    /// micro-batches in turn, and each keeps the optimizer state of its shard of every layer.
    pub replicas: usize,
    /// The schedule sets the order of work.
    pub schedule: Schedule,
    /// This says whether activations are kept for the backward pass.
    pub recompute: Recompute,
    /// The budgets are, per logical device, the bytes that temporary tensors may take. `None` sets no
    /// limit.
    pub budgets: Option<Vec<u64>>,
    /// This is what the planner takes the layers to cost. For a graph that is not here, it asks the
    /// layers.
    pub costs: MeasuredCosts,
    /// The planner assumes that any message between physical devices takes this many seconds.
    pub transfer_latency: f64,
    /// The planner assumes that each end of such a message, and of a collective, keeps its device from
    /// computing for this many seconds.
    pub transfer_overhead: f64,
    /// This is the speed that the planner assumes between physical devices. By default it is infinite.
    pub transfer_bytes_per_second: f64,
    /// A device may send this many messages to another before that one expects them. With 0, every send
    /// waits for its receive.
    pub queue_depth: usize,
    /// This says whether GPUs capture each layer's passes and replay them, in the memory that the
    /// budgets leave. A layer that cannot be replayed runs plainly, with a warning through `tracing`.
    /// No other pipeline of the process may be at work on those GPUs meanwhile.
    pub cuda_graphs: bool,
}

/// This says what becomes of activations between a forward pass and its backward pass.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Recompute {
    /// Activations are kept where the budgets allow.
    #[default]
    Auto,
    /// Activations are never kept: each layer runs forward again from its saved inputs, or as for
    /// `Replay` if even those do not fit.
    Always,
    /// Activations are always kept.
    Never,
    /// Under a whole-batch loss, nothing is saved: each micro-batch goes through the pipeline a
    /// second time. Under a summed loss this is `Always`.
    Replay,
}

impl Split {
    /// Creates a split with the automatic schedule and no memory limit.
    pub fn new(placement: Placement, devices: Vec<Device>) -> Self {
        Self {
            placement,
            devices,
            replicas: 1,
            schedule: Schedule::default(),
            recompute: Recompute::default(),
            budgets: None,
            costs: MeasuredCosts::default(),
            transfer_latency: 0.0,
            transfer_overhead: 0.0,
            transfer_bytes_per_second: f64::INFINITY,
            queue_depth: 16,
            cuda_graphs: false,
        }
    }

    /// Returns, for each logical device, the index of the physical one that runs it, among a replica's.
    pub fn folding(&self, model: &Model) -> Result<Vec<usize>> {
        let (devices, replicas) = (self.devices.len(), self.replicas);
        if replicas == 0 || !devices.is_multiple_of(replicas) {
            return Err(Error::Invalid(format!(
                "{devices} devices cannot be shared equally by {replicas} replicas"
            )));
        }
        self.placement.fold(model, &self.costs, self.devices_per_replica())
    }

    /// Returns, per logical device, the most that it holds throughout training in any replica, when
    /// layers compute in this dtype.
    pub fn resident(&self, model: &Model, compute: Kind) -> Vec<Resident> {
        buckets::resident(model, &self.placement, self.replicas.max(1), compute)
    }

    /// Returns, for each of [`Self::devices`], an estimate of the bytes that NCCL takes on it outside
    /// libtorch's allocator, in a build that has NCCL. `ranks` has the process of each device.
    pub fn transport_bytes(&self, model: &Model, ranks: &[usize]) -> Result<Vec<u64>> {
        let (mut bytes, per_replica) = (vec![0; self.devices.len()], self.devices_per_replica());
        if ranks.len() != bytes.len() {
            return Err(Error::Invalid(format!(
                "{} ranks for {} devices",
                ranks.len(),
                bytes.len()
            )));
        }
        if ranks.first() == ranks.last() || !self.devices.iter().any(|it| it.is_cuda()) {
            return Ok(bytes);
        }
        let (mut pairs, mut exchanging) = (BTreeSet::new(), 0);
        for graph in &model.graphs {
            let layout = self.layout(model, &graph.name, 1)?;
            pairs.extend(layout.links());
            exchanging =
                exchanging.max(if graph.loss.is_some() { layout.physical_count } else { 0 });
        }
        let starts = (0..bytes.len()).step_by(per_replica);
        let in_replica =
            |start: usize| pairs.iter().map(move |pair| pair.map(|end| start + end).to_vec());
        let across = |physical: usize| Vec::from_iter(starts.clone().map(|start| start + physical));
        for members in starts.clone().flat_map(in_replica).chain((0..exchanging).map(across)) {
            if suits_nccl(members.iter().map(|&member| (self.devices[member], ranks[member]))) {
                members
                    .iter()
                    .for_each(|&member| bytes[member] += communicator_bytes(members.len()));
            }
        }
        Ok(bytes)
    }

    /// Returns, per logical device, the budget of a plan that saves all the memory that the schedule and
    /// the recomputation allow. With those budgets, [`Plan::new`] finds a plan.
    pub fn least_budgets(
        &self,
        model: &Model,
        graph: &str,
        micro_batches: usize,
        rows: usize,
    ) -> Result<Vec<u64>> {
        let layout = self.layout(model, graph, micro_batches)?;
        let costs = self.costs_of(model, &layout, rows)?;
        Ok(search::leanest(&costs, self.schedule, self.recompute)?.simulation.peak_bytes)
    }

    fn costs_of<'a>(&self, model: &Model, layout: &'a Layout, rows: usize) -> Result<Costs<'a>> {
        let speed = self.transfer_bytes_per_second;
        if speed.is_nan() || speed <= 0.0 {
            return Err(Error::Invalid(format!(
                "the transfer speed must be positive, not {speed}"
            )));
        }
        let mut costs = Costs {
            layout,
            of_node: self.costs.of_nodes(model, &layout.graph, layout.micro_batches, rows)?,
            transfer_latency: self.transfer_latency,
            transfer_bytes_per_second: speed,
        };
        costs.add_overhead(self.transfer_overhead);
        Ok(costs)
    }

    pub(crate) fn counts_launches(&self) -> bool {
        self.devices.iter().any(|&device| counts_launches(device))
    }

    pub(crate) fn devices_per_replica(&self) -> usize {
        self.devices.len() / self.replicas
    }

    pub(crate) fn layout(
        &self,
        model: &Model,
        graph: &str,
        micro_batches: usize,
    ) -> Result<Layout> {
        if micro_batches == 0 {
            return Err(Error::Invalid("there must be at least one micro-batch".to_owned()));
        }
        let (graph, folding) = (model.wiring(graph)?.clone(), self.folding(model)?);
        Ok(Layout::new(model, graph, &self.placement, &folding, micro_batches, self.replicas))
    }
}

/// A plan is a checked schedule for one run of a graph, with its simulated time and memory.
///
/// Making one touches no device, so a split may name more devices than the machine has.
pub struct Plan {
    pub(crate) layout: Layout,
    pub(crate) lists: Vec<Vec<Action>>,
    pub(crate) graph_room: GraphRoom,
    simulation: Simulation,
    peak_bytes: Vec<u64>,
}

/// This is a layer of a planned graph.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct PlacedLayer {
    /// The name is `group[index]`, or `loss`.
    pub name: String,
    /// This is the layer's logical device.
    pub device: usize,
    /// These are the earlier layers whose outputs the layer reads, by their places in [`Plan::layers`].
    pub inputs: Vec<usize>,
}

impl Plan {
    /// Plans an update if the graph ends in a loss, and a forward run if it does not.
    pub fn new(
        model: &Model,
        split: &Split,
        graph: &str,
        micro_batches: usize,
        rows: usize,
    ) -> Result<Self> {
        let logical_count = split.placement.device_count();
        let budgets = split.budgets.clone().unwrap_or_else(|| vec![u64::MAX; logical_count]);
        if budgets.len() != logical_count {
            let given = budgets.len();
            return Err(Error::Invalid(format!(
                "{given} budgets for {logical_count} logical devices"
            )));
        }
        let layout = split.layout(model, graph, micro_batches)?;
        let costs = split.costs_of(model, &layout, rows)?;
        let best = search::search(&costs, &budgets, split.schedule, split.recompute)?;
        let (lists, simulation) = (best.lists, best.simulation);
        let (mut graph_room, mut peak_bytes) =
            (GraphRoom::default(), simulation.peak_bytes.clone());
        if split.cuda_graphs && split.counts_launches() {
            graph_room = GraphRoom::new(model, &costs, &lists);
            for ((peak, wanted), budget) in
                peak_bytes.iter_mut().zip(&graph_room.wanted).zip(budgets)
            {
                *peak = budget.min(*peak + wanted);
            }
        }
        Ok(Self { layout, lists, graph_room, simulation, peak_bytes })
    }

    /// Creates a plan with a layout and no actions, for whoever runs them one by one.
    pub(crate) fn unscheduled(layout: Layout) -> Self {
        let (lists, graph_room, simulation, peak_bytes) = Default::default();
        Self { layout, lists, graph_room, simulation, peak_bytes }
    }

    /// Returns the graph's layers, producers before consumers.
    pub fn layers(&self, model: &Model) -> Vec<PlacedLayer> {
        let Layout { graph, nodes, .. } = &self.layout;
        let placed = |node: usize| PlacedLayer {
            name: model.layers[graph.nodes[node].layer.0].label.clone(),
            device: nodes[node].logical,
            inputs: graph.producers(node).collect::<BTreeSet<_>>().into_iter().collect(),
        };
        (0..graph.nodes.len()).map(placed).collect()
    }

    /// Returns the simulated actions of every device, timed from the start of the run.
    pub fn timeline(&self, model: &Model) -> Vec<Span> {
        let mut spans = Vec::new();
        for (device, (list, times)) in self.lists.iter().zip(&self.simulation.times).enumerate() {
            for (&action, &(start, end)) in
                list.iter().filter(|action| action.computes()).zip(times)
            {
                let [start, duration] = [start, end - start].map(Duration::from_nanos);
                spans.push(Span::of(model, &self.layout, device, action, start, duration));
            }
        }
        spans
    }

    /// Returns the simulated time from the first forward pass to the end of the last action.
    pub fn seconds(&self) -> f64 {
        self.simulation.length as f64 / 1e9
    }

    /// Returns, per physical device of every replica, the share of [`Self::seconds`] in which it
    /// computes nothing.
    pub fn idle_shares(&self) -> Vec<f64> {
        let length = self.simulation.length.max(1) as f64;
        self.simulation.busy.iter().map(|&busy| 1.0 - busy as f64 / length).collect()
    }

    /// Returns, per logical device, the predicted peak of temporary memory, with what CUDA graphs may
    /// take.
    pub fn peak_bytes(&self) -> &[u64] {
        &self.peak_bytes
    }

    /// Returns what [`Self::peak_bytes`] does, without the CUDA graphs.
    pub(crate) fn plain_peak_bytes(&self) -> &[u64] {
        &self.simulation.peak_bytes
    }

    /// Returns the share of first forward passes that run a second time, to save memory.
    pub fn recomputed_share(&self) -> f64 {
        let count = |verbs: &[&str]| {
            self.lists.iter().flatten().filter(|action| verbs.contains(&action.verb())).count()
        };
        count(&["recompute", "replay"]) as f64 / count(&["forward"]).max(1) as f64
    }
}
