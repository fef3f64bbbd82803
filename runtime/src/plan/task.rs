//! A stage's piece of work on one micro-batch, and the per-layer actions that it stands for.

use super::action::{Action, Pass};
use super::layout::Layout;
use super::retention::Retention;
use super::stages::Stage;

#[derive(Debug, Clone, Copy)]
pub struct Task {
    pub stage: usize,
    pub micro_batch: usize,
    pub phase: Phase,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    Forward(Pass),
    Loss,
    Recompute,
    /// `recomputed` says that a `Recompute` task came first. Otherwise each layer is recomputed just
    /// before its own backward pass, so that only one layer's activations are live at a time.
    Backward {
        recomputed: bool,
        with_weights: bool,
    },
    Weights,
}

impl Task {
    pub fn actions(self, layout: &Layout, stage: &Stage, retention: &Retention) -> Vec<Action> {
        let micro_batch = self.micro_batch;
        let nodes = stage.nodes.iter().copied();
        let backward_nodes = nodes.clone().rev().filter(|&node| layout.nodes[node].backward);
        let recompute = |node| {
            retention
                .recomputes(node, micro_batch)
                .then_some(Action::Recompute { node, micro_batch })
        };
        let weights = |node| Action::WeightBackward { node, micro_batch };
        match self.phase {
            Phase::Forward(pass) => nodes
                .filter(|&node| pass == Pass::First || layout.nodes[node].replays)
                .map(|node| {
                    let retain = retention.retain(layout, node, micro_batch, pass);
                    Action::Forward { node, micro_batch, pass, retain }
                })
                .collect(),
            Phase::Loss => nodes.map(|node| Action::Loss { node }).collect(),
            Phase::Recompute => backward_nodes.filter_map(recompute).collect(),
            Phase::Backward { recomputed, with_weights } => backward_nodes
                .flat_map(|node| {
                    let inputs = Action::InputBackward { node, micro_batch };
                    let again = recompute(node).filter(|_| !recomputed);
                    [again, Some(inputs), with_weights.then(|| weights(node))]
                })
                .flatten()
                .collect(),
            Phase::Weights => backward_nodes.map(weights).collect(),
        }
    }
}
