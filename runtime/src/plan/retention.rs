//! Which activations are kept, which are recomputed, and which micro-batches are replayed.

use super::action::{Pass, Retain};
use super::costs::Costs;
use super::layout::Layout;
use super::stages::Stage;

/// A retention says what each forward pass keeps. The early micro-batches get the memory, because they
/// run backward first and so free it first.
pub struct Retention {
    /// This says, per node, how many leading micro-batches keep their activations. The others keep
    /// inputs.
    kept: Vec<usize>,
    /// Micro-batches from this one on retain nothing at first, and are replayed.
    pub replay_from: usize,
}

/// A strategy is a way to choose a [`Retention`] for the room that each logical device has.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    KeepAll,
    RecomputeAsNeeded,
    /// Every layer is recomputed on the devices whose room is limited.
    RecomputeWhereShort,
    RecomputeAll,
    /// This and `ReplayAll` apply only under a whole-batch loss.
    ReplayAsNeeded,
    ReplayAll,
}

impl Strategy {
    /// Returns the strategy that this one comes to when room is unlimited.
    pub fn given_all_room(self) -> Self {
        match self {
            Self::RecomputeAsNeeded | Self::RecomputeWhereShort | Self::ReplayAsNeeded => {
                Self::KeepAll
            }
            other => other,
        }
    }
}

impl Retention {
    /// Chooses what to keep in that room. `all_in_flight` says that every micro-batch runs forward
    /// before any runs backward.
    pub fn choose(
        strategy: Strategy,
        costs: &Costs,
        stages: &[Stage],
        room: &[u64],
        all_in_flight: bool,
    ) -> Self {
        let (nodes, micro_batches) = (costs.layout.nodes.len(), costs.layout.turns());
        let mut retention = Self { kept: vec![micro_batches; nodes], replay_from: micro_batches };
        match strategy {
            Strategy::KeepAll => {}
            Strategy::RecomputeAll => retention.kept.fill(0),
            Strategy::RecomputeWhereShort => {
                let short = costs.layout.nodes.iter().map(|node| room[node.logical] < u64::MAX);
                retention.kept = short.map(|short| if short { 0 } else { micro_batches }).collect();
            }
            Strategy::ReplayAll => retention.replay_from = 0,
            Strategy::RecomputeAsNeeded => {
                for (logical, &room) in room.iter().enumerate() {
                    let in_flight = |stage: &Stage| match all_in_flight {
                        true => micro_batches,
                        false => stage.depth.min(micro_batches),
                    };
                    let holders = retaining(costs.layout, stages, logical)
                        .map(|(stage, node)| (node, in_flight(stage) as u64));
                    retention.recompute_to_fit(costs, holders.collect(), room, all_in_flight);
                }
            }
            Strategy::ReplayAsNeeded => {
                for (logical, &room) in room.iter().enumerate() {
                    let each: u64 = retaining(costs.layout, stages, logical)
                        .map(|(_, node)| costs.retained_bytes(node, Retain::Activations))
                        .sum();
                    let fitting = room.checked_div(each).unwrap_or(u64::MAX);
                    retention.replay_from = fitting.min(retention.replay_from as u64) as usize;
                }
            }
        }
        retention
    }

    pub fn retain(&self, layout: &Layout, node: usize, micro_batch: usize, pass: Pass) -> Retain {
        let replayed = micro_batch >= self.replay_from;
        if !layout.nodes[node].backward || (replayed && pass == Pass::First) {
            Retain::Nothing
        } else if self.recomputes(node, micro_batch) {
            Retain::Inputs
        } else {
            Retain::Activations
        }
    }

    /// Returns whether the node is recomputed for that micro-batch. A replay is a second forward pass
    /// already, so it is never followed by a third.
    pub fn recomputes(&self, node: usize, micro_batch: usize) -> bool {
        (self.kept[node]..self.replay_from).contains(&micro_batch)
    }

    /// Gives up the activations that free the most bytes per second of recomputation. `holders`
    /// pairs each node of one device with the number of its micro-batches in flight.
    fn recompute_to_fit(
        &mut self,
        costs: &Costs,
        mut holders: Vec<(usize, u64)>,
        room: u64,
        all_in_flight: bool,
    ) {
        let held =
            |&(node, count): &(usize, u64)| count * costs.retained_bytes(node, Retain::Activations);
        let mut excess = holders.iter().map(held).sum::<u64>().saturating_sub(room);
        holders.retain(|&(node, _)| costs.of_node[node].saved_bytes > 0);
        let gain = |&(node, count): &(usize, u64)| {
            let cost = &costs.of_node[node];
            (count * cost.saved_bytes) as f64 / cost.forward
        };
        holders.sort_by(|a, b| gain(b).total_cmp(&gain(a)));
        for (node, count) in holders {
            if excess == 0 {
                break;
            }
            let saved = costs.of_node[node].saved_bytes;
            // With a sliding window in flight, a node saves only if none of its passes keeps.
            let dropped = if all_in_flight { excess.div_ceil(saved).min(count) } else { count };
            self.kept[node] = (count - dropped) as usize;
            excess = excess.saturating_sub(dropped * saved);
        }
    }
}

/// Returns the nodes of a logical device that hold memory per micro-batch.
fn retaining<'a>(
    layout: &'a Layout,
    stages: &'a [Stage],
    logical: usize,
) -> impl Iterator<Item = (&'a Stage, usize)> {
    let here = stages.iter().filter(move |stage| stage.logical == logical && !stage.barrier);
    let nodes = here.flat_map(|stage| stage.nodes.iter().map(move |&node| (stage, node)));
    nodes.filter(|&(_, node)| layout.nodes[node].backward)
}
