//! A bucket's tensors as one, so that they travel in one transfer.

use std::collections::HashMap;

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use super::store::Store;
use crate::plan::{Bucket, Shard};
use crate::{Model, Parameter, Result};

/// Each part starts as aligned as a tensor of its own would, since kernels choose their path by that.
const ALIGNMENT: usize = 16;

/// Makes the buckets' messages that one action yields.
pub struct Packer<'a> {
    buckets: &'a [Bucket],
    /// Each of these serves several messages.
    sums: HashMap<Parameter, Option<Tensor>>,
    weights: HashMap<usize, Option<Tensor>>,
}

impl<'a> Packer<'a> {
    pub fn new(buckets: &'a [Bucket]) -> Self {
        Self { buckets, sums: HashMap::new(), weights: HashMap::new() }
    }

    /// The node's share of a bucket's gradients. The store gives it up, or a copy if `is_fixed`.
    pub fn share(
        &mut self,
        model: &Model,
        store: &mut Store,
        bucket: usize,
        node: usize,
        is_fixed: bool,
    ) -> Result<Option<Tensor>> {
        let sum = |&one: &Parameter| {
            let sum = self.sums.entry(one).or_insert_with(|| store.take_sum(one, node));
            sum.as_ref().map(Tensor::shallow_clone)
        };
        let bucket = &self.buckets[bucket];
        pack(model, bucket, bucket.parameters.iter().map(sum).collect(), is_fixed)
    }

    /// It may share the weight's data: a holder copies it before its next vote, and so before the
    /// owner's next step.
    pub fn weights(
        &mut self,
        model: &Model,
        store: &Store,
        index: usize,
    ) -> Result<Option<Tensor>> {
        if !self.weights.contains_key(&index) {
            let bucket = &self.buckets[index];
            let parts =
                bucket.parameters.iter().map(|&one| Some(store.weight(one).shallow_clone()));
            self.weights.insert(index, pack(model, bucket, parts.collect(), false)?);
        }
        Ok(self.weights[&index].as_ref().map(Tensor::shallow_clone))
    }
}

/// The bucket's shard of each of the `whole` tensors. An absent one counts as zeros, and if all are
/// absent the result is too.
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

/// The parts, as views of the shapes that [`Shard::of`] gives.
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
