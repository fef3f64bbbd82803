//! libtorch's fused AdamW kernel.

use tch::{Kind, TchError, Tensor};

use crate::ffi;

/// A slot has one parameter's tensors. They are f32, contiguous, of one shape, and on the same device
/// as all the others in a call.
#[allow(missing_docs)]
pub struct Slot<'a> {
    pub weight: &'a Tensor,
    pub gradient: &'a Tensor,
    pub first_moment: &'a Tensor,
    pub second_moment: &'a Tensor,
}

/// These are the numbers of one step.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct Step {
    /// The step's number counts from 1, for bias correction. With `u64::MAX` there is no correction.
    pub number: u64,
    pub learning_rate: f64,
    pub betas: (f64, f64),
    pub weight_decay: f64,
    pub epsilon: f64,
    /// The gradients are divided by this first, in place.
    pub gradient_divisor: f64,
}

/// Updates the weights and moments in place, in one pass over each.
pub fn step(slots: &[Slot<'_>], step: &Step) -> Result<(), TchError> {
    if slots.is_empty() {
        return Ok(());
    }
    // The kernel checks none of this, and walks all four by the weight's length.
    for Slot { weight, gradient, first_moment, second_moment } in slots {
        let (shape, device) = (weight.size(), slots[0].weight.device());
        let fits = |tensor: &&Tensor| {
            (tensor.kind(), tensor.device()) == (Kind::Float, device)
                && tensor.is_contiguous()
                && tensor.size() == shape
        };
        if ![weight, gradient, first_moment, second_moment].into_iter().all(fits) {
            let wanted = format!("AdamW takes contiguous f32 tensors of {shape:?} on {device:?}");
            return Err(TchError::Shape(wanted));
        }
    }
    let weights = ffi::pointers(slots.iter().map(|slot| slot.weight));
    let gradients = ffi::pointers(slots.iter().map(|slot| slot.gradient));
    let first_moments = ffi::pointers(slots.iter().map(|slot| slot.first_moment));
    let second_moments = ffi::pointers(slots.iter().map(|slot| slot.second_moment));
    // SAFETY: each array holds `slots.len()` live tensors, and that is at least one. Their shapes agree.
    unsafe {
        ffi::baton_fused_adamw(
            weights.as_ptr(),
            gradients.as_ptr(),
            first_moments.as_ptr(),
            second_moments.as_ptr(),
            slots.len(),
            step.number as f64,
            step.learning_rate,
            step.betas.0,
            step.betas.1,
            step.weight_decay,
            step.epsilon,
            step.gradient_divisor,
        )
    }
    .check()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_of_another_length_layout_or_dtype_is_refused() {
        let ones = |shape: &[i64]| Tensor::ones(shape, tch::kind::FLOAT_CPU);
        let [weight, gradient, first_moment] = &[(); 3].map(|()| ones(&[64]));
        let (betas, epsilon, gradient_divisor) = ((0.9, 0.99), 1e-8, 1.0);
        let numbers = Step {
            number: 1,
            learning_rate: 0.1,
            betas,
            weight_decay: 0.0,
            epsilon,
            gradient_divisor,
        };
        let with = |second_moment: &Tensor| {
            step(&[Slot { weight, gradient, first_moment, second_moment }], &numbers)
        };
        for odd in [ones(&[8]), ones(&[1]).expand([64], false), ones(&[64]).to_kind(Kind::Half)] {
            assert!(with(&odd).is_err() && weight.equal(&ones(&[64])));
        }
        with(&ones(&[64])).unwrap();
    }
}
