//! Operations on lists of tensors. On a GPU, a list of one dtype takes one launch for many.

use std::ptr;

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

use crate::ffi::{Status, pointers};

type List = *const *const C_tensor;

unsafe extern "C" {
    fn baton_add_each(to: List, from: List, count: usize) -> Status;
    fn baton_copy_each(to: List, from: List, count: usize) -> Status;
    fn baton_zero_each(tensors: List, count: usize) -> Status;
    fn baton_norm_of_each(list: List, count: usize, order: f64, out: *mut *mut C_tensor) -> Status;
}

/// Adds the second of each pair to the first. No two firsts may share memory.
pub fn add<'a>(pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Result<(), TchError> {
    pairwise(pairs, baton_add_each)
}

/// Copies the second of each pair into the first, without waiting for a GPU.
pub fn copy<'a>(pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Result<(), TchError> {
    pairwise(pairs, baton_copy_each)
}

/// Fills each tensor with zeros.
pub fn zero(tensors: &[Tensor]) -> Result<(), TchError> {
    if tensors.is_empty() {
        return Ok(());
    }
    // SAFETY: the array holds that many live tensors.
    unsafe { baton_zero_each(pointers(tensors).as_ptr(), tensors.len()) }.check()
}

/// Returns the norm of each of at least one tensor, as a vector.
pub fn norms<'a>(
    tensors: impl IntoIterator<Item = &'a Tensor>,
    order: f64,
) -> Result<Tensor, TchError> {
    let (tensors, mut norms) = (pointers(tensors), ptr::null_mut());
    // SAFETY: the array holds that many live tensors, and on success the shim hands over a new one.
    unsafe {
        baton_norm_of_each(tensors.as_ptr(), tensors.len(), order, &mut norms).check()?;
        Ok(Tensor::from_ptr(norms))
    }
}

fn pairwise<'a>(
    pairs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>,
    operation: unsafe extern "C" fn(List, List, usize) -> Status,
) -> Result<(), TchError> {
    let (to, from): (Vec<_>, Vec<_>) =
        pairs.into_iter().map(|(to, from)| (to.as_ptr(), from.as_ptr())).unzip();
    if to.is_empty() {
        return Ok(());
    }
    // SAFETY: both arrays hold that many live tensors.
    unsafe { operation(to.as_ptr(), from.as_ptr(), to.len()) }.check()
}
