//! LayerNorm. Each pass reads a row from memory once, and then from the cache.

use std::ops::Range;

use tch::{Kind, Tensor};

use super::lanes::{LANES, Lanes};
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};

pub fn layer_norm(input: &Tensor, weight: &Tensor, bias: &Tensor, epsilon: f64) -> Option<Tensor> {
    let shape = input.size();
    let (rows, width) = rows_and_width(&shape);
    let fits = |vector: &Tensor| vector.size() == [width as i64];
    if !(serves([input, weight, bias]) && width.is_multiple_of(LANES) && fits(weight) && fits(bias))
    {
        return None;
    }
    let [input, weight, bias] = [input, weight, bias].map(Tensor::contiguous);
    let (output, moments) = (empty(&shape), empty(&[rows as i64, 2]));
    let (norm, parts) =
        (Norm::of([&input, &weight, &moments], width), Parts::new(rows, 16 * width));
    let (shift, to) = (Matrix::of(&bias, width), Matrix::of(&output, width));
    // SAFETY: the shapes were checked, and the parts do not overlap.
    parts.run(|_, rows| unsafe { norm.forward(shift, epsilon as f32, to, rows) });

    let inputs = [&input, &weight, &bias];
    if backward::is_wanted(&inputs) {
        let saved = [input.detach(), weight.detach(), moments];
        backward::set(&output, &inputs, &[&input, &weight], move |gradient| {
            // Each part has its own sums for the weight and the bias.
            let sums = || empty(&[parts.count as i64, width as i64]);
            let results = [empty(&shape), sums(), sums()];
            let (norm, from) = (Norm::of(saved.each_ref(), width), Matrix::of(gradient, width));
            let [to, weights, biases] = results.each_ref().map(|result| Matrix::of(result, width));
            // SAFETY: as above. Autograd gives the gradient the output's shape.
            parts.run(|part, rows| unsafe {
                norm.backward(from, [to, weights.at(part, 0), biases.at(part, 0)], rows);
            });
            let total = |sums: Tensor| match parts.count {
                1 => sums.view(-1),
                _ => sums.sum_dim_intlist(0, false, Kind::Float),
            };
            let [input, weights, biases] = results;
            vec![input, total(weights), total(biases)]
        });
    }
    Some(output)
}

#[derive(Clone, Copy)]
struct Norm {
    input: Matrix,
    weight: Matrix,
    /// Each row has its mean and one over its deviation here.
    moments: Matrix,
    width: usize,
}

impl Norm {
    fn of([input, weight, moments]: [&Tensor; 3], width: usize) -> Self {
        let [input, weight] = [input, weight].map(|tensor| Matrix::of(tensor, width));
        Self { input, weight, moments: Matrix::of(moments, 2), width }
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn forward(self, bias: Matrix, epsilon: f32, output: Matrix, rows: Range<usize>) {
        let Self { input, weight, moments, width } = self;
        let (zero, count) = (Lanes::splat(0.0), Lanes::splat(width as f32));
        for row in rows {
            let mut sum = zero;
            for column in (0..width).step_by(LANES) {
                sum = sum + input.load(row, column);
            }
            let (mean, mut squares) = (sum.total() / count, zero);
            for column in (0..width).step_by(LANES) {
                let centred = input.load(row, column) - mean;
                squares = centred.mul_add(centred, squares);
            }
            let scale = ((squares.total() / count).first() + epsilon).sqrt().recip();
            (*moments.address(row, 0), *moments.address(row, 1)) = (mean.first(), scale);
            for column in (0..width).step_by(LANES) {
                let normed = (input.load(row, column) - mean) * Lanes::splat(scale);
                output.store(
                    row,
                    column,
                    normed.mul_add(weight.load(0, column), bias.load(0, column)),
                );
            }
        }
    }

    /// Writes the gradients of the input's rows, and their sums for the weight and the bias.
    #[target_feature(enable = "avx2,fma")]
    unsafe fn backward(
        self,
        gradient: Matrix,
        [to, weights, biases]: [Matrix; 3],
        rows: Range<usize>,
    ) {
        let Self { input, weight, moments, width } = self;
        let (zero, count) = (Lanes::splat(0.0), Lanes::splat(width as f32));
        weights.data.write_bytes(0, width);
        biases.data.write_bytes(0, width);
        for row in rows {
            let mean = Lanes::splat(*moments.address(row, 0));
            let scale = Lanes::splat(*moments.address(row, 1));
            let (mut sum, mut along) = (zero, zero);
            for column in (0..width).step_by(LANES) {
                let (normed, given) =
                    ((input.load(row, column) - mean) * scale, gradient.load(row, column));
                weights.store(0, column, given.mul_add(normed, weights.load(0, column)));
                biases.store(0, column, given + biases.load(0, column));
                let weighted = given * weight.load(0, column);
                (sum, along) = (sum + weighted, weighted.mul_add(normed, along));
            }
            let (sum, along) = (sum.total() / count, along.total() / count);
            for column in (0..width).step_by(LANES) {
                let normed = (input.load(row, column) - mean) * scale;
                let weighted = gradient.load(row, column) * weight.load(0, column);
                to.store(row, column, (weighted - normed.mul_add(along, sum)) * scale);
            }
        }
    }
}
