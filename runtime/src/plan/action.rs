//! The vocabulary of a schedule. Nodes and edges are indices into the graph being run.

use serde::{Deserialize, Serialize};

/// An action is one entry in a physical device's list.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Forward {
        node: usize,
        micro_batch: usize,
        pass: Pass,
        retain: Retain,
    },
    /// The node runs forward again, from retained inputs, to get the activations back.
    Recompute {
        node: usize,
        micro_batch: usize,
    },
    /// A whole-batch loss runs its forward pass and both halves of its backward pass.
    Loss {
        node: usize,
    },
    InputBackward {
        node: usize,
        micro_batch: usize,
    },
    WeightBackward {
        node: usize,
        micro_batch: usize,
    },
    Send {
        message: Message,
        to: usize,
    },
    /// The device announces that the message is the next from that peer. The action that uses the
    /// message is the one that waits.
    Receive {
        message: Message,
        from: usize,
    },
    /// The device starts a collective with its counterparts in the other replicas. The action that
    /// needs its [`Message::Done`] is the one that waits.
    Start(Collective),
    /// The device settles the gradient of each parameter that it owns.
    Reduce,
    /// All devices agree on the update's outcome.
    Verdict,
    Step,
    /// The device waits for the other replicas' weights, and passes on those of its tied parameters.
    Publish,
    /// The device takes the stepped values of the tied parameters that other devices own.
    Refresh,
}

/// A collective works in place on one bucket, of which each replica owns a run.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Collective {
    /// Each replica's run of the gradients becomes the sum over all replicas.
    ReduceScatter { bucket: usize },
    /// Each replica's run of the weights goes to all.
    AllGather { bucket: usize },
}

impl Collective {
    pub fn bucket(self) -> usize {
        let (Self::ReduceScatter { bucket } | Self::AllGather { bucket }) = self;
        bucket
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Pass {
    First,
    /// A replay is a second trip through the pipeline from the batch, for a micro-batch that retained
    /// nothing.
    Replay,
}

/// This says what a forward pass leaves for the backward pass.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retain {
    Nothing,
    Inputs,
    Activations,
}

/// A message names a tensor that one action yields and one other action needs, within an update.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Message {
    Value {
        edge: usize,
        micro_batch: usize,
        pass: Pass,
    },
    Gradient {
        edge: usize,
        micro_batch: usize,
    },
    /// This is one node's share of a tied bucket's gradients, over all of a replica's micro-batches.
    Share {
        bucket: usize,
        node: usize,
    },
    /// These are a tied bucket's new values, for a physical device of the replica that holds a copy.
    Weights {
        bucket: usize,
        holder: usize,
    },
    Done(Collective),
}

impl Action {
    pub fn node(self) -> Option<usize> {
        match self {
            Self::Loss { node } => Some(node),
            _ => self.node_and_micro_batch().map(|(node, _)| node),
        }
    }

    pub fn node_and_micro_batch(self) -> Option<(usize, usize)> {
        match self {
            Self::Forward { node, micro_batch, .. }
            | Self::Recompute { node, micro_batch }
            | Self::InputBackward { node, micro_batch }
            | Self::WeightBackward { node, micro_batch } => Some((node, micro_batch)),
            _ => None,
        }
    }

    /// Returns whether the device works during the action, and does not just post or wait.
    pub fn computes(self) -> bool {
        self.node().is_some() || matches!(self, Self::Reduce | Self::Step | Self::Refresh)
    }

    pub fn verb(self) -> &'static str {
        match self {
            Self::Forward { pass: Pass::First, .. } => "forward",
            Self::Forward { pass: Pass::Replay, .. } => "replay",
            Self::Recompute { .. } => "recompute",
            Self::Loss { .. } => "whole-batch loss",
            Self::InputBackward { .. } => "input backward",
            Self::WeightBackward { .. } => "weight backward",
            Self::Send { .. } => "send",
            Self::Receive { .. } => "receive",
            Self::Start(Collective::ReduceScatter { .. }) => "reduce-scatter",
            Self::Start(Collective::AllGather { .. }) => "all-gather",
            Self::Publish => "wait for the weights",
            Self::Reduce => "reduce",
            Self::Verdict => "verdict",
            Self::Step => "step",
            Self::Refresh => "refresh",
        }
    }
}
