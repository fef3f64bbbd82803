//! A bucket's tensors as one, so that they travel in one transfer.

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use crate::plan::{Bucket, Shard};
use crate::{Model, Parameter, Result};

/// Each part starts as aligned as a tensor of its own would, since kernels choose their path by that.
const ALIGNMENT: usize = 16;

/// The bucket's shard of each of the `whole` tensors. An absent one counts as zeros, and if all are
/// absent the result is too.
pub fn pack(
    model: &Model,
    bucket: &Bucket,
    mut whole: Vec<Option<Tensor>>,
) -> Result<Option<Tensor>> {
    let needs_copy = whole.len() > 1 || bucket.shard != Shard::WHOLE;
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
