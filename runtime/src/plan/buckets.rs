//! Parameters that several devices hold, in the buckets in which they travel.
//!
//! Each parameter has one owner, which alone has its optimizer state. Every layer that uses it, in
//! every replica, sends the owner its share of the gradient as soon as that is complete. The owner
//! adds the shares in a fixed order, steps, and sends the weights back. With one replica only tied
//! parameters travel. With more all do, and each replica owns about an equal part of them.

use std::collections::BTreeMap;

use tch::Kind;

use super::{Placement, Resident};
use crate::{LayerId, Model, Parameter};

/// Parameters with the same users and the same owner.
pub struct Bucket {
    pub parameters: Vec<Parameter>,
    pub bytes: u64,
    pub owner: usize,
    /// The other devices with a copy.
    pub holders: Vec<usize>,
    /// The (replica, node)s that add to the gradient, in the order in which they are added.
    pub shares: Vec<(usize, usize)>,
}

/// For each parameter, the replica that owns it. The placement has no say, but since a device's
/// layers mostly follow each other, each device's parameters are shared out evenly too.
pub fn owning_replicas(model: &Model, replicas: usize) -> Vec<usize> {
    let mut order: Vec<_> = model.parameters.iter().enumerate().collect();
    order.sort_by_key(|(_, spec)| (spec.users[0], std::cmp::Reverse(spec.bytes())));
    let (mut owners, mut loads) = (vec![0; order.len()], vec![0; replicas]);
    for (parameter, spec) in order.into_iter().filter(|(_, spec)| !spec.frozen) {
        owners[parameter] = (0..replicas).min_by_key(|&replica| loads[replica]).unwrap_or(0);
        loads[owners[parameter]] += spec.bytes();
    }
    owners
}

/// `device` gives a layer's device in a replica, and `shares` the (replica, node)s at which any of
/// these layers runs backward.
pub fn buckets(
    model: &Model,
    replicas: usize,
    device: impl Fn(usize, LayerId) -> usize,
    shares: impl Fn(&[LayerId]) -> Vec<(usize, usize)>,
) -> Vec<Bucket> {
    let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, owner) in owning_replicas(model, replicas).into_iter().enumerate() {
        let spec = &model.parameters[index];
        if !spec.frozen && (replicas > 1 || spec.users.len() > 1) {
            members.entry((&spec.users, owner)).or_default().push(Parameter(index));
        }
    }
    let bucket = |((users, replica), parameters): ((&Vec<LayerId>, usize), Vec<Parameter>)| {
        let (owner, device) = (device(replica, users[0]), &device);
        let in_replica = |replica| users.iter().map(move |&user| device(replica, user));
        let mut holders: Vec<_> = (0..replicas).flat_map(in_replica).collect();
        holders.sort_unstable();
        holders.dedup();
        holders.retain(|&holder| holder != owner);
        let bytes = parameters.iter().map(|parameter| model.parameters[parameter.0].bytes()).sum();
        Bucket { parameters, bytes, owner, holders, shares: shares(users) }
    };
    members.into_iter().map(bucket).collect()
}

/// Per logical device, the most that any replica holds: the optimizer state of what it owns, and
/// the other replicas' shares of those gradients.
pub fn resident(
    model: &Model,
    placement: &Placement,
    replicas: usize,
    compute: Kind,
) -> Vec<Resident> {
    let mut owned = vec![vec![0; replicas]; placement.device_count()];
    for (spec, replica) in model.parameters.iter().zip(owning_replicas(model, replicas)) {
        owned[placement.of(spec.users[0])][replica] += if spec.frozen { 0 } else { spec.bytes() };
    }
    let mut devices = placement.resident(model, compute);
    for (device, owned) in devices.iter_mut().zip(owned) {
        let (all, most) = (owned.iter().sum::<u64>(), owned.into_iter().max().unwrap_or(0));
        device.optimizer_bytes = device.optimizer_bytes - 2 * all + (1 + replicas as u64) * most;
    }
    devices
}
