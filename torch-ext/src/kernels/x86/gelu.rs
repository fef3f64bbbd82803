//! GELU and its approximations, each with its slope from the same pass: both need the same exponential.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::ops::Range;

use tch::Tensor;

use super::lanes::{LANES, Lanes};
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};

pub fn gelu(input: &Tensor) -> Option<Tensor> {
    // SAFETY: `activate` gives vectors that all the matrices have.
    activate(input, |from, to, slopes, vectors| unsafe { exact(from, to, slopes, vectors) })
}

/// Multiplies each `x` by the sigmoid of `linear * x + cubic * x³`.
pub fn sigmoid_gated(input: &Tensor, terms: [f32; 2]) -> Option<Tensor> {
    // SAFETY: `activate` gives vectors that all the matrices have.
    activate(input, |from, to, slopes, vectors| unsafe { gated(terms, from, to, slopes, vectors) })
}

/// Has `fill` write the values, and the slopes if those are wanted, for parts that do not overlap.
fn activate(
    input: &Tensor,
    fill: impl Fn(Matrix, Matrix, Option<Matrix>, Range<usize>) + Sync,
) -> Option<Tensor> {
    let shape = input.size();
    let (rows, width) = rows_and_width(&shape);
    if !serves([input]) || !width.is_multiple_of(LANES) {
        return None;
    }
    let (input, output) = (input.contiguous(), empty(&shape));
    let slope = backward::is_wanted(&[&input]).then(|| empty(&shape));
    let vectors = |tensor| Matrix::of(tensor, LANES);
    let (from, to, slopes) = (vectors(&input), vectors(&output), slope.as_ref().map(vectors));
    Parts::new(rows * width / LANES, 30 * LANES).run(|_, part| fill(from, to, slopes, part));
    if let Some(slope) = slope {
        backward::set(&output, &[&input], &[], move |gradient| vec![gradient * &slope]);
    }
    Some(output)
}

#[target_feature(enable = "avx2,fma")]
unsafe fn exact(input: Matrix, output: Matrix, slope: Option<Matrix>, vectors: Range<usize>) {
    // Abramowitz and Stegun's formula 7.1.26 for erf, which is good to 1.5e-7.
    const P: f32 = 0.327_591_1;
    const A: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (one, half) = (Lanes::splat(1.0), Lanes::splat(0.5));
    let peak_density = Lanes::splat(0.5 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2);
    for index in vectors {
        let x = input.load(index, 0);
        let bell = (x * x * Lanes::splat(-0.5)).exp();
        let t = one / x.abs().mul_add(Lanes::splat(P * FRAC_1_SQRT_2), one);
        let tail = t.polynomial(&A) * (half * t) * bell;
        let probability = x.choose(tail, one - tail);
        output.store(index, 0, x * probability);
        if let Some(slope) = slope {
            slope.store(index, 0, (x * peak_density).mul_add(bell, probability));
        }
    }
}

#[target_feature(enable = "avx2,fma")]
unsafe fn gated(
    [linear, cubic]: [f32; 2],
    input: Matrix,
    output: Matrix,
    slope: Option<Matrix>,
    vectors: Range<usize>,
) {
    let (zero, one, linear) = (Lanes::splat(0.0), Lanes::splat(1.0), Lanes::splat(linear));
    for index in vectors {
        let x = input.load(index, 0);
        let argument = x * (x * x).mul_add(Lanes::splat(cubic), linear);
        let decay = (zero - argument.abs()).exp();
        let larger = one / (one + decay);
        let smaller = decay * larger;
        let gate = argument.choose(smaller, larger);
        output.store(index, 0, x * gate);
        if let Some(slope) = slope {
            let growth = (x * x).mul_add(Lanes::splat(3.0 * cubic), linear);
            slope.store(index, 0, (x * smaller * larger).mul_add(growth, gate));
        }
    }
}
