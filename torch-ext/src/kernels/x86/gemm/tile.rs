//! Multiplies a packed block, one tile of the output at a time, with the tile's sums in registers.

use std::arch::x86_64::*;

use super::{Matrix, Product};

/// A tile has this many rows.
pub const ROWS: usize = 6;
/// A cache line holds this many floats.
const LINE: usize = 16;
/// One line is fetched ahead for every so many steps of depth.
const STEPS_PER_FETCH: usize = 8;

/// A kernel multiplies with one instruction set's tile.
pub trait Kernel {
    /// The kernel's tile has this many columns.
    const COLUMNS: usize;

    /// Multiplies a block whose right operand is packed, and whose left one is packed or has contiguous
    /// rows.
    unsafe fn multiply(block: &Product, next: Lookahead);
}

/// The AVX2 kernel's sums take 12 of the 16 registers.
pub struct Avx2;

impl Kernel for Avx2 {
    const COLUMNS: usize = 2 * <__m256>::LANES;

    #[target_feature(enable = "avx2,fma")]
    #[inline(never)]
    unsafe fn multiply(block: &Product, next: Lookahead) {
        in_tiles::<__m256, 2>(block, next);
    }
}

/// The AVX-512 kernel's sums take 24 of the 32 registers.
pub struct Avx512;

impl Kernel for Avx512 {
    const COLUMNS: usize = 4 * <__m512>::LANES;

    #[target_feature(enable = "avx512f")]
    unsafe fn multiply(block: &Product, next: Lookahead) {
        in_tiles::<__m512, 4>(block, next);
    }
}

/// A vector is a register of floats, laid out like an array of them.
pub trait Vector: Copy {
    const LANES: usize = size_of::<Self>() / size_of::<f32>();
    unsafe fn splat(value: f32) -> Self;
    unsafe fn plus(self, other: Self) -> Self;
    unsafe fn times_plus(self, factor: Self, addend: Self) -> Self;
}

macro_rules! vector {
    ($register:ty, $splat:ident, $plus:ident, $times_plus:ident) => {
        impl Vector for $register {
            #[inline(always)]
            unsafe fn splat(value: f32) -> Self {
                $splat(value)
            }

            #[inline(always)]
            unsafe fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }

            #[inline(always)]
            unsafe fn times_plus(self, factor: Self, addend: Self) -> Self {
                $times_plus(self, factor, addend)
            }
        }
    };
}

vector!(__m256, _mm256_set1_ps, _mm256_add_ps, _mm256_fmadd_ps);
vector!(__m512, _mm512_set1_ps, _mm512_add_ps, _mm512_fmadd_ps);

/// A lookahead fetches a block into the L2 cache, a line at a time, without waiting for it.
pub struct Lookahead {
    /// These are the block's contiguous runs that are still to come, as rows.
    runs: Matrix,
    count: usize,
    length: usize,
    fetched: usize,
}

impl Lookahead {
    pub fn new(block: Matrix, [rows, columns]: [usize; 2]) -> Self {
        let (runs, count, length) = match block.column_step {
            1 => (block, rows, columns),
            _ => (block.transposed(), columns, rows),
        };
        Self { runs, count: if length == 0 { 0 } else { count }, length, fetched: 0 }
    }

    #[inline(always)]
    unsafe fn advance(&mut self) {
        if self.count > 0 {
            _mm_prefetch::<_MM_HINT_T1>(self.runs.address(0, self.fetched).cast());
            self.fetched += LINE;
            if self.fetched >= self.length {
                (self.runs, self.count, self.fetched) = (self.runs.at(1, 0), self.count - 1, 0);
            }
        }
    }
}

/// Multiplies a block with tiles that are `N` vectors wide.
#[inline(always)]
pub unsafe fn in_tiles<V: Vector, const N: usize>(block: &Product, mut next: Lookahead) {
    for top in (0..block.rows).step_by(ROWS) {
        let strip = block.part([top, 0], [ROWS.min(block.rows - top), block.columns]);
        match strip.rows {
            1 => strip_of::<V, N, 1>(strip, &mut next),
            2 => strip_of::<V, N, 2>(strip, &mut next),
            3 => strip_of::<V, N, 3>(strip, &mut next),
            4 => strip_of::<V, N, 4>(strip, &mut next),
            5 => strip_of::<V, N, 5>(strip, &mut next),
            _ => strip_of::<V, N, ROWS>(strip, &mut next),
        }
    }
}

/// Multiplies one row of tiles, `R` high.
#[inline(always)]
unsafe fn strip_of<V: Vector, const N: usize, const R: usize>(
    strip: Product,
    next: &mut Lookahead,
) {
    let width = N * V::LANES;
    for side in (0..strip.columns).step_by(width) {
        let tile = strip.part([0, side], [R, width.min(strip.columns - side)]);
        for row in 0..R {
            for column in (0..width).step_by(LINE) {
                _mm_prefetch::<_MM_HINT_T0>(tile.output.address(row, column).cast());
            }
        }
        // The steps are spelled out so that the compiler folds them into the addresses.
        let sums = match tile.left.column_step {
            1 => sums::<V, N, R>(&tile, [tile.left.row_step, 1], next),
            _ => sums::<V, N, R>(&tile, [1, ROWS], next),
        };
        write(&tile, sums);
    }
}

#[inline(always)]
unsafe fn sums<V: Vector, const N: usize, const R: usize>(
    tile: &Product,
    [row_step, column_step]: [usize; 2],
    next: &mut Lookahead,
) -> [[V; N]; R] {
    let mut sums = [[V::splat(0.0); N]; R];
    let mut left = Matrix { data: tile.left.data, row_step, column_step };
    let mut right = tile.right.data.cast_const().cast::<[V; N]>();
    for _ in 0..tile.depth / STEPS_PER_FETCH {
        next.advance();
        for _ in 0..STEPS_PER_FETCH {
            step(&mut sums, &mut left, &mut right);
        }
    }
    for _ in 0..tile.depth % STEPS_PER_FETCH {
        step(&mut sums, &mut left, &mut right);
    }
    sums
}

/// Adds one column of the left operand times one row of the right, and moves on in both.
#[inline(always)]
unsafe fn step<V: Vector, const N: usize, const R: usize>(
    sums: &mut [[V; N]; R],
    left: &mut Matrix,
    right: &mut *const [V; N],
) {
    let factors = right.read_unaligned();
    for row in 0..R {
        let value = V::splat(*left.at(row, 0).data);
        for part in 0..N {
            sums[row][part] = value.times_plus(factors[part], sums[row][part]);
        }
    }
    (*left, *right) = (left.at(0, 1), right.add(1));
}

#[inline(always)]
unsafe fn write<V: Vector, const N: usize, const R: usize>(tile: &Product, sums: [[V; N]; R]) {
    if tile.columns < N * V::LANES {
        // A copy, so that only this rare case takes the sums out of their registers.
        let sums = std::hint::black_box(sums);
        return write_part(tile, Matrix::dense(sums.as_ptr().cast_mut().cast(), N * V::LANES));
    }
    for row in 0..R {
        for part in 0..N {
            let (column, mut sum) = (part * V::LANES, sums[row][part]);
            if let Some(addend) = tile.addend {
                sum = sum.plus(addend.address(row, column).cast::<V>().read_unaligned());
            }
            tile.output.address(row, column).cast::<V>().write_unaligned(sum);
        }
    }
}

#[inline(always)]
unsafe fn write_part(tile: &Product, sums: Matrix) {
    for row in 0..tile.rows {
        for column in 0..tile.columns {
            let sum = *sums.address(row, column);
            *tile.output.address(row, column) = match tile.addend {
                Some(addend) => sum + *addend.address(row, column),
                None => sum,
            };
        }
    }
}
