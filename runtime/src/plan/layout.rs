//! A graph laid over devices for one update: which messages each action needs and yields.
//!
//! The planner, the simulator and the executor all take the dataflow from here, so they cannot
//! disagree about which messages exist.
//!
//! Replicas take the micro-batches in turn, and a whole-batch loss runs in the first replica alone.
//! A *device* here counts across replicas: physical device `p` of replica `r` is
//! `r * physical_count + p`.

use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::action::{Action, Message, Pass};
use super::buckets::{Bucket, buckets};
use super::placement::Placement;
use crate::model::{Input, Wiring};
use crate::{LayerId, Model};

pub type Messages = SmallVec<[Message; 2]>;

pub struct Layout {
    pub graph: Arc<Wiring>,
    /// This counts the micro-batches of all replicas together.
    pub micro_batches: usize,
    pub replicas: usize,
    /// The logical and the physical devices are counted in one replica.
    pub logical_count: usize,
    pub physical_count: usize,
    pub nodes: Vec<PlacedNode>,
    pub buckets: Vec<Bucket>,
}

pub struct PlacedNode {
    pub logical: usize,
    pub physical: usize,
    /// This says whether a gradient can flow from the loss through this node to a parameter that
    /// trains.
    pub backward: bool,
    /// This says whether a replay runs this node: it has a backward pass, or feeds one that does.
    pub replays: bool,
    /// The node adds to the gradients of these buckets.
    buckets: Vec<usize>,
}

impl PlacedNode {
    /// Returns whether any of the node's gradient sums leaves in a message.
    pub fn shares_gradients(&self) -> bool {
        !self.buckets.is_empty()
    }
}

/// A route is the way of a value or of its gradient.
pub struct Route {
    pub edge: usize,
    pub maker: Place,
    pub user: Place,
}

/// A place is a logical device of one replica.
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub logical: usize,
    pub device: usize,
}

impl Layout {
    pub fn new(
        model: &Model,
        graph: Arc<Wiring>,
        placement: &Placement,
        physical_of_logical: &[usize],
        micro_batches: usize,
        replicas: usize,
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
        let physical_count = physical_of_logical.iter().max().map_or(1, |highest| highest + 1);
        let physical = |layer: LayerId| physical_of_logical[placement.of(layer)];
        let place = |node: usize| PlacedNode {
            logical: placement.of(graph.nodes[node].layer),
            physical: physical(graph.nodes[node].layer),
            backward: backward[node],
            replays: replays[node],
            buckets: Vec::new(),
        };
        let mut nodes: Vec<_> = (0..count).map(place).collect();

        let shares = |users: &[LayerId]| {
            let adds = |&node: &usize| backward[node] && users.contains(&graph.nodes[node].layer);
            let adding: Vec<_> = (0..count).filter(adds).collect();
            let working = 0..replicas.min(micro_batches);
            let all = working.flat_map(|replica| adding.iter().map(move |&node| (replica, node)));
            all.filter(|&(replica, node)| replica == 0 || graph.barrier() != Some(node)).collect()
        };
        let device = |replica, layer| replica * physical_count + physical(layer);
        let buckets = buckets(model, replicas, device, shares);
        for (index, bucket) in buckets.iter().enumerate() {
            let first_replica = bucket.shares.iter().filter(|(replica, _)| *replica == 0);
            first_replica.for_each(|&(_, node)| nodes[node].buckets.push(index));
        }
        let logical_count = placement.device_count();
        Self { micro_batches, replicas, logical_count, physical_count, nodes, buckets, graph }
    }

    pub fn device_count(&self) -> usize {
        self.replicas * self.physical_count
    }

    /// Returns the most micro-batches that one replica has.
    pub fn turns(&self) -> usize {
        self.micro_batches.div_ceil(self.replicas)
    }

    /// Returns where the node deals with that micro-batch.
    pub fn place(&self, node: usize, micro_batch: usize) -> Place {
        let PlacedNode { logical, physical, .. } = self.nodes[node];
        let alone = self.replicas == 1 || self.graph.barrier() == Some(node);
        let replica = if alone { 0 } else { micro_batch % self.replicas };
        Place { logical, device: replica * self.physical_count + physical }
    }

    /// Returns the fields of that micro-batch that layers on these devices read.
    pub fn fields(&self, micro_batch: usize, here: impl Fn(usize) -> bool) -> Vec<String> {
        let nodes = self.graph.nodes.iter().enumerate();
        let nodes = nodes.filter(|&(node, _)| here(self.place(node, micro_batch).device));
        let inputs: Vec<_> = nodes.flat_map(|(_, node)| &node.inputs).collect();
        let is_read = |field: &&String| {
            inputs.iter().any(|input| matches!(input, Input::Field(name) if name == *field))
        };
        self.graph.fields.iter().filter(is_read).cloned().collect()
    }

    /// Returns what must be in the mailbox of `device` before the action can run. The action removes
    /// it.
    pub fn needs(&self, device: usize, action: Action) -> Messages {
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
            Action::Send { message, .. } => smallvec![message],
            Action::Reduce => {
                let shares = |bucket: usize| {
                    let shares = self.buckets[bucket].shares.iter();
                    shares.map(move |&(replica, node)| Message::Share { bucket, replica, node })
                };
                self.owned_by(device).flat_map(shares).collect()
            }
            Action::Refresh => (0..self.buckets.len())
                .filter(|&bucket| self.buckets[bucket].holders.contains(&device))
                .map(|bucket| Message::Weights { bucket, holder: device })
                .collect(),
            _ => Messages::new(),
        }
    }

    /// Returns what the action leaves in the mailbox of `device`.
    pub fn yields(&self, device: usize, action: Action) -> Messages {
        let shares = |node: usize| {
            let (buckets, replica) = (&self.nodes[node].buckets, device / self.physical_count);
            buckets.iter().map(move |&bucket| Message::Share { bucket, replica, node })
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
                self.in_every_micro_batch(edges).map(gradient).chain(shares(node)).collect()
            }
            Action::InputBackward { node, micro_batch } => {
                let edges = self.with_gradients(self.graph.incoming(node));
                edges.map(|edge| Message::Gradient { edge, micro_batch }).collect()
            }
            Action::WeightBackward { node, micro_batch }
                if micro_batch + self.replicas >= self.micro_batches =>
            {
                shares(node).collect()
            }
            Action::Step => {
                let copies = |bucket: usize| {
                    let holders = self.buckets[bucket].holders.iter();
                    holders.map(move |&holder| Message::Weights { bucket, holder })
                };
                self.owned_by(device).flat_map(copies).collect()
            }
            _ => Messages::new(),
        }
    }

    /// Returns, for each of the node's outputs, whether the loss or a message brings it a gradient.
    pub fn gets_gradient(&self, node: usize) -> Vec<bool> {
        let mut gets = vec![self.graph.is_loss(node); self.graph.nodes[node].output_count];
        for edge in self.with_gradients(self.graph.nodes[node].outgoing.iter().copied()) {
            gets[self.graph.edges[edge].value.slot] = true;
        }
        gets
    }

    /// Returns a message's route, or `None` for the messages of buckets, which are not temporary
    /// memory.
    pub fn route(&self, message: Message) -> Option<Route> {
        let (Message::Value { edge, micro_batch, .. } | Message::Gradient { edge, micro_batch }) =
            message
        else {
            return None;
        };
        let producer = self.place(self.graph.producer(edge), micro_batch);
        let consumer = self.place(self.graph.edges[edge].consumer, micro_batch);
        Some(match message {
            Message::Value { .. } => Route { edge, maker: producer, user: consumer },
            _ => Route { edge, maker: consumer, user: producer },
        })
    }

    /// Returns the device whose action needs the message.
    pub fn destination(&self, message: Message) -> usize {
        match message {
            Message::Share { bucket, .. } => self.buckets[bucket].owner,
            Message::Weights { holder, .. } => holder,
            _ => self.route(message).expect("values and gradients have routes").user.device,
        }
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

    /// Pairs each edge with each micro-batch. Micro-batch 0 comes first, since its backward pass does.
    fn in_every_micro_batch(
        &self,
        edges: impl Iterator<Item = usize> + Clone,
    ) -> impl Iterator<Item = (usize, usize)> {
        let pairs = move |micro_batch| edges.clone().map(move |edge| (edge, micro_batch));
        (0..self.micro_batches).flat_map(pairs)
    }

    fn owned_by(&self, device: usize) -> impl Iterator<Item = usize> {
        (0..self.buckets.len()).filter(move |&bucket| self.buckets[bucket].owner == device)
    }
}
