//! The memory that a plan sets aside for CUDA graphs.
//!
//! A graph keeps its memory between replays, and a layer needs one *slot* of it for each micro-batch
//! that it has under way. Graphs get what the budgets leave beside the plan, which stays whole, so
//! any pass can still run without one.

use super::action::{Action, Retain};
use super::costs::Costs;
use crate::Model;

/// libtorch's allocator takes memory for blocks up to this size in segments of twice that, and for
/// larger ones in segments of at least the next.
const SMALL_BLOCK: u64 = 1 << 20;
const LARGE_SEGMENT: u64 = 20 << 20;

/// These are upper bounds on the bytes that one node's graphs need.
#[derive(Clone, Copy, Default)]
pub struct GraphNeeds {
    /// One more recording takes this much, in a new slot or not.
    pub slot: u64,
    /// Comparing a recording with the plain pass takes this much meanwhile.
    pub check: u64,
}

#[derive(Default)]
pub struct GraphRoom {
    pub of_node: Vec<GraphNeeds>,
    /// This is, per logical device, what graphs for all of its passes would take.
    pub wanted: Vec<u64>,
}

impl GraphRoom {
    pub fn new(model: &Model, costs: &Costs, lists: &[Vec<Action>]) -> Self {
        let layout = costs.layout;
        let of_node: Vec<_> =
            (0..layout.nodes.len()).map(|node| needs(model, costs, node)).collect();
        let (mut lasting, mut passing) =
            (vec![0; layout.logical_count], vec![0; layout.logical_count]);
        for (node, slots) in slots(lists, layout.nodes.len()).into_iter().enumerate() {
            let (GraphNeeds { slot, check }, logical) = (of_node[node], layout.nodes[node].logical);
            if slots > 0 {
                lasting[logical] += slots * slot;
                passing[logical] = (slot + check).max(passing[logical]);
            }
        }
        Self { of_node, wanted: lasting.iter().zip(passing).map(|(a, b)| a + b).collect() }
    }
}

fn needs(model: &Model, costs: &Costs, node: usize) -> GraphNeeds {
    let (layout, cost) = (costs.layout, &costs.of_node[node]);
    let outputs = layout.graph.nodes[node].output_count as u64 * cost.output_bytes;
    let ends = costs.retained_bytes(node, Retain::Inputs) + outputs;
    let most = [
        cost.forward_scratch_bytes,
        cost.saved_bytes + cost.input_backward_scratch_bytes,
        cost.deferred_bytes + cost.weight_backward_scratch_bytes,
    ];
    // Inputs, outputs and the gradients of both stay where they are through all three passes.
    let passes = 2 * ends + most.into_iter().max().unwrap_or(0);
    let trained = model.trainable(layout.graph.nodes[node].layer);
    let sums: u64 = trained.map(|parameter| model.parameters[parameter.0].bytes()).sum();
    let sums = if layout.nodes[node].backward { sums } else { 0 };
    let segments = 2 * SMALL_BLOCK + if passes > SMALL_BLOCK { LARGE_SEGMENT } else { 0 };
    GraphNeeds {
        // What a pool has freed seldom fits the next block exactly.
        slot: passes + passes / 2 + segments,
        check: passes + 3 * ends + 3 * sums,
    }
}

/// Returns, per node, the most micro-batches that any replica has between a forward pass and its end.
fn slots(lists: &[Vec<Action>], nodes: usize) -> Vec<u64> {
    let mut most = vec![0; nodes];
    for list in lists {
        let mut taken = vec![0; nodes];
        for &action in list {
            match action {
                Action::Forward { node, retain: Retain::Activations, .. }
                | Action::Recompute { node, .. } => {
                    taken[node] += 1;
                    most[node] = most[node].max(taken[node]);
                }
                Action::Forward { node, .. } => most[node] = most[node].max(taken[node] + 1),
                Action::WeightBackward { node, .. } => taken[node] -= 1,
                _ => {}
            }
        }
    }
    most
}
