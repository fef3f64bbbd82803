use std::arch::x86_64::__m256;

use tch::Tensor;

use super::tile::in_tiles;
use super::*;
use crate::device::set_kernel_threads;
use crate::kernels::tests::{assert_close, noise};
use crate::kernels::x86::serves;

/// This is the tile of AVX-512 in the instructions of AVX2, so that every CPU tests its geometry.
struct Wide;

impl Kernel for Wide {
    const COLUMNS: usize = Avx512::COLUMNS;

    #[target_feature(enable = "avx2,fma")]
    unsafe fn multiply(block: &Product, next: Lookahead) {
        in_tiles::<__m256, 8>(block, next);
    }
}

#[test]
fn every_tile_layout_and_thread_count_gives_the_same_product() {
    assert!(serves([]), "this test needs a CPU with AVX2 and FMA");
    let small = (1..=13).map(|rows| [rows, 3 * rows - 2, 5 * rows + 3]);
    let beyond_a_block =
        [[HEIGHT + 7, 21, 19], [11, 2 * DEPTH + 5, WIDTH + 70], [70, DEPTH, 2 * WIDTH], [1, 1, 1]];
    for [rows, depth, columns] in small.chain(beyond_a_block) {
        let [left, right, start] = [[rows, depth], [depth, columns], [rows, columns]]
            .map(|[rows, columns]| noise(&[rows as i64, columns as i64]));
        let turned = [&left, &right].map(|matrix| matrix.tr().contiguous());
        let lefts = [Matrix::of(&left, depth), Matrix::of(&turned[0], rows).transposed()];
        let rights = [Matrix::of(&right, columns), Matrix::of(&turned[1], depth).transposed()];
        let mut first: Option<Tensor> = None;
        for variant in 0..24 {
            // Rows that are longer than the product show a write past its edge.
            let padded = start.constant_pad_nd([0, 3, 0, 1]);
            let output = Matrix::of(&padded, columns + 3);
            let (left, right) = (lefts[variant % 2], rights[variant / 2 % 2]);
            let product =
                Product { rows, depth, columns, left, right, addend: Some(output), output };
            set_kernel_threads([1, 3][variant / 4 % 2]);
            let run =
                [Product::run, Product::run_with::<Avx2>, Product::run_with::<Wide>][variant / 8];
            // SAFETY: the tensors have these sizes, and the CPU has the instructions.
            unsafe { run(product) };
            assert!(
                padded.equal(first.get_or_insert_with(|| padded.copy())),
                "{rows}x{depth}x{columns}, {variant}"
            );
        }
        assert_close(&first.unwrap(), &start.addmm(&left, &right).constant_pad_nd([0, 3, 0, 1]));
    }
}

/// This kernel forgets the last step of every sum.
struct Faulty;

impl Kernel for Faulty {
    const COLUMNS: usize = Avx2::COLUMNS;

    unsafe fn multiply(block: &Product, next: Lookahead) {
        Avx2::multiply(&Product { depth: block.depth - 1, ..*block }, next);
    }
}

#[test]
fn the_first_use_admits_a_sound_kernel_and_not_a_faulty_one() {
    assert!(serves([]), "this test needs a CPU with AVX2 and FMA");
    // SAFETY: the CPU has the instructions.
    assert!(unsafe { agrees_with_avx2::<Wide>() && !agrees_with_avx2::<Faulty>() });
    // Without this, the fallback to AVX2 would hide a fault from every other test.
    if is_x86_feature_detected!("avx512f") {
        // SAFETY: the CPU has the instructions.
        assert!(unsafe { agrees_with_avx2::<Avx512>() });
    }
}
