//! Kernels for f32 on CPUs with AVX2 and FMA.
//!
//! Each entry point gives `None` unless [`serves`] holds and the shapes fit, which is what makes
//! the raw loops behind it sound. Those are `unsafe fn`s whose pointers must cover the sizes that
//! they are given.
#![allow(unsafe_op_in_unsafe_fn, clippy::needless_range_loop)]

mod attention;
mod gelu;
mod gemm;
mod lanes;
mod layer_norm;
mod linear;
mod parts;
mod rms_norm;
mod rotary;

pub use attention::attention;
pub use gelu::{gelu, sigmoid_gated};
use lanes::Lanes;
pub use layer_norm::layer_norm;
pub use linear::{bias_gradient, linear, weight_gradient};
pub use rms_norm::rms_norm;
pub use rotary::rotate;
use tch::Tensor;

use super::backward;
use crate::ffi;

/// Returns whether the CPU has the instructions, and all these are f32, in its memory and not empty.
fn serves<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> bool {
    // SAFETY: the tensor is live.
    let fits = |tensor: &Tensor| unsafe { ffi::baton_is_dense_cpu_f32(tensor.as_ptr()) };
    super::run_on(tch::Device::Cpu) && tensors.into_iter().all(fits)
}

fn empty(shape: &[i64]) -> Tensor {
    Tensor::empty(shape, tch::kind::FLOAT_CPU)
}

/// Returns the number of rows of `[.., width]`, and the width. A scalar is one row of one.
fn rows_and_width(shape: &[i64]) -> (usize, usize) {
    let (&width, leading) = shape.split_last().unwrap_or((&1, &[]));
    (leading.iter().product::<i64>() as usize, width as usize)
}

/// This is a matrix in memory. One of its steps is 1.
#[derive(Clone, Copy)]
struct Matrix {
    data: *mut f32,
    row_step: usize,
    column_step: usize,
}

// SAFETY: it is an address. The threads of a kernel write through it to places of their own.
unsafe impl Sync for Matrix {}

impl Matrix {
    /// Views the data of a contiguous tensor, in rows of this width.
    fn of(tensor: &Tensor, width: usize) -> Self {
        Self::dense(tensor.data_ptr().cast(), width)
    }

    #[inline(always)]
    fn dense(data: *mut f32, width: usize) -> Self {
        Self { data, row_step: width, column_step: 1 }
    }

    #[inline(always)]
    fn transposed(self) -> Self {
        Self { data: self.data, row_step: self.column_step, column_step: self.row_step }
    }

    /// Returns the part that starts at this element.
    #[inline(always)]
    fn at(self, row: usize, column: usize) -> Self {
        Self {
            data: self.data.wrapping_add(row * self.row_step + column * self.column_step),
            ..self
        }
    }

    /// Returns the address of an element, in a matrix whose rows are contiguous.
    #[inline(always)]
    fn address(self, row: usize, column: usize) -> *mut f32 {
        self.data.wrapping_add(row * self.row_step + column)
    }

    #[inline(always)]
    unsafe fn load(self, row: usize, column: usize) -> Lanes {
        self.address(row, column).cast::<Lanes>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(self, row: usize, column: usize, value: Lanes) {
        self.address(row, column).cast::<Lanes>().write_unaligned(value);
    }
}
