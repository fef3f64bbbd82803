//! Who holds a tensor's data.

use tch::{TchError, Tensor};

use crate::ffi;

/// Returns whether another tensor has the same memory: a view, a detached alias, or one that autograd
/// has saved. A `shallow_clone` is the same tensor, and does not count.
pub fn is_shared(tensor: &Tensor) -> Result<bool, TchError> {
    let mut holders = 0;
    // SAFETY: the tensor is live, and the shim writes one integer.
    unsafe { ffi::baton_storage_holders(tensor.as_ptr(), &mut holders) }.check()?;
    Ok(holders > 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn data_is_shared_for_as_long_as_autograd_has_saved_it() {
        let saved = Tensor::from_slice(&[1.0_f32]).set_requires_grad(true).tanh();
        let (alias, output) = (saved.detach(), saved.sum(None));
        drop(saved);
        assert!(is_shared(&alias).unwrap());
        drop(output);
        assert!(!is_shared(&alias).unwrap());
    }
}
