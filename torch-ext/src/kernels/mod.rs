//! The operations that take a transformer's time, each with two paths.
//!
//! For f32 on an x86-64 CPU with AVX2 and FMA, the kernels of `x86/` run. Everything else goes to
//! libtorch. The choice depends on shapes, dtypes and the CPU's type, and the results on those and
//! on the number of kernel threads. All memory is allocated as tensors, so all of it is counted.
//!
//! Like tch's plain methods, these functions panic on a wrong shape. A backward pass fails if an
//! input that it reads has been changed in place.

mod attention;
mod attention_groups;
mod backward;
mod lstm;
mod products;
#[cfg(test)]
mod tests;
pub mod vetted;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use attention::{attention_can_drop, fused_attention};
pub use attention_groups::{AttentionGroup, Projections, Rows};
pub use lstm::lstm_cell;
pub use products::linear_of_cast;
use tch::{Device, Kind, Tensor};

use crate::device::counts_launches;

/// Returns the kernel's result, if this CPU has the kernel and it takes these arguments.
macro_rules! try_kernel {
    ($($call:tt)*) => {
        #[cfg(target_arch = "x86_64")]
        if let Some(result) = x86::$($call)* {
            return result;
        }
    };
}

/// Returns whether this CPU has the instructions of Baton's own kernels.
pub fn are_available() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// Returns whether Baton's own kernels are the ones that run for f32 on this device.
pub fn run_on(device: Device) -> bool {
    are_available() && !counts_launches(device)
}

/// Returns `input` `[.., in]` times the transposed `weight` `[out, in]`, plus `bias`. Autograd follows
/// only `input`: the others must need no gradient. The result is never a view.
pub fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    try_kernel!(linear(input, weight, bias));
    products::linear(input, weight, bias)
}

/// This says what to do with a running sum.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Sum {
    /// The sum is overwritten, whatever it holds.
    Start,
    /// The sum is added to.
    Continue,
}

/// Puts into the f32 `sum` `[out, in]` the gradient of [`linear`]'s weight, from that of its output.
pub fn weight_gradient(sum: &mut Tensor, mode: Sum, gradient: &Tensor, input: &Tensor) {
    try_kernel!(weight_gradient(sum, mode, gradient, input));
    products::add_product(sum, mode, &as_rows(gradient).tr(), &as_rows(input));
}

/// Puts into the f32 `sum` `[out]` the gradient of [`linear`]'s bias, from that of its output.
pub fn bias_gradient(sum: &mut Tensor, mode: Sum, gradient: &Tensor) {
    try_kernel!(bias_gradient(sum, mode, gradient));
    accumulate(sum, mode, &as_rows(gradient).sum_dim_intlist(0, false, Kind::Float));
}

/// Puts `term` into `sum`.
pub fn accumulate(sum: &mut Tensor, mode: Sum, term: &Tensor) {
    match mode {
        Sum::Start => sum.copy_(term),
        Sum::Continue => *sum += term,
    }
}

/// Applies the exact GELU.
pub fn gelu(input: &Tensor) -> Tensor {
    try_kernel!(gelu(input));
    input.gelu("none")
}

/// Applies GELU's approximation by a hyperbolic tangent.
pub fn tanh_gelu(input: &Tensor) -> Tensor {
    // Half of one plus the tangent is the sigmoid of twice its argument.
    try_kernel!(sigmoid_gated(input, [1.595_769, 1.595_769 * 0.044_715]));
    input.gelu("tanh")
}

/// Applies GELU's approximation by a sigmoid.
pub fn quick_gelu(input: &Tensor) -> Tensor {
    const SLOPE: f64 = 1.702;
    try_kernel!(sigmoid_gated(input, [SLOPE as f32, 0.0]));
    (input * SLOPE).silu() / SLOPE
}

/// Multiplies each element by its sigmoid.
pub fn silu(input: &Tensor) -> Tensor {
    try_kernel!(sigmoid_gated(input, [1.0, 0.0]));
    input.silu()
}

/// Divides each row by the root of its mean square plus `epsilon`.
pub fn rms_norm(input: &Tensor, epsilon: f64) -> Tensor {
    try_kernel!(rms_norm(input, epsilon));
    input * (input.pow_tensor_scalar(2).mean_dim(-1, true, None) + epsilon).rsqrt()
}

/// Applies a rotary position embedding that pairs the halves of the last dimension, which is even.
pub fn rotate(input: &Tensor, cosines: &Tensor, sines: &Tensor) -> Tensor {
    try_kernel!(rotate(input, cosines, sines));
    let halves = input.chunk(2, -1);
    input * cosines + Tensor::cat(&[&-&halves[1], &halves[0]], -1) * sines
}

/// Applies LayerNorm over the last dimension.
pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Tensor {
    try_kernel!(layer_norm(input, weight, bias, epsilon));
    input.layer_norm(weight.size(), Some(weight), Some(bias), epsilon, false)
}

/// Computes attention within each attention group, with no mask and no copies. It returns `None` where
/// there is no kernel for these tensors: `groups` is then not called, and the caller uses libtorch's
/// attention.
///
/// The result has the queries' shape, with zeros in a row that no group asks for. `factors`
/// `[groups, heads, most queries, most keys]` multiply the probabilities, as dropout does.
#[cfg_attr(not(target_arch = "x86_64"), allow(unused_variables))]
pub fn grouped_attention(
    projections: Projections<&Tensor>,
    heads: i64,
    factors: Option<&Tensor>,
    groups: impl FnOnce() -> Vec<AttentionGroup>,
) -> Option<Tensor> {
    try_kernel!(attention(projections, heads, factors, groups).map(Some));
    None
}

/// Reshapes `[.., width]` into a matrix.
fn as_rows(tensor: &Tensor) -> Tensor {
    let mut shape = tensor.size();
    let width = shape.pop().expect("a linear layer's input has a last dimension");
    tensor.reshape([shape.iter().product(), width])
}

fn with_last(mut shape: Vec<i64>, width: i64) -> Vec<i64> {
    shape.pop();
    shape.push(width);
    shape
}
