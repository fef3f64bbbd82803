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
    /// The device adds up the layers' gradients for each parameter that it owns.
    Reduce,
    /// All devices agree on the update's outcome.
    Verdict,
    Step,
    /// The device takes the stepped values of the parameters that other devices own.
    Refresh,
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
    /// This is one node's share of a bucket's gradients, over all of one replica's micro-batches.
    Share {
        bucket: usize,
        replica: usize,
        node: usize,
    },
    /// These are a bucket's new values, for a device that holds a copy.
    Weights {
        bucket: usize,
        holder: usize,
    },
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
        !matches!(self, Self::Send { .. } | Self::Receive { .. } | Self::Verdict)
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
            Self::Reduce => "reduce",
            Self::Verdict => "verdict",
            Self::Step => "step",
            Self::Refresh => "refresh",
        }
    }
}
