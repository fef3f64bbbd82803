//! Parameters in buckets: the flat buffers in which they are kept, and in which they travel.
//!
//! A bucket has the parameters that the same layers use, so it does not depend on the split. Each
//! replica owns an equal run of every bucket, and alone has that run's optimizer state. Within a
//! replica, the device of the first of those layers owns the bucket.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::Kind;

use super::{Placement, Resident};
use crate::{LayerId, Model, Parameter};

/// A parameter starts at a multiple of this many elements, as aligned as a tensor of its own would
/// be, since kernels choose their path by that.
const PARAMETER_ALIGNMENT: u64 = 64;
/// A replica's run has a multiple of this many elements, so that vectorised kernels take it.
const RUN_ALIGNMENT: u64 = 16;

pub struct Bucket {
    /// Each parameter comes with its elements' places in the buffer.
    pub parameters: Vec<(Parameter, Range<i64>)>,
    pub users: Vec<LayerId>,
    pub frozen: bool,
    /// A bucket that trains is f32.
    pub kind: Kind,
    /// The buffer has this many elements, padding included.
    pub length: i64,
}

/// A shard is one replica's run of each bucket.
#[derive(Clone, Copy, PartialEq)]
pub struct Shard {
    pub replica: usize,
    pub replicas: usize,
}

impl Shard {
    pub const WHOLE: Self = Self { replica: 0, replicas: 1 };

    /// Returns, for each of the bucket's parameters, which of its elements are in this shard. Most have
    /// all or none.
    pub fn spans(self, bucket: &Bucket) -> impl Iterator<Item = (Parameter, Range<i64>)> {
        let run = bucket.length / self.replicas as i64;
        let start = run * self.replica as i64;
        bucket.parameters.iter().map(move |(parameter, place)| {
            let within = |index: i64| index.clamp(place.start, place.end) - place.start;
            (*parameter, within(start)..within(start + run))
        })
    }
}

impl Bucket {
    pub fn bytes(&self) -> u64 {
        self.kind.elt_size_in_bytes() as u64 * self.length as u64
    }
}

/// Sorts all of the model's parameters into buckets.
pub fn buckets(model: &Model, replicas: usize) -> Vec<Bucket> {
    let mut members: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (index, spec) in model.parameters.iter().enumerate() {
        let key = (&spec.users, spec.frozen, spec.kind != Kind::Float);
        members.entry(key).or_default().push(Parameter(index));
    }
    let bucket = |((users, frozen, _), parameters): ((&Vec<LayerId>, bool, _), Vec<Parameter>)| {
        let (kind, mut end) = (model.parameters[parameters[0].0].kind, 0_u64);
        let place = |parameter: Parameter| {
            let start = end.next_multiple_of(PARAMETER_ALIGNMENT);
            end = start + model.parameters[parameter.0].shape.iter().product::<i64>() as u64;
            (parameter, start as i64..end as i64)
        };
        let parameters = parameters.into_iter().map(place).collect();
        let length = end.max(1).next_multiple_of(RUN_ALIGNMENT * replicas as u64) as i64;
        Bucket { parameters, users: users.clone(), frozen, kind, length }
    };
    members.into_iter().map(bucket).collect()
}

/// Returns, per logical device, the most that any replica holds. Among several, each has the moments of
/// its shard only, and a buffer that receives one bucket at a time.
pub fn resident(
    model: &Model,
    placement: &Placement,
    replicas: usize,
    compute: Kind,
) -> Vec<Resident> {
    let mut devices = placement.resident(model, compute);
    if replicas == 1 {
        return devices;
    }
    let mut largest = vec![0; devices.len()];
    for bucket in buckets(model, replicas).iter().filter(|bucket| !bucket.frozen) {
        let owner = placement.of(bucket.users[0]);
        let bytes = |(parameter, _): &(Parameter, _)| model.parameters[parameter.0].bytes();
        let whole: u64 = bucket.parameters.iter().map(bytes).sum();
        let run = bucket.bytes() / replicas as u64;
        devices[owner].optimizer_bytes -= 2 * whole.saturating_sub(run);
        largest[owner] = bucket.bytes().max(largest[owner]);
    }
    devices.iter_mut().zip(largest).for_each(|(device, bytes)| device.optimizer_bytes += bytes);
    devices
}
