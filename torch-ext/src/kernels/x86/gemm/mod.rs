//! Matrix products for operands of a few hundred rows, whose weights come from main memory.
//!
//! A library packs a block of the weight, waiting for memory, and only then multiplies. With few
//! rows to spread that wait over, it is a large share of the time. Here each block is fetched
//! while the one before it is multiplied, and a left operand with contiguous rows is not packed.

mod pack;
#[cfg(test)]
mod tests;
mod tile;

use std::sync::LazyLock;

use tile::{Avx2, Avx512, Kernel, Lookahead, ROWS};

use super::parts::Parts;
use super::{Matrix, empty};
use crate::memory::uncharged;

/// A packed block of the right operand is at most this deep and wide, to stay in the L2 cache.
const DEPTH: usize = 768;
const WIDTH: usize = 64;
/// One packed block is used for at most this many rows of the left operand.
const HEIGHT: usize = 128 * ROWS;

/// A product describes `output = addend + left * right`. The rows of `output` and of `addend` are
/// contiguous.
#[derive(Clone, Copy)]
pub struct Product {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub left: Matrix,
    pub right: Matrix,
    /// The addend may be `output` itself, or one row with a `row_step` of zero.
    pub addend: Option<Matrix>,
    pub output: Matrix,
}

impl Product {
    /// Computes the product, in which no size may be zero. The result has the same bits for any number
    /// of threads.
    pub unsafe fn run(self) {
        static USES_AVX512: LazyLock<bool> = LazyLock::new(|| {
            // SAFETY: the CPU has the instructions.
            is_x86_feature_detected!("avx512f") && unsafe { agrees_with_avx2::<Avx512>() }
        });
        match *USES_AVX512 {
            true => self.run_with::<Avx512>(),
            false => self.run_with::<Avx2>(),
        }
    }

    unsafe fn run_with<K: Kernel>(self) {
        // Threads share out whole tiles, along the side that lets each pack a part of the weight.
        let by_rows = self.packs_left() || self.columns <= 2 * WIDTH;
        let (length, unit, across) = match by_rows {
            true => (self.rows, ROWS, self.columns),
            false => (self.columns, K::COLUMNS, self.rows),
        };
        let parts = Parts::new(length.div_ceil(unit), unit * across * self.depth / 4);
        let [right_floats, left_floats] = self.packed_floats();
        let scratch = empty(&[parts.count as i64, (right_floats + left_floats) as i64]);
        let packed = Matrix::of(&scratch, right_floats + left_floats);
        parts.run(|part, tiles| {
            let (start, end) = (tiles.start * unit, length.min(tiles.end * unit));
            let share = match by_rows {
                true => self.part([start, 0], [end - start, self.columns]),
                false => self.part([0, start], [self.rows, end - start]),
            };
            share.in_blocks::<K>(packed.address(part, 0), packed.address(part, right_floats));
        });
    }

    fn packs_left(&self) -> bool {
        self.left.column_step != 1
    }

    /// Returns the room for a block of the right operand and for one of the left, in whole cache lines.
    /// It grows with every size, so a plan for the largest shapes holds for all.
    fn packed_floats(&self) -> [usize; 2] {
        let depth = self.depth.min(DEPTH).next_multiple_of(16);
        let rows = if self.packs_left() { self.rows.min(HEIGHT).next_multiple_of(ROWS) } else { 0 };
        [depth * WIDTH, depth * rows]
    }

    /// Returns the product that gives one rectangle of the output.
    #[inline(always)]
    fn part(&self, [top, side]: [usize; 2], [rows, columns]: [usize; 2]) -> Self {
        Self {
            rows,
            depth: self.depth,
            columns,
            left: self.left.at(top, 0),
            right: self.right.at(0, side),
            addend: self.addend.map(|addend| addend.at(top, side)),
            output: self.output.at(top, side),
        }
    }

    #[target_feature(enable = "avx2,fma")]
    unsafe fn in_blocks<K: Kernel>(&self, packed_right: *mut f32, packed_left: *mut f32) {
        let evenly = |total: usize, most: usize| total.div_ceil(total.div_ceil(most));
        let height = evenly(self.rows, HEIGHT).next_multiple_of(ROWS);
        let most_depth = evenly(self.depth, DEPTH).next_multiple_of(16);
        let block_size = |front: usize, side: usize| {
            [most_depth.min(self.depth - front), WIDTH.min(self.columns - side)]
        };
        for top in (0..self.rows).step_by(height) {
            let rows = height.min(self.rows - top);
            for front in (0..self.depth).step_by(most_depth) {
                let (mut left, [depth, _]) = (self.left.at(top, front), block_size(front, 0));
                if self.packs_left() {
                    left = pack::left(left, rows, depth, packed_left);
                }
                for side in (0..self.columns).step_by(WIDTH) {
                    let [_, columns] = block_size(front, side);
                    let right =
                        pack::right::<K>(self.right.at(front, side), depth, columns, packed_right);
                    let mut block =
                        Self { depth, left, right, ..self.part([top, side], [rows, columns]) };
                    if front > 0 {
                        block.addend = Some(block.output);
                    }
                    let (front, side) = if side + WIDTH < self.columns {
                        (front, side + WIDTH)
                    } else {
                        (front + depth, 0)
                    };
                    let next = Lookahead::new(self.right.at(front, side), block_size(front, side));
                    K::multiply(&block, next);
                }
            }
        }
    }
}

/// Returns whether the kernel gives the bits of AVX2's, on whole and ragged tiles, for both layouts of
/// the left operand, and with and without an addend. If not, it says so.
unsafe fn agrees_with_avx2<K: Kernel>() -> bool {
    let (rows, depth, columns) = (2 * ROWS + 1, 37, WIDTH + 19);
    let wave = |count: usize| Vec::from_iter((0..count).map(|index| (1.7 * index as f32).sin()));
    let [mut left, mut right, mut addend] =
        [rows * depth, depth * columns, rows * columns].map(wave);
    let (left, right) = (left.as_mut_ptr(), Matrix::dense(right.as_mut_ptr(), columns));
    let addend = Matrix::dense(addend.as_mut_ptr(), columns);
    let layouts = [Matrix::dense(left, depth), Matrix::dense(left, rows).transposed()];
    let agrees = layouts.into_iter().zip([None, Some(addend)]).all(|(left, addend)| {
        let [expected, got] = [Product::run_with::<Avx2>, Product::run_with::<K>].map(|run| {
            let mut result = vec![0.0; rows * columns];
            let output = Matrix::dense(result.as_mut_ptr(), columns);
            uncharged(|| run(Product { rows, depth, columns, left, right, addend, output }));
            result
        });
        got == expected
    });
    if !agrees {
        tracing::warn!("the AVX-512 product disagrees with the AVX2 one, which runs instead");
    }
    agrees
}
