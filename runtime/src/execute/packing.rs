//! A bucket's tensors as one, so that they travel in one transfer.

use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use crate::{Model, Parameter, Result};

/// Each part starts as aligned as a tensor of its own would, since kernels choose their path by that.
const ALIGNMENT: usize = 16;

/// An absent part counts as zeros. `None` if all are absent.
pub fn pack(
    model: &Model,
    parameters: &[Parameter],
    mut parts: Vec<Option<Tensor>>,
) -> Result<Option<Tensor>> {
    let Some(like) = parts.iter().flatten().next().filter(|_| parts.len() > 1) else {
        return Ok(parts.pop().flatten());
    };
    let length: i64 = parameters.iter().map(|&parameter| lengths(model, parameter)[1]).sum();
    let packed = uncharged(|| Tensor::f_empty([length], (like.kind(), like.device())))?;
    for ((_, mut place), part) in unpack(model, parameters, &packed)?.into_iter().zip(parts) {
        match part {
            Some(part) => place.f_copy_(&part)?,
            None => _ = place.f_zero_()?,
        }
    }
    Ok(Some(packed))
}

/// The parts, as views.
pub fn unpack(
    model: &Model,
    parameters: &[Parameter],
    packed: &Tensor,
) -> Result<Vec<(Parameter, Tensor)>> {
    let (flat, mut start) = (packed.f_view([-1])?, 0);
    let part = |&parameter: &Parameter| {
        let [length, padded] = lengths(model, parameter);
        let part = flat.f_narrow(0, start, length)?;
        start += padded;
        Ok((parameter, part.f_view(&*model.parameters[parameter.0].shape)?))
    };
    parameters.iter().map(part).collect()
}

/// Without and with padding.
fn lengths(model: &Model, parameter: Parameter) -> [i64; 2] {
    let length: i64 = model.parameters[parameter.0].shape.iter().product();
    [length, (length as usize).next_multiple_of(ALIGNMENT) as i64]
}
