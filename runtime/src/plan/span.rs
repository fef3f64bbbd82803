use std::time::Duration;

use super::{Action, Layout};
use crate::Model;

/// A span is one action of one device, measured or simulated. Waiting for its inputs is not part of it.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Span {
    /// This is the index of the physical device.
    pub device: usize,
    /// This says what the device did: `forward`, `replay`, `recompute`, `whole-batch loss`,
    /// `input backward`, `weight backward`, `reduce`, `step` or `refresh`.
    pub action: &'static str,
    /// This is the layer, as `group[index]`, if the action has one.
    pub layer: Option<String>,
    /// This is the micro-batch, if the action has one.
    pub micro_batch: Option<usize>,
    /// The start counts from when the pipeline was made, or from when the simulation began.
    pub start: Duration,
    /// This is how long the action took.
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
