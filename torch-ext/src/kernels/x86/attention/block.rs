//! One head's attention of a few queries to their keys.

use super::products::{add_mixtures, dots};
use crate::kernels::x86::Matrix;
use crate::kernels::x86::lanes::{LANES, Lanes};

#[derive(Clone, Copy)]
pub struct Operands {
    pub queries: Matrix,
    pub keys: Matrix,
    pub values: Matrix,
}

impl Operands {
    /// Returns the operands from this column on.
    pub fn at(self, column: usize) -> Self {
        let [queries, keys, values] =
            [self.queries, self.keys, self.values].map(|matrix| matrix.at(0, column));
        Self { queries, keys, values }
    }
}

pub struct Block<'a> {
    pub inputs: Operands,
    /// This is the head's width in floats, which fill whole vectors.
    pub head: usize,
    /// The queries and the keys are listed by their row numbers.
    pub queries: &'a [usize],
    pub keys: &'a [usize],
    /// The factors on the probabilities are `[queries, keys]`.
    pub factors: Option<Matrix>,
    /// Each scratch matrix is `[queries, keys]`, with rows that are filled up to whole vectors.
    pub scratch: [Matrix; 2],
}

impl Block<'_> {
    /// Adds the attention's result to the queries' rows of `output`.
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn forward(&self, output: Matrix) {
        let weights = self.probabilities();
        self.apply_factors(weights);
        add_mixtures((output, self.queries), weights, (self.inputs.values, self.keys), self.head);
    }

    /// Adds to the gradients of the inputs, given the output's `gradient`.
    #[target_feature(enable = "avx2,fma")]
    pub unsafe fn backward(&self, gradient: Matrix, to: Operands) {
        let &Self { inputs, head, queries, keys, .. } = self;
        let (weights, slopes) = (self.probabilities(), self.scratch[1]);
        dots(slopes, (gradient, queries), (inputs.values, keys), head);
        self.apply_factors(slopes);
        for row in 0..queries.len() {
            self.fill_up(slopes, row, 0.0);
            let mut sum = Lanes::splat(0.0);
            for column in self.vectors() {
                sum = weights.load(row, column).mul_add(slopes.load(row, column), sum);
            }
            let mean = sum.total();
            for column in self.vectors() {
                let slope = weights.load(row, column) * (slopes.load(row, column) - mean);
                slopes.store(row, column, slope * self.scale());
            }
        }
        self.apply_factors(weights);
        add_mixtures((to.values, keys), weights.transposed(), (gradient, queries), head);
        add_mixtures((to.queries, queries), slopes, (inputs.keys, keys), head);
        add_mixtures((to.keys, keys), slopes.transposed(), (inputs.queries, queries), head);
    }

    #[inline(always)]
    unsafe fn probabilities(&self) -> Matrix {
        let (scores, rows) = (self.scratch[0], 0..self.queries.len());
        dots(scores, (self.inputs.queries, self.queries), (self.inputs.keys, self.keys), self.head);
        // One short loop for each step, so that the CPU overlaps the rows.
        for row in rows.clone() {
            self.fill_up(scores, row, f32::NEG_INFINITY);
            let mut largest = Lanes::splat(f32::NEG_INFINITY);
            for column in self.vectors() {
                largest = largest.max(scores.load(row, column));
            }
            let largest = largest.largest();
            for column in self.vectors() {
                scores.store(row, column, (scores.load(row, column) - largest) * self.scale());
            }
        }
        let all = Matrix::dense(scores.data, LANES);
        for vector in 0..rows.len() * scores.row_step / LANES {
            all.store(vector, 0, all.load(vector, 0).exp());
        }
        for row in rows {
            let mut sum = Lanes::splat(0.0);
            for column in self.vectors() {
                sum = sum + scores.load(row, column);
            }
            let share = Lanes::splat(1.0) / sum.total();
            for column in self.vectors() {
                scores.store(row, column, scores.load(row, column) * share);
            }
        }
        scores
    }

    #[inline(always)]
    unsafe fn scale(&self) -> Lanes {
        Lanes::splat((self.head as f32).sqrt().recip())
    }

    /// Yields the first column of each vector in a row of scratch.
    #[inline(always)]
    fn vectors(&self) -> impl Iterator<Item = usize> {
        (0..self.keys.len().div_ceil(LANES)).map(|vector| vector * LANES)
    }

    /// Sets what follows the last key in a row of scratch.
    #[inline(always)]
    unsafe fn fill_up(&self, matrix: Matrix, row: usize, filler: f32) {
        let last = matrix.row_step - LANES;
        matrix.store(row, last, matrix.load(row, last).keep_first(self.keys.len() - last, filler));
    }

    #[inline(always)]
    unsafe fn apply_factors(&self, matrix: Matrix) {
        let Some(factors) = self.factors else { return };
        for row in 0..self.queries.len() {
            let values = std::slice::from_raw_parts_mut(matrix.address(row, 0), self.keys.len());
            let factors = std::slice::from_raw_parts(factors.address(row, 0), self.keys.len());
            values.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor);
        }
    }
}
