//! The time and bytes of actions and messages, from the layers' costs.

use super::action::{Action, Message, Retain};
use super::layout::Layout;
use crate::LayerCost;

/// Times are whole numbers, so that equal costs give exact ties.
pub type Nanoseconds = u64;

pub struct Costs<'a> {
    pub layout: &'a Layout,
    /// There is one cost for each node.
    pub of_node: Vec<LayerCost>,
    pub transfer_latency: f64,
    pub transfer_bytes_per_second: f64,
}

impl Costs<'_> {
    /// Charges this many seconds to the passes at both ends of each message between physical devices,
    /// and to the step for each of the replicas' collectives.
    pub fn add_overhead(&mut self, seconds: f64) {
        let Layout { graph, nodes, replicas, .. } = self.layout;
        for edge in 0..graph.edges.len() {
            let ends = [graph.producer(edge), graph.edges[edge].consumer];
            for end in
                ends.into_iter().filter(|_| nodes[ends[0]].physical != nodes[ends[1]].physical)
            {
                self.of_node[end].forward += seconds;
                self.of_node[end].input_backward += seconds;
            }
        }
        for (cost, _) in self
            .of_node
            .iter_mut()
            .zip(nodes)
            .filter(|(_, it)| it.own_bucket.is_some() && *replicas > 1)
        {
            // A replica takes only its share of a step.
            cost.step += 2.0 * seconds * *replicas as f64;
        }
    }

    pub fn duration(&self, device: usize, action: Action) -> Nanoseconds {
        let Some(node) = action.node() else {
            if action != Action::Step {
                return 0;
            }
            let Layout { nodes, physical_count, replicas, .. } = self.layout;
            let here = nodes
                .iter()
                .zip(&self.of_node)
                .filter(|(node, _)| node.physical == device % physical_count);
            return nanoseconds(here.map(|(_, cost)| cost.step).sum::<f64>() / *replicas as f64);
        };
        let cost = &self.of_node[node];
        nanoseconds(match action {
            Action::Loss { .. } => cost.forward + cost.input_backward + cost.weight_backward,
            Action::InputBackward { .. } => cost.input_backward,
            Action::WeightBackward { .. } => cost.weight_backward,
            _ => cost.forward,
        })
    }

    /// Returns the most that a node's action takes beyond what is held when it starts.
    pub fn working_bytes(&self, node: usize, action: Action) -> u64 {
        let cost = &self.of_node[node];
        match action {
            Action::InputBackward { .. } => cost.input_backward_scratch_bytes,
            Action::WeightBackward { .. } => cost.weight_backward_scratch_bytes,
            _ => cost.forward_scratch_bytes.max(cost.saved_bytes + cost.output_bytes),
        }
    }

    /// Returns the size of a value or of its gradient.
    pub fn edge_bytes(&self, edge: usize) -> u64 {
        self.of_node[self.layout.graph.producer(edge)].output_bytes
    }

    /// Returns how long a value or its gradient travels, which is no time within a physical device.
    pub fn edge_delay(&self, edge: usize) -> Nanoseconds {
        let Layout { graph, nodes, .. } = self.layout;
        if nodes[graph.producer(edge)].physical == nodes[graph.edges[edge].consumer].physical {
            return 0;
        }
        self.latency() + self.sending_time(self.edge_bytes(edge))
    }

    pub fn latency(&self) -> Nanoseconds {
        nanoseconds(self.transfer_latency)
    }

    pub fn sending_time(&self, bytes: u64) -> Nanoseconds {
        nanoseconds(bytes as f64 / self.transfer_bytes_per_second)
    }

    /// Returns the bytes that a device sends for the message. In a collective it keeps its own run.
    pub fn message_bytes(&self, message: Message) -> u64 {
        let whole = || 4 * self.layout.known_length(message).unwrap_or(0) as u64;
        match message {
            Message::Value { edge, .. } | Message::Gradient { edge, .. } => self.edge_bytes(edge),
            Message::Share { .. } | Message::Weights { .. } => whole(),
            Message::Done(_) => whole() - whole() / self.layout.replicas as u64,
        }
    }

    /// Returns what a node holds for one micro-batch between its forward and backward passes.
    pub fn retained_bytes(&self, node: usize, retain: Retain) -> u64 {
        let inputs = || self.layout.graph.incoming(node).map(|edge| self.edge_bytes(edge)).sum();
        match retain {
            Retain::Nothing => 0,
            Retain::Inputs => inputs(),
            Retain::Activations => self.of_node[node].saved_bytes + inputs(),
        }
    }
}

fn nanoseconds(seconds: f64) -> Nanoseconds {
    (seconds * 1e9).round() as Nanoseconds
}
