//! Random fills from a seed. tch's own draw from a generator that all threads share.

use tch::{TchError, Tensor};

use crate::ffi;

/// Uniform in `low..high`.
pub fn uniform(mut tensor: Tensor, seed: u64, low: f64, high: f64) -> Result<Tensor, TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_fill_uniform(tensor.as_mut_ptr(), seed, low, high) }.check()?;
    Ok(tensor)
}

/// Normal with mean zero.
pub fn normal(mut tensor: Tensor, seed: u64, deviation: f64) -> Result<Tensor, TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_fill_normal(tensor.as_mut_ptr(), seed, deviation) }.check()?;
    Ok(tensor)
}

/// One with the given probability, else zero.
pub fn bernoulli(mut tensor: Tensor, seed: u64, probability: f64) -> Result<Tensor, TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_fill_bernoulli(tensor.as_mut_ptr(), seed, probability) }.check()?;
    Ok(tensor)
}
