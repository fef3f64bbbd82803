//! Rotary position embedding, which turns each element of a row's first half with its twin in the second.

use std::ops::Range;

use tch::Tensor;

use super::lanes::LANES;
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};

pub fn rotate(input: &Tensor, cosines: &Tensor, sines: &Tensor) -> Option<Tensor> {
    let shape = input.size();
    let (rows, width) = rows_and_width(&shape);
    if !serves([input, cosines, sines])
        || !width.is_multiple_of(2 * LANES)
        || backward::is_wanted(&[cosines, sines])
    {
        return None;
    }
    let [cosines_here, sines_here] =
        [cosines, sines].map(|it| it.detach().f_expand(&shape, false).ok());
    let (angles, first) = ([cosines_here?, sines_here?], input.detach());
    if angles.iter().chain([&first]).any(|tensor| tensor.stride().last() != Some(&1)) {
        return None;
    }
    let run = move |source: &Tensor, is_backward: bool| {
        let result = empty(&shape);
        let operands =
            [source, &angles[0], &angles[1]].map(|it| (Matrix::of(it, 1), row_offsets(it)));
        let to = Matrix::of(&result, width);
        // SAFETY: each operand has a contiguous row of this width at each offset. The parts do not overlap.
        Parts::new(rows, 4 * width)
            .run(|_, rows| unsafe { pass(&operands, to, width / 2, is_backward, rows) });
        result
    };
    let output = run(&first, false);
    if backward::is_wanted(&[input]) {
        backward::set(&output, &[input], &[cosines, sines], move |gradient| {
            vec![run(gradient, true)]
        });
    }
    Some(output)
}

/// Lists where each row of `[.., width]` starts.
fn row_offsets(tensor: &Tensor) -> Vec<usize> {
    let leading = tensor.size().into_iter().zip(tensor.stride()).take(tensor.dim() - 1);
    leading.fold(vec![0], |offsets, (size, stride)| {
        offsets
            .into_iter()
            .flat_map(|first| (0..size).map(move |at| first + (at * stride) as usize))
            .collect()
    })
}

#[target_feature(enable = "avx2,fma")]
unsafe fn pass(
    operands: &[(Matrix, Vec<usize>); 3],
    result: Matrix,
    half: usize,
    is_backward: bool,
    rows: Range<usize>,
) {
    for row in rows {
        let [x, cos, sin] = operands.each_ref().map(|(data, offsets)| data.at(offsets[row], 0));
        for low in (0..half).step_by(LANES) {
            let high = low + half;
            let (first, second) = (x.load(0, low), x.load(0, high));
            let kept = [first * cos.load(0, low), second * cos.load(0, high)];
            let turned = match is_backward {
                false => [kept[0] - second * sin.load(0, low), kept[1] + first * sin.load(0, high)],
                true => [kept[0] + second * sin.load(0, high), kept[1] - first * sin.load(0, low)],
            };
            result.store(row, low, turned[0]);
            result.store(row, high, turned[1]);
        }
    }
}
