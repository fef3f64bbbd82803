//! A bucket's tensors as one, so that they travel in one transfer.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use super::store::Store;
use crate::model::DeviceTensors;
use crate::plan::{Bucket, Layout, Message, Shard};
use crate::{Model, Parameter, Result};

/// Each part of a packed tensor starts as aligned as a tensor of its own would, since kernels choose
/// their path by that.
const ALIGNMENT: usize = 16;

/// A packer makes the buckets' messages that one action yields.
pub struct Packer<'a> {
    layout: &'a Layout,
    /// The sums and the packed weights are remembered, since each serves several messages.
    sums: HashMap<Parameter, Option<Tensor>>,
    weights: HashMap<usize, Option<Tensor>>,
}

impl<'a> Packer<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, sums: HashMap::new(), weights: HashMap::new() }
    }

    /// Packs a bucket's message, and returns `None` for any other.
    ///
    /// The store gives up a share of gradients, or a copy if the node's sums are fixed. Packed weights
    /// may share a weight's data: a holder copies them before its next vote, and so before the owner's
    /// next step.
    pub fn pack(&mut self, store: &mut Store, message: Message) -> Result<Option<Tensor>> {
        let Layout { buckets, graph, .. } = self.layout;
        match message {
            Message::Share { bucket, node, .. } => {
                let sum = |&one: &Parameter| {
                    let sum = self.sums.entry(one).or_insert_with(|| store.take_sum(one, node));
                    sum.as_ref().map(Tensor::shallow_clone)
                };
                let sums = buckets[bucket].parameters.iter().map(sum).collect();
                let is_fixed = store.has_fixed_sums(graph.nodes[node].layer);
                pack(store.model(), &buckets[bucket], sums, is_fixed)
            }
            Message::Weights { bucket, .. } => {
                if let Entry::Vacant(place) = self.weights.entry(bucket) {
                    let weight = |&one: &Parameter| Some(store.weight(one).shallow_clone());
                    let parts = buckets[bucket].parameters.iter().map(weight).collect();
                    place.insert(pack(store.model(), &buckets[bucket], parts, false)?);
                }
                Ok(self.weights[&bucket].as_ref().map(Tensor::shallow_clone))
            }
            _ => Ok(None),
        }
    }
}

/// Packs the bucket's shard of each of the `whole` tensors. An absent one counts as zeros, and if all
/// are absent the result is too.
fn pack(
    model: &Model,
    bucket: &Bucket,
    mut whole: Vec<Option<Tensor>>,
    must_copy: bool,
) -> Result<Option<Tensor>> {
    let needs_copy = must_copy || whole.len() > 1 || bucket.shard != Shard::WHOLE;
    let Some(like) = whole.iter().flatten().next().filter(|_| needs_copy) else {
        return Ok(whole.pop().flatten());
    };
    let length: i64 =
        bucket.parameters.iter().map(|&one| padded(bucket.shard.length(model, one))).sum();
    let packed = uncharged(|| Tensor::f_empty([length], (like.kind(), like.device())))?;
    for ((_, mut place), whole) in unpack(model, bucket, &packed)?.into_iter().zip(whole) {
        match whole {
            Some(whole) => place.f_copy_(&bucket.shard.of(&whole)?)?,
            None => _ = place.f_zero_()?,
        }
    }
    Ok(Some(packed))
}

/// Returns the parts of a packed tensor, as views of the shapes that [`Shard::of`] gives.
pub fn unpack(model: &Model, bucket: &Bucket, packed: &Tensor) -> Result<Vec<(Parameter, Tensor)>> {
    let (flat, mut start) = (packed.f_view([-1])?, 0);
    let part = |&parameter: &Parameter| {
        let length = bucket.shard.length(model, parameter);
        let mut part = flat.f_narrow(0, start, length)?;
        start += padded(length);
        if bucket.shard == Shard::WHOLE {
            part = part.f_view(&*model.parameters[parameter.0].shape)?;
        }
        Ok((parameter, part))
    };
    bucket.parameters.iter().map(part).collect()
}

fn padded(length: i64) -> i64 {
    (length as usize).next_multiple_of(ALIGNMENT) as i64
}
