//! Groups a graph's nodes into stages, the pieces that the scheduler puts in order.

use super::costs::{Costs, Nanoseconds};

/// A stage is a run of nodes on one logical device that no path leaves and re-enters.
pub struct Stage {
    /// The nodes are in graph order.
    pub nodes: Vec<usize>,
    pub logical: usize,
    pub physical: usize,
    pub producers: Vec<Neighbour>,
    pub consumers: Vec<Neighbour>,
    /// This is the most physical devices that a micro-batch visits from here on, this one included. It
    /// is how many micro-batches the stage must have in flight to keep them all busy.
    pub depth: usize,
    /// This says whether the stage is a whole-batch loss.
    pub barrier: bool,
    pub backward: bool,
    pub replays: bool,
}

#[derive(Clone, Copy)]
pub struct Neighbour {
    pub stage: usize,
    pub delay: Nanoseconds,
}

/// Returns the graph's stages, producers before their consumers.
///
/// A node joins a stage only if that makes the stage wait for nothing new. So two towers stay
/// apart even where they share a device, and neither holds up the other.
pub fn stages(costs: &Costs) -> Vec<Stage> {
    let (layout, graph) = (costs.layout, &costs.layout.graph);
    let mut stages: Vec<Stage> = Vec::new();
    let mut stage_of: Vec<usize> = Vec::new();
    // `follows[a][b]`: stage `a` is stage `b`, or comes after it on some path.
    let mut follows: Vec<Vec<bool>> = Vec::new();
    for (node, placed) in layout.nodes.iter().enumerate() {
        let barrier = graph.barrier() == Some(node);
        let producers: Vec<usize> = graph.producers(node).map(|from| stage_of[from]).collect();
        let joined = producers.iter().copied().max().filter(|&latest| {
            let waits_for_nothing_new = producers.iter().all(|&other| follows[latest][other]);
            !barrier && stages[latest].logical == placed.logical && waits_for_nothing_new
        });
        let index = joined.unwrap_or(stages.len());
        if joined.is_none() {
            let inherited = |other| producers.iter().any(|&producer| follows[producer][other]);
            follows.push((0..layout.nodes.len()).map(|s| s == index || inherited(s)).collect());
            stages.push(Stage {
                nodes: Vec::new(),
                logical: placed.logical,
                physical: placed.physical,
                producers: Vec::new(),
                consumers: Vec::new(),
                depth: 1,
                barrier,
                backward: false,
                replays: false,
            });
        }
        stage_of.push(index);
        stages[index].nodes.push(node);
        stages[index].backward |= placed.backward;
        stages[index].replays |= placed.replays;
        for (edge, &producer) in graph.incoming(node).zip(&producers) {
            if producer != index {
                let delay = costs.edge_delay(edge);
                stages[index].producers.push(Neighbour { stage: producer, delay });
                stages[producer].consumers.push(Neighbour { stage: index, delay });
            }
        }
    }
    for index in (0..stages.len()).rev() {
        let through = |consumer: &Neighbour| {
            let next = &stages[consumer.stage];
            next.depth + usize::from(next.physical != stages[index].physical)
        };
        stages[index].depth = stages[index].consumers.iter().map(through).max().unwrap_or(1);
    }
    stages
}
