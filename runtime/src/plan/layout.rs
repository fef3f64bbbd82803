//! A graph laid over devices for one update: which messages each action needs and yields.
//!
//! The planner, the simulator and the executor all take the dataflow from here, so they cannot
//! disagree about which messages exist.

use std::sync::Arc;

use super::action::{Action, Message, Pass};
use super::placement::Placement;
use crate::model::Wiring;
use crate::{LayerId, Model, Parameter};

pub struct Layout {
    pub graph: Arc<Wiring>,
    pub micro_batches: usize,
    pub logical_count: usize,
    pub physical_count: usize,
    pub nodes: Vec<PlacedNode>,
    /// Parameters that train and that several layers use.
    tied: Vec<Tied>,
}

pub struct PlacedNode {
    pub logical: usize,
    pub physical: usize,
    /// Whether a gradient can flow from the loss through this node to a parameter that trains.
    pub backward: bool,
    /// Whether a replay runs this node: it has a backward pass, or feeds one that does.
    pub replays: bool,
}

/// The way of a value or of its gradient.
pub struct Route<'a> {
    pub edge: usize,
    pub maker: &'a PlacedNode,
    pub user: &'a PlacedNode,
}

struct Tied {
    parameter: Parameter,
    /// Physical devices with a copy, the owner first.
    holders: Vec<usize>,
    /// The nodes that can add to its gradient, in graph order.
    nodes: Vec<usize>,
}

impl Layout {
    pub fn new(
        model: &Model,
        graph: Arc<Wiring>,
        placement: &Placement,
        physical_of_logical: &[usize],
        micro_batches: usize,
    ) -> Self {
        let count = graph.nodes.len();
        let mut follows_training = vec![false; count];
        for node in 0..count {
            follows_training[node] = model.trainable(graph.nodes[node].layer).next().is_some()
                || graph.producers(node).any(|producer| follows_training[producer]);
        }
        let (mut backward, mut replays) = (vec![false; count], vec![false; count]);
        for node in (0..count).rev() {
            let feeds = |flags: &[bool]| graph.consumers(node).any(|consumer| flags[consumer]);
            backward[node] = follows_training[node] && (graph.is_loss(node) || feeds(&backward));
            replays[node] = !graph.is_loss(node) && (backward[node] || feeds(&replays));
        }
        let physical = |layer: LayerId| physical_of_logical[placement.of(layer)];
        let place = |node: usize| PlacedNode {
            logical: placement.of(graph.nodes[node].layer),
            physical: physical(graph.nodes[node].layer),
            backward: backward[node],
            replays: replays[node],
        };
        let nodes = (0..count).map(place).collect();

        let mut tied = Vec::new();
        for (index, spec) in model.parameters.iter().enumerate() {
            if spec.frozen || spec.users.len() == 1 {
                continue;
            }
            let mut holders = Vec::new();
            for holder in spec.users.iter().map(|&user| physical(user)) {
                if !holders.contains(&holder) {
                    holders.push(holder);
                }
            }
            let adds =
                |&node: &usize| backward[node] && spec.users.contains(&graph.nodes[node].layer);
            let nodes = (0..count).filter(adds).collect();
            tied.push(Tied { parameter: Parameter(index), holders, nodes });
        }
        Self {
            micro_batches,
            logical_count: placement.device_count(),
            physical_count: physical_of_logical.iter().max().map_or(1, |highest| highest + 1),
            nodes,
            tied,
            graph,
        }
    }

    /// What must be in the mailbox of `device` before the action can run. The action removes it.
    pub fn needs(&self, device: usize, action: Action) -> Vec<Message> {
        match action {
            Action::Forward { node, micro_batch, pass, .. } => {
                let edges = self.graph.incoming(node);
                edges.map(|edge| Message::Value { edge, micro_batch, pass }).collect()
            }
            Action::Loss { node } => {
                let pass = Pass::First;
                let value = |(edge, micro_batch)| Message::Value { edge, micro_batch, pass };
                self.in_every_micro_batch(self.graph.incoming(node)).map(value).collect()
            }
            Action::InputBackward { node, micro_batch } => {
                let edges = self.with_gradients(self.graph.nodes[node].outgoing.iter().copied());
                edges.map(|edge| Message::Gradient { edge, micro_batch }).collect()
            }
            Action::Send { message, .. } => vec![message],
            Action::Reduce => self.owned_by(device).flat_map(Tied::gradients).collect(),
            Action::Refresh => {
                let copies = self.tied.iter().flat_map(Tied::weights);
                copies.filter(|&copy| self.destination(copy) == device).collect()
            }
            _ => Vec::new(),
        }
    }

    /// What the action leaves in the mailbox of `device`.
    pub fn yields(&self, device: usize, action: Action) -> Vec<Message> {
        let tied_gradients = |node: usize| {
            let used = self.tied.iter().filter(move |tied| tied.nodes.contains(&node));
            used.map(move |tied| Message::TiedGradient { parameter: tied.parameter, node })
        };
        match action {
            Action::Forward { node, micro_batch, pass, .. } => {
                let edges = self.graph.nodes[node].outgoing.iter().copied();
                let wanted = |&edge: &usize| {
                    pass == Pass::First || self.nodes[self.graph.edges[edge].consumer].replays
                };
                edges
                    .filter(wanted)
                    .map(|edge| Message::Value { edge, micro_batch, pass })
                    .collect()
            }
            Action::Loss { node } => {
                let edges = self.with_gradients(self.graph.incoming(node));
                let gradient = |(edge, micro_batch)| Message::Gradient { edge, micro_batch };
                self.in_every_micro_batch(edges).map(gradient).chain(tied_gradients(node)).collect()
            }
            Action::InputBackward { node, micro_batch } => {
                let edges = self.with_gradients(self.graph.incoming(node));
                edges.map(|edge| Message::Gradient { edge, micro_batch }).collect()
            }
            Action::WeightBackward { node, micro_batch }
                if micro_batch + 1 == self.micro_batches =>
            {
                tied_gradients(node).collect()
            }
            Action::Step => self.owned_by(device).flat_map(Tied::weights).collect(),
            _ => Vec::new(),
        }
    }

    /// `None` for the messages of tied parameters, which are not temporary memory.
    pub fn route(&self, message: Message) -> Option<Route<'_>> {
        let (Message::Value { edge, .. } | Message::Gradient { edge, .. }) = message else {
            return None;
        };
        let (producer, consumer) =
            (&self.nodes[self.graph.producer(edge)], &self.nodes[self.graph.edges[edge].consumer]);
        Some(match message {
            Message::Value { .. } => Route { edge, maker: producer, user: consumer },
            _ => Route { edge, maker: consumer, user: producer },
        })
    }

    /// The physical device whose action needs the message.
    pub fn destination(&self, message: Message) -> usize {
        let destination = match message {
            Message::TiedGradient { parameter, .. } => self
                .tied
                .iter()
                .find(|tied| tied.parameter == parameter)
                .map(|tied| tied.holders[0]),
            Message::TiedWeight { holder, .. } => Some(holder),
            _ => self.route(message).map(|route| route.user.physical),
        };
        destination.expect("only tied parameters travel")
    }

    fn with_gradients(
        &self,
        edges: impl Iterator<Item = usize> + Clone,
    ) -> impl Iterator<Item = usize> + Clone {
        edges.filter(|&edge| {
            let (producer, consumer) = (self.graph.producer(edge), self.graph.edges[edge].consumer);
            self.nodes[producer].backward && self.nodes[consumer].backward
        })
    }

    /// Micro-batch 0 comes first, since its backward pass does.
    fn in_every_micro_batch(
        &self,
        edges: impl Iterator<Item = usize> + Clone,
    ) -> impl Iterator<Item = (usize, usize)> {
        let pairs = move |micro_batch| edges.clone().map(move |edge| (edge, micro_batch));
        (0..self.micro_batches).flat_map(pairs)
    }

    fn owned_by(&self, device: usize) -> impl Iterator<Item = &Tied> {
        self.tied.iter().filter(move |tied| tied.holders[0] == device)
    }
}

impl Tied {
    fn gradients(&self) -> impl Iterator<Item = Message> {
        self.nodes.iter().map(|&node| Message::TiedGradient { parameter: self.parameter, node })
    }

    fn weights(&self) -> impl Iterator<Item = Message> {
        let copies = self.holders[1..].iter();
        copies.map(|&holder| Message::TiedWeight { parameter: self.parameter, holder })
    }
}
