//! Parameters that several devices hold, in the buckets in which they travel.
//!
//! Each replica owns an equal shard of every parameter, and alone has its optimizer state. Every
//! layer that uses the parameter, in every replica, sends the owner its share of the gradient as soon
//! as that is complete. The owner adds the shares in a fixed order, steps, and sends the weights
//! back. With one replica only tied parameters travel.

use std::collections::{BTreeMap, BTreeSet};

use tch::{Kind, TchError, Tensor};

use super::{Placement, Resident};
use crate::{LayerId, Model, Parameter};

/// A bucket is one replica's shard of the parameters that have the same users.
pub struct Bucket {
    pub parameters: Vec<Parameter>,
    pub shard: Shard,
    pub bytes: u64,
    pub owner: usize,
    /// These other devices hold a copy.
    pub holders: Vec<usize>,
    /// These (replica, node) pairs add to the gradient, in this order.
    pub shares: Vec<(usize, usize)>,
}

/// A shard is one replica's run of each parameter's elements. It may be empty.
#[derive(Clone, Copy, PartialEq)]
pub struct Shard {
    pub replica: usize,
    pub replicas: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { replica: 0, replicas: 1 };

    pub fn length(self, model: &Model, parameter: Parameter) -> i64 {
        self.span(model.parameters[parameter.0].shape.iter().product()).1
    }

    /// Returns this shard of a tensor: the tensor itself for the whole, and else a flat view of a
    /// contiguous one.
    pub fn of(self, tensor: &Tensor) -> Result<Tensor, TchError> {
        if self == Self::WHOLE {
            return Ok(tensor.shallow_clone());
        }
        let (start, length) = self.span(tensor.numel() as i64);
        tensor.f_reshape([-1])?.f_narrow(0, start, length)
    }

    /// Returns the shard's start and length among that many elements.
    fn span(self, elements: i64) -> (i64, i64) {
        let start = |replica: usize| elements * replica as i64 / self.replicas as i64;
        (start(self.replica), start(self.replica + 1) - start(self.replica))
    }
}

/// Sorts the parameters that travel into buckets. `device` gives a layer's device in a replica, and
/// `shares` the (replica, node)s at which any of these layers runs backward.
pub fn buckets(
    model: &Model,
    replicas: usize,
    device: impl Fn(usize, LayerId) -> usize,
    shares: impl Fn(&[LayerId]) -> Vec<(usize, usize)>,
) -> Vec<Bucket> {
    let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, spec) in model.parameters.iter().enumerate() {
        if !spec.frozen && (replicas > 1 || spec.users.len() > 1) {
            members.entry(&spec.users).or_default().push(Parameter(index));
        }
    }
    let mut buckets = Vec::new();
    for (users, parameters) in members {
        let device = &device;
        let in_replica = |replica| users.iter().map(move |&user| device(replica, user));
        let (holders, shares) =
            ((0..replicas).flat_map(in_replica).collect::<BTreeSet<_>>(), shares(users));
        for replica in 0..replicas {
            let (shard, owner) = (Shard { replica, replicas }, device(replica, users[0]));
            let length = |parameter: &Parameter| shard.length(model, *parameter) as u64;
            buckets.push(Bucket {
                parameters: parameters.iter().copied().filter(|one| length(one) > 0).collect(),
                shard,
                bytes: 4 * parameters.iter().map(length).sum::<u64>(),
                owner,
                holders: holders.iter().copied().filter(|&holder| holder != owner).collect(),
                shares: shares.clone(),
            });
        }
    }
    buckets.retain(|bucket| bucket.bytes > 0);
    buckets
}

/// Returns, per logical device, the most that any replica holds: the optimizer state of what it owns,
/// and the other replicas' shares of those gradients.
pub fn resident(
    model: &Model,
    placement: &Placement,
    replicas: usize,
    compute: Kind,
) -> Vec<Resident> {
    let mut owned = vec![vec![0; replicas]; placement.device_count()];
    for (index, spec) in model.parameters.iter().enumerate().filter(|(_, spec)| !spec.frozen) {
        for (replica, bytes) in owned[placement.of(spec.users[0])].iter_mut().enumerate() {
            *bytes += 4 * Shard { replica, replicas }.length(model, Parameter(index)) as u64;
        }
    }
    let mut devices = placement.resident(model, compute);
    for (device, owned) in devices.iter_mut().zip(owned) {
        let (all, most) = (owned.iter().sum::<u64>(), owned.into_iter().max().unwrap_or(0));
        device.optimizer_bytes = device.optimizer_bytes - 2 * all + (1 + replicas as u64) * most;
    }
    devices
}
