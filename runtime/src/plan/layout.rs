//! A graph laid over devices for one update: which messages each action needs and yields.
//!
//! The planner, the simulator and the executor all take the dataflow from here, so they cannot
//! disagree about which messages exist.
//!
//! Replicas take the micro-batches in turn, and a whole-batch loss runs in the first replica alone.
//! A *device* here counts across replicas: physical device `p` of replica `r` is
//! `r * physical_count + p`.

use std::collections::BTreeSet;
use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

use super::action::{Action, Collective, Message, Pass};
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
    /// These are the buckets that train.
    pub buckets: Vec<PlacedBucket>,
}

pub struct PlacedNode {
    pub logical: usize,
    pub physical: usize,
    /// This says whether a gradient can flow from the loss through this node to a parameter that
    /// trains.
    pub backward: bool,
    /// This says whether a replay runs this node: it has a backward pass, or feeds one that does.
    pub replays: bool,
    /// The node adds to the gradients of this bucket, and no other layer does.
    pub own_bucket: Option<usize>,
    /// The node sends a share of the gradients of these tied buckets.
    shared_buckets: Vec<usize>,
}

/// This says where a [`Bucket`] is in each replica.
pub struct PlacedBucket {
    /// This is the bucket's place among all of the model's, by which messages name it.
    pub index: usize,
    pub length: i64,
    /// This physical device steps the bucket.
    pub owner: usize,
    pub is_tied: bool,
    /// This says whether any node adds to the bucket's gradients.
    pub has_gradients: bool,
    /// These other physical devices hold a copy.
    holders: BTreeSet<usize>,
    /// The shares of these nodes are added, in this order, to the gradients of the owning layer.
    shares: Vec<usize>,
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
            own_bucket: None,
            shared_buckets: Vec::new(),
        };
        let mut nodes: Vec<_> = (0..count).map(place).collect();

        let mut adding_node = vec![None; model.layers.len()];
        for node in (0..count).filter(|&node| backward[node]) {
            adding_node[graph.nodes[node].layer.0] = Some(node);
        }
        let place = |(index, Bucket { users, length, .. }): (usize, Bucket)| {
            let (owner, is_tied) = (physical(users[0]), users.len() > 1);
            let shares: Vec<_> = users[1..].iter().filter_map(|user| adding_node[user.0]).collect();
            shares.iter().for_each(|&node| nodes[node].shared_buckets.push(index));
            let own_node = adding_node[users[0].0];
            if let Some(node) = own_node.filter(|_| !is_tied) {
                nodes[node].own_bucket = Some(index);
            }
            let holders = users.iter().map(|&user| physical(user)).filter(|&it| it != owner);
            let (holders, has_gradients) =
                (holders.collect(), own_node.is_some() || !shares.is_empty());
            PlacedBucket { index, length, owner, is_tied, has_gradients, holders, shares }
        };
        let buckets = buckets(model, replicas).into_iter().enumerate();
        let buckets = buckets.filter(|(_, bucket)| !bucket.frozen).map(place).collect();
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
            Action::Start(Collective::ReduceScatter { bucket }) => {
                self.shares(device, self.bucket(bucket)).collect()
            }
            Action::Reduce if self.replicas == 1 => {
                self.owned_by(device).flat_map(|bucket| self.shares(device, bucket)).collect()
            }
            Action::Reduce => self
                .owned_by(device)
                .filter(|bucket| bucket.has_gradients)
                .map(|bucket| Message::Done(Collective::ReduceScatter { bucket: bucket.index }))
                .collect(),
            Action::Publish if self.replicas > 1 => self
                .owned_by(device)
                .map(|bucket| Message::Done(Collective::AllGather { bucket: bucket.index }))
                .collect(),
            Action::Refresh => {
                let holder = device % self.physical_count;
                let held = self.buckets.iter().filter(|bucket| bucket.holders.contains(&holder));
                held.map(|bucket| Message::Weights { bucket: bucket.index, holder }).collect()
            }
            _ => Messages::new(),
        }
    }

    /// Returns what the action leaves in the mailbox of `device`.
    pub fn yields(&self, device: usize, action: Action) -> Messages {
        let shares = |node: usize| {
            let buckets = self.nodes[node].shared_buckets.iter();
            buckets.map(move |&bucket| Message::Share { bucket, node })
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
            Action::Publish => {
                let copies = self.owned_by(device).flat_map(|it| {
                    it.holders.iter().map(|&holder| Message::Weights { bucket: it.index, holder })
                });
                copies.collect()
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

    /// Returns the device whose action needs a message that `maker` has.
    pub fn destination(&self, maker: usize, message: Message) -> usize {
        let replica_start = maker - maker % self.physical_count;
        match message {
            Message::Share { bucket, .. } => replica_start + self.bucket(bucket).owner,
            Message::Weights { holder, .. } => replica_start + holder,
            _ => self.route(message).map_or(maker, |route| route.user.device),
        }
    }

    /// Returns how many f32 elements a message has, or `None` if that depends on the batch.
    pub fn known_length(&self, message: Message) -> Option<i64> {
        let bucket = match message {
            Message::Value { .. } | Message::Gradient { .. } => return None,
            Message::Share { bucket, .. } | Message::Weights { bucket, .. } => bucket,
            Message::Done(collective) => collective.bucket(),
        };
        Some(self.bucket(bucket).length)
    }

    /// Returns the pairs of a replica's physical devices that send each other messages, the lower first.
    pub fn links(&self) -> impl Iterator<Item = [usize; 2]> {
        let ends = |edge| [self.graph.producer(edge), self.graph.edges[edge].consumer];
        let edges = (0..self.graph.edges.len())
            .map(move |edge| ends(edge).map(|node| self.nodes[node].physical));
        let ties =
            self.buckets.iter().flat_map(|it| it.holders.iter().map(|&holder| [it.owner, holder]));
        let pairs = edges.chain(ties).filter(|[one, other]| one != other);
        pairs.map(|[one, other]| [one.min(other), one.max(other)])
    }

    fn bucket(&self, index: usize) -> &PlacedBucket {
        &self.buckets[self.buckets.partition_point(|bucket| bucket.index < index)]
    }

    /// Returns the shares that the bucket gets in the replica of `device`, from the nodes that run there.
    fn shares(&self, device: usize, bucket: &PlacedBucket) -> impl Iterator<Item = Message> {
        let replica = device / self.physical_count;
        let runs = move |&&node: &&usize| {
            replica == 0 || (replica < self.micro_batches && self.graph.barrier() != Some(node))
        };
        bucket.shares.iter().filter(runs).map(|&node| Message::Share { bucket: bucket.index, node })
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

    fn owned_by(&self, device: usize) -> impl Iterator<Item = &PlacedBucket> {
        self.buckets.iter().filter(move |bucket| bucket.owner == device % self.physical_count)
    }
}
