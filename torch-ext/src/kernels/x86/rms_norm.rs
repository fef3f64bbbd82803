//! Division of each row by the root of its mean square.

use std::ops::Range;

use tch::Tensor;

use super::lanes::{LANES, Lanes};
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};

pub fn rms_norm(input: &Tensor, epsilon: f64) -> Option<Tensor> {
    let shape = input.size();
    let (rows, width) = rows_and_width(&shape);
    if !serves([input]) || !width.is_multiple_of(LANES) {
        return None;
    }
    let (input, parts) = (input.contiguous(), Parts::new(rows, 8 * width));
    let run = move |input: &Tensor, gradient: Option<&Tensor>| {
        let result = empty(&shape);
        let [from, to] = [input, &result].map(|tensor| Matrix::of(tensor, width));
        let gradient = gradient.map(|gradient| Matrix::of(gradient, width));
        // SAFETY: all have the input's shape, and the parts do not overlap.
        parts.run(|_, rows| unsafe { pass(from, gradient, to, (width, epsilon as f32), rows) });
        result
    };
    let output = run(&input, None);
    if backward::is_wanted(&[&input]) {
        let saved = input.detach();
        backward::set(&output, &[&input], &[&input], move |it| vec![run(&saved, Some(it))]);
    }
    Some(output)
}

/// Writes the normalised rows or, given their `gradient`, that of the input.
#[target_feature(enable = "avx2,fma")]
unsafe fn pass(
    input: Matrix,
    gradient: Option<Matrix>,
    result: Matrix,
    (width, epsilon): (usize, f32),
    rows: Range<usize>,
) {
    let source = gradient.unwrap_or(input);
    for row in rows {
        let (mut squares, mut products) = (Lanes::splat(0.0), Lanes::splat(0.0));
        for column in (0..width).step_by(LANES) {
            let x = input.load(row, column);
            (squares, products) =
                (x.mul_add(x, squares), x.mul_add(source.load(row, column), products));
        }
        let scale = (squares.total().first() / width as f32 + epsilon).sqrt().recip();
        let along = match gradient {
            Some(_) => products.total().first() / width as f32 * scale * scale,
            None => 0.0,
        };
        for column in (0..width).step_by(LANES) {
            let across =
                input.load(row, column).mul_add(Lanes::splat(-along), source.load(row, column));
            result.store(row, column, across * Lanes::splat(scale));
        }
    }
}
