//! libtorch's fused AdamW kernel.

use tch::{TchError, Tensor};

use crate::ffi;

/// One parameter's tensors: f32, of one shape, on the same device as all the others in a call.
#[allow(missing_docs)]
pub struct Slot<'a> {
    pub weight: &'a Tensor,
    pub gradient: &'a Tensor,
    pub first_moment: &'a Tensor,
    pub second_moment: &'a Tensor,
}

/// The numbers of one step.
#[allow(missing_docs)]
#[derive(Clone, Copy)]
pub struct Step {
    /// Counts from 1, for bias correction. With `u64::MAX` there is none.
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
    let weights = ffi::pointers(slots.iter().map(|slot| slot.weight));
    let gradients = ffi::pointers(slots.iter().map(|slot| slot.gradient));
    let first_moments = ffi::pointers(slots.iter().map(|slot| slot.first_moment));
    let second_moments = ffi::pointers(slots.iter().map(|slot| slot.second_moment));
    // SAFETY: each array holds `slots.len()` live tensors, and that is at least one.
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
