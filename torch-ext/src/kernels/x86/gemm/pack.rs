//! Copies blocks of the operands into the order in which tiles read them.
//!
//! A packed block is a list of panels, each with its elements by depth first. It is described by
//! a [`Matrix`] whose steps lead to the start of a panel, and along that panel's depth.

use std::arch::x86_64::*;

use super::Matrix;
use super::tile::{Kernel, ROWS};
use crate::kernels::x86::lanes::LANES;

/// This many rows of a source are read side by side. Their step is often a multiple of the page size,
/// so that more would evict each other from the L1 cache.
const STREAMS: usize = 8;

/// Packs panels of [`ROWS`] rows, from a source whose columns are contiguous.
#[inline(always)]
pub unsafe fn left(source: Matrix, rows: usize, depth: usize, to: *mut f32) -> Matrix {
    let (source, packed) =
        (source.transposed(), Matrix { data: to, row_step: depth, column_step: ROWS });
    let (whole_depth, whole_rows) = (depth - depth % STREAMS, rows - rows % ROWS);
    for front in (0..whole_depth).step_by(STREAMS) {
        for row in (0..whole_rows).step_by(ROWS) {
            let to = packed.at(row, front).data;
            for level in 0..STREAMS {
                to.add(level * ROWS)
                    .copy_from_nonoverlapping(source.address(front + level, row), ROWS);
            }
        }
    }
    for level in 0..depth {
        for row in (if level < whole_depth { whole_rows } else { 0 }..rows).step_by(ROWS) {
            let (from, to) = (source.address(level, row), packed.at(row, level).data);
            match rows - row {
                ROWS.. => to.copy_from_nonoverlapping(from, ROWS),
                rest => to.copy_from_nonoverlapping(from, rest),
            }
        }
    }
    packed
}

/// Packs panels of the kernel's columns. The last is filled up with zeros.
#[inline(always)]
pub unsafe fn right<K: Kernel>(
    source: Matrix,
    depth: usize,
    columns: usize,
    to: *mut f32,
) -> Matrix {
    let packed = Matrix { data: to, row_step: K::COLUMNS, column_step: depth };
    let panel = |side: usize| Matrix::dense(packed.at(0, side).data, K::COLUMNS);
    let whole_columns = columns - columns % K::COLUMNS;
    let mut whole_depth = depth;
    if source.column_step == 1 {
        for front in (0..depth).step_by(STREAMS) {
            for side in (0..whole_columns).step_by(K::COLUMNS) {
                for level in front..depth.min(front + STREAMS) {
                    panel(side)
                        .address(level, 0)
                        .copy_from_nonoverlapping(source.address(level, side), K::COLUMNS);
                }
            }
        }
    } else {
        whole_depth -= depth % 16;
        for side in (0..whole_columns).step_by(K::COLUMNS) {
            // One cache line of each source row at a time, so that every line is visited once.
            for front in (0..whole_depth).step_by(16) {
                for column in (0..K::COLUMNS).step_by(LANES) {
                    for level in (front..front + 16).step_by(4) {
                        let from = source.at(level, side + column).transposed();
                        transpose(from, panel(side).at(level, column));
                    }
                }
            }
        }
    }
    for side in (0..columns).step_by(K::COLUMNS) {
        for level in if side < whole_columns { whole_depth } else { 0 }..depth {
            let to = panel(side).address(level, 0);
            to.write_bytes(0, K::COLUMNS);
            for column in 0..K::COLUMNS.min(columns - side) {
                *to.add(column) = *source.at(level, side + column).data;
            }
        }
    }
    packed
}

/// Transposes 8 rows of 4 into 4 rows of 8.
#[inline(always)]
unsafe fn transpose(from: Matrix, to: Matrix) {
    let mut rows = [_mm256_setzero_ps(); 4];
    for row in 0..4 {
        rows[row] = _mm256_loadu2_m128(from.address(row + 4, 0), from.address(row, 0));
    }
    let [a, b, c, d] = rows;
    let (low_ab, low_cd) = (_mm256_unpacklo_ps(a, b), _mm256_unpacklo_ps(c, d));
    let (high_ab, high_cd) = (_mm256_unpackhi_ps(a, b), _mm256_unpackhi_ps(c, d));
    _mm256_storeu_ps(to.address(0, 0), _mm256_shuffle_ps::<0x44>(low_ab, low_cd));
    _mm256_storeu_ps(to.address(1, 0), _mm256_shuffle_ps::<0xee>(low_ab, low_cd));
    _mm256_storeu_ps(to.address(2, 0), _mm256_shuffle_ps::<0x44>(high_ab, high_cd));
    _mm256_storeu_ps(to.address(3, 0), _mm256_shuffle_ps::<0xee>(high_ab, high_cd));
}
