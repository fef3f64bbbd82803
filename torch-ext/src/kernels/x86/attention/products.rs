//! The two small products of attention, over rows that are listed by number.

use crate::kernels::x86::Matrix;
use crate::kernels::x86::lanes::{LANES, Lanes};

/// This is a matrix with the numbers of some of its rows.
pub type Listed<'a> = (Matrix, &'a [usize]);

/// Three rows of four vectors take 12 of the 16 registers.
const ROWS: usize = 3;
const ACROSS: usize = 4;

/// Sets `to[i][j]` to the dot product of `left[i]` and `right[j]`, over `width` columns. Each row of
/// `to` is written up to a multiple of four.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn dots(to: Matrix, (left, rows): Listed, right: Listed, width: usize) {
    for (chunk, rows) in rows.chunks(ROWS).enumerate() {
        let to = to.at(chunk * ROWS, 0);
        match *rows {
            [a, b, c] => dots_of(to, left, [a, b, c], right, width),
            [a, b] => dots_of(to, left, [a, b], right, width),
            _ => dots_of(to, left, [rows[0]], right, width),
        }
    }
}

#[inline(always)]
unsafe fn dots_of<const R: usize>(
    to: Matrix,
    left: Matrix,
    rows: [usize; R],
    (right, others): Listed,
    width: usize,
) {
    for first in (0..others.len()).step_by(ACROSS) {
        let mut four = [right; ACROSS];
        for other in 0..ACROSS {
            four[other] = right.at(others[(first + other).min(others.len() - 1)], 0);
        }
        let mut sums = [[Lanes::splat(0.0); ACROSS]; R];
        for vector in 0..width / LANES {
            for other in 0..ACROSS {
                let factor = four[other].load(0, vector * LANES);
                for row in 0..R {
                    sums[row][other] =
                        left.load(rows[row], vector * LANES).mul_add(factor, sums[row][other]);
                }
            }
        }
        for row in 0..R {
            to.address(row, first).cast::<[f32; ACROSS]>().write(Lanes::totals(sums[row]));
        }
    }
}

/// Adds to `to[i]` the sum over `j` of `weights[i][j]` times `from[j]`, in `width` columns.
#[target_feature(enable = "avx2,fma")]
pub unsafe fn add_mixtures((to, rows): Listed, weights: Matrix, from: Listed, width: usize) {
    for (chunk, rows) in rows.chunks(ROWS).enumerate() {
        let weights = weights.at(chunk * ROWS, 0);
        match *rows {
            [a, b, c] => mix_rows(to, [a, b, c], weights, from, width),
            [a, b] => mix_rows(to, [a, b], weights, from, width),
            _ => mix_rows(to, [rows[0]], weights, from, width),
        }
    }
}

#[inline(always)]
unsafe fn mix_rows<const R: usize>(
    to: Matrix,
    rows: [usize; R],
    weights: Matrix,
    (from, others): Listed,
    width: usize,
) {
    let mut column = 0;
    while column + ACROSS * LANES <= width {
        mix::<R, ACROSS>(to.at(0, column), rows, weights, (from.at(0, column), others));
        column += ACROSS * LANES;
    }
    while column < width {
        mix::<R, 1>(to.at(0, column), rows, weights, (from.at(0, column), others));
        column += LANES;
    }
}

/// Adds the mixtures for `R` rows of `N` vectors.
#[inline(always)]
unsafe fn mix<const R: usize, const N: usize>(
    to: Matrix,
    rows: [usize; R],
    weights: Matrix,
    (from, others): Listed,
) {
    let mut sums = [[Lanes::splat(0.0); N]; R];
    for (index, &other) in others.iter().enumerate() {
        for part in 0..N {
            let value = from.load(other, part * LANES);
            for row in 0..R {
                sums[row][part] =
                    Lanes::splat(*weights.at(row, index).data).mul_add(value, sums[row][part]);
            }
        }
    }
    for row in 0..R {
        for part in 0..N {
            to.store(rows[row], part * LANES, to.load(rows[row], part * LANES) + sums[row][part]);
        }
    }
}
