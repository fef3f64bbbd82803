//! In f64 every function takes libtorch's path, which is thus the reference for the kernels.

use std::cell::Cell;

use super::*;
use crate::device::set_kernel_threads;
use crate::random;

/// Returns normal noise. Each call within a test draws other values.
pub fn noise(shape: &[i64]) -> Tensor {
    thread_local!(static SEED: Cell<u64> = const { Cell::new(0) });
    let blank = Tensor::empty(shape, tch::kind::FLOAT_CPU);
    random::normal(blank, SEED.replace(SEED.get() + 1), 1.0).unwrap()
}

#[track_caller]
pub fn assert_close(found: &Tensor, expected: &Tensor) {
    assert_eq!(found.size(), expected.size());
    let [error, size] =
        [(found - expected).abs(), expected.abs()].map(|all| all.max().double_value(&[]));
    assert!(error <= 3e-6 * size, "off by {error} of {size}, in {:?}", found.size());
}

/// Compares the output and the inputs' gradients, on one thread and on three.
#[track_caller]
fn assert_paths_agree(inputs: &[Tensor], function: impl Fn(&[Tensor]) -> Tensor) {
    let seed = noise(&function(inputs).size());
    let results = |kind: Kind| {
        let leaf = |input: &Tensor| input.to_kind(kind).detach().set_requires_grad(true);
        let leaves: Vec<_> = inputs.iter().map(leaf).collect();
        let output = function(&leaves);
        (&output * &seed).sum(None).backward();
        leaves.iter().map(Tensor::grad).chain([output]).collect::<Vec<_>>()
    };
    let expected = results(Kind::Double);
    for threads in [1, 3] {
        set_kernel_threads(threads);
        let found = results(Kind::Float);
        assert!(function(inputs).equal(&found[inputs.len()]), "recording changed the bits");
        for (found, expected) in found.iter().zip(&expected) {
            assert_close(found, expected);
        }
    }
}

const SHAPES: [&[i64]; 6] = [&[8], &[1, 1, 24], &[7, 5], &[3, 11, 40], &[397, 136], &[2, 1032]];

#[test]
fn a_linear_layer_has_libtorchs_values_and_gradients() {
    for (shape, outputs) in SHAPES.into_iter().zip([1, 16, 3, 40, 776, 21]) {
        let (input, gradient) = (noise(shape), noise(&with_last(shape.to_vec(), outputs)));
        let (weight, bias) = (noise(&[outputs, shape[shape.len() - 1]]), noise(&[outputs]));
        for bias in [None, Some(&bias)] {
            assert_paths_agree(&[input.copy()], |inputs| {
                let like = |tensor: &Tensor| tensor.to_kind(inputs[0].kind());
                linear(&inputs[0], &like(&weight), bias.map(like).as_ref())
            });
        }
        let [mut weights, mut biases] = [&weight, &bias].map(|like| like.full_like(f64::NAN));
        // The kernel does not take a sum that is laid out by columns.
        let mut by_libtorch = weights.tr().contiguous().copy().tr();
        let rows = as_rows(&gradient).to_kind(Kind::Double);
        for (mode, times) in [(Sum::Start, 1), (Sum::Continue, 2)] {
            weight_gradient(&mut weights, mode, &gradient, &input);
            weight_gradient(&mut by_libtorch, mode, &gradient, &input);
            bias_gradient(&mut biases, mode, &gradient);
            assert_close(&by_libtorch, &weights);
            assert_close(&weights, &(rows.tr().mm(&as_rows(&input).to_kind(Kind::Double)) * times));
            assert_close(&biases, &(rows.sum_dim_intlist(0, false, None) * times));
        }
    }
}

#[test]
fn gelu_and_layer_norm_have_libtorchs_values_and_gradients() {
    for shape in SHAPES {
        let row = &shape[shape.len() - 1..];
        for scale in [0.01, 2.0, 1e4] {
            let inputs = [(noise(shape) + 1.0) * scale, noise(row), noise(row)];
            for activate in
                [gelu, tanh_gelu, quick_gelu, silu, |input: &Tensor| rms_norm(input, 1e-6)]
            {
                assert_paths_agree(&inputs[..1], |inputs| activate(&inputs[0]));
            }
            assert_paths_agree(&inputs, |inputs| {
                layer_norm(&inputs[0], &inputs[1], &inputs[2], 1e-6)
            });
        }
    }
}

#[test]
fn a_rotation_of_a_view_has_libtorchs_values_and_gradients() {
    for width in [6, 16, 64] {
        let angles = noise(&[2, 1, 5, width]);
        assert_paths_agree(&[noise(&[2, 5, 3, width])], |inputs| {
            let angles = angles.to_kind(inputs[0].kind());
            rotate(&inputs[0].transpose(1, 2), &angles.cos(), &angles.sin())
        });
    }
}

#[test]
fn an_input_may_have_any_strides_or_no_rows() {
    let (weight, row) = (noise(&[16, 8]), noise(&[16]));
    let chain = |input: &Tensor| {
        let [weight, row] = [&weight, &row].map(|tensor| tensor.to_kind(input.kind()));
        let turned = |tensor: Tensor| tensor.transpose(0, 1);
        layer_norm(&turned(gelu(&turned(linear(input, &weight, Some(&row))))), &row, &row, 1e-6)
    };
    assert_paths_agree(&[noise(&[8, 3, 5])], |inputs| chain(&inputs[0].permute([1, 2, 0])));
    assert_eq!(chain(&noise(&[0, 3, 8])).size(), [0, 3, 16]);
}

#[test]
#[should_panic(expected = "cannot be multiplied")]
fn a_wrong_shape_gets_libtorchs_message() {
    let _ = linear(&noise(&[4, 8]), &noise(&[8, 16]), None);
}

/// Returns attention groups of many sizes that share keys, and leave out rows that ask for nothing.
#[cfg(target_arch = "x86_64")]
fn groups() -> Vec<AttentionGroup> {
    vec![
        AttentionGroup { queries: Rows::run(0, 1), keys: Rows::run(0, 150) },
        AttentionGroup { queries: Rows::spaced(1, 2, 67), keys: Rows::spaced(3, 9, 8).after(0) },
        AttentionGroup { queries: Rows::spaced(2, 2, 2), keys: Rows::run(140, 1) },
        AttentionGroup { queries: Rows::run(140, 5), keys: Rows::run(100, 16) },
    ]
}

/// Computes attention in f32 by the kernel, and in f64 one attention group at a time.
#[cfg(target_arch = "x86_64")]
fn attend(inputs: &[Tensor], heads: i64, factors: Option<&Tensor>) -> Tensor {
    let (projections, parts) = match inputs {
        [joined] => (Projections::Joined(joined), joined.chunk(3, 1)),
        _ => (
            Projections::Apart([0, 1, 2].map(|part| &inputs[part])),
            inputs.iter().map(Tensor::shallow_clone).collect(),
        ),
    };
    if inputs[0].kind() == Kind::Float {
        return grouped_attention(projections, heads, factors, groups).expect("the CPU has AVX2");
    }
    let index =
        |rows: Rows| Tensor::from_slice(&rows.iter().map(|row| row as i64).collect::<Vec<_>>());
    let take = |part: usize, rows| {
        parts[part].index_select(0, &index(rows)).unflatten(1, [heads, -1]).transpose(0, 1)
    };
    let mut output = parts[0].zeros_like();
    for (number, AttentionGroup { queries, keys }) in groups().into_iter().enumerate() {
        let scores = take(0, queries).matmul(&take(1, keys).transpose(1, 2));
        let mut weights = (scores / ((output.size()[1] / heads) as f64).sqrt()).softmax(2, None);
        if let Some(factors) = factors {
            let (_, queries, keys) = weights.size3().unwrap();
            weights =
                &weights * factors.get(number as i64).narrow(1, 0, queries).narrow(2, 0, keys);
        }
        let mixed = weights.matmul(&take(2, keys)).transpose(0, 1).flatten(1, 2);
        output = output.index_add(0, &index(queries), &mixed);
    }
    output
}

#[test]
#[cfg(target_arch = "x86_64")]
fn grouped_attention_is_attention_in_each_group() {
    for (heads, head) in [(1, 8), (3, 40), (5, 64)] {
        let (width, factors) = (heads * head, noise(&[4, heads, 67, 150]));
        let apart = [145, 150, 150].map(|rows| noise(&[rows, width]));
        for inputs in [&apart[..], &[noise(&[150, 3 * width])]] {
            for factors in [None, Some(&factors)] {
                assert_paths_agree(inputs, |inputs| attend(inputs, heads, factors));
            }
        }
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn huge_scores_stay_finite_and_a_nan_is_not_lost() {
    let joined = noise(&[150, 24]) * 1e6;
    let is_finite = |tensor: Tensor| bool::try_from(tensor.isfinite().all()).unwrap();
    assert!(is_finite(attend(&[joined.copy()], 1, None)));
    // In a key, so that it has to pass through the softmax.
    let _ = joined.get(77).get(9).fill_(f64::NAN);
    let row = noise(&[24]);
    for output in
        [attend(&[joined.copy()], 1, None), gelu(&joined), layer_norm(&joined, &row, &row, 1e-6)]
    {
        assert!(!is_finite(output));
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
#[should_panic(expected = "rows that the tensors lack")]
fn a_group_beyond_the_tensors_is_refused() {
    let _ = attend(&[noise(&[149, 24])], 1, None);
}

#[test]
fn a_backward_pass_reads_neither_symbolic_zeros_nor_data_that_was_swapped_in() {
    let ones = |shape: &[i64]| Tensor::ones(shape, tch::kind::FLOAT_CPU);
    let (input, mut weight) = (ones(&[3, 40]).set_requires_grad(true), ones(&[50, 40]));
    linear(&input, &weight, None).sgn().sum(None).backward();
    let output = linear(&input, &weight, None);
    weight.set_data(&ones(&[1]));
    output.sum(None).backward();
    assert_eq!(input.grad(), ones(&[3, 40]) * 50.0);
}
