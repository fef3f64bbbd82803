use std::time::Duration;

use crate::Model;
use crate::plan::{Action, Layout};

/// One action of one device, measured or simulated. Waiting for its inputs is not part of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Span {
    /// The physical device.
    pub device: usize,
    /// What it did: `forward`, `replay`, `recompute`, `whole-batch loss`, `input backward`,
    /// `weight backward`, `reduce`, `step` or `refresh`.
    pub action: &'static str,
    /// The layer, as `group[index]`, if the action has one.
    pub layer: Option<String>,
    /// The micro-batch, if the action has one.
    pub micro_batch: Option<usize>,
    /// Since the pipeline was made, or since the simulation began.
    pub start: Duration,
    /// How long it took.
    pub duration: Duration,
}

impl Span {
    pub(crate) fn of(
        model: &Model,
        layout: &Layout,
        device: usize,
        action: Action,
        start: Duration,
        duration: Duration,
    ) -> Self {
        Self {
            device,
            action: action.verb(),
            layer: action
                .node()
                .map(|node| model.layers[layout.graph.nodes[node].layer.0].label.clone()),
            micro_batch: action.node_and_micro_batch().map(|(_, micro_batch)| micro_batch),
            start,
            duration,
        }
    }
}
