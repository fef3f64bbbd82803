//! The three products of a linear layer, and the sum for its bias.

use std::ops::Range;

use tch::Tensor;

use super::gemm::Product;
use super::lanes::{LANES, Lanes};
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};
use crate::kernels::{Sum, with_last};

pub fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Option<Tensor> {
    let shape = input.size();
    let (rows, inputs) = rows_and_width(&shape);
    let outputs = weight.size2().ok().filter(|sizes| sizes.1 == inputs as i64)?.0 as usize;
    let bias_fits = bias.is_none_or(|bias| bias.size() == [outputs as i64] && bias.is_contiguous());
    if !(serves([input, weight].into_iter().chain(bias)) && !shape.is_empty() && bias_fits) {
        return None;
    }
    let is_transposed = !weight.is_contiguous() && weight.tr().is_contiguous();
    let weight = if is_transposed { weight.detach() } else { weight.detach().contiguous() };
    let matrix = move |weight: &Tensor| match is_transposed {
        true => Matrix::of(weight, outputs).transposed(),
        false => Matrix::of(weight, inputs),
    };
    let input = input.contiguous();
    let output = empty(&with_last(shape.clone(), outputs as i64));
    let product = Product {
        rows,
        depth: inputs,
        columns: outputs,
        left: Matrix::of(&input, inputs),
        right: matrix(&weight).transposed(),
        addend: bias.map(|bias| Matrix::of(bias, 0)),
        output: Matrix::of(&output, outputs),
    };
    // SAFETY: the shapes were checked.
    unsafe { product.run() };

    if backward::is_wanted(&[&input]) {
        backward::set(&output, &[&input], &[&weight.detach()], move |gradient| {
            let result = empty(&shape);
            let product = Product {
                rows,
                depth: outputs,
                columns: inputs,
                left: Matrix::of(gradient, outputs),
                right: matrix(&weight),
                addend: None,
                output: Matrix::of(&result, inputs),
            };
            // SAFETY: as above. Autograd gives the gradient the output's shape.
            unsafe { product.run() };
            vec![result]
        });
    }
    Some(output)
}

pub fn weight_gradient(sum: &Tensor, mode: Sum, gradient: &Tensor, input: &Tensor) -> Option<()> {
    let ((rows, outputs), (input_rows, inputs)) =
        (rows_and_width(&gradient.size()), rows_and_width(&input.size()));
    let fits = rows == input_rows && sum.size() == [outputs as i64, inputs as i64];
    if !(serves([sum, gradient, input]) && fits && sum.is_contiguous()) {
        return None;
    }
    let (gradient, input, sum) =
        (gradient.contiguous(), input.contiguous(), Matrix::of(sum, inputs));
    let product = Product {
        rows: outputs,
        depth: rows,
        columns: inputs,
        left: Matrix::of(&gradient, outputs).transposed(),
        right: Matrix::of(&input, inputs),
        addend: (mode == Sum::Continue).then_some(sum),
        output: sum,
    };
    // SAFETY: the shapes were checked.
    unsafe { product.run() };
    Some(())
}

pub fn bias_gradient(sum: &Tensor, mode: Sum, gradient: &Tensor) -> Option<()> {
    let (rows, width) = rows_and_width(&gradient.size());
    let fits = width.is_multiple_of(LANES) && sum.size() == [width as i64];
    if !(serves([sum, gradient]) && fits && sum.is_contiguous()) {
        return None;
    }
    let gradient = gradient.contiguous();
    let (from, sum) = (Matrix::of(&gradient, width), Matrix::of(sum, width));
    // SAFETY: the shapes were checked, and the parts do not overlap.
    Parts::new(width / LANES, rows * LANES)
        .run(|_, part| unsafe { add_rows(sum, mode, from, rows, part) });
    Some(())
}

/// Puts the sum of all rows into `sum`, for just these vectors of each row.
#[target_feature(enable = "avx2,fma")]
unsafe fn add_rows(sum: Matrix, mode: Sum, from: Matrix, rows: usize, vectors: Range<usize>) {
    // Few enough for the CPU to prefetch each as a stream of its own.
    const ROWS_AT_ONCE: usize = 8;
    if mode == Sum::Start {
        sum.address(0, vectors.start * LANES).write_bytes(0, vectors.len() * LANES);
    }
    for top in (0..rows).step_by(ROWS_AT_ONCE) {
        for vector in vectors.clone() {
            let (column, mut total) = (vector * LANES, Lanes::splat(0.0));
            for row in top..rows.min(top + ROWS_AT_ONCE) {
                total = total + from.load(row, column);
            }
            sum.store(0, column, sum.load(0, column) + total);
        }
    }
}
