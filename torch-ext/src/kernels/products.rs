//! A linear layer's products through libtorch. cuBLAS adds half-precision products in f32, and can
//! leave them so, which spares a cast or an addition after each.

use tch::{Device, Kind, TchError, Tensor};

use super::vetted::{Vetted, is_close, wave};
use super::{Sum, accumulate, as_rows, backward, with_last};
use crate::device::counts_launches;

pub(super) static F32_RESULTS: Vetted = Vetted::new("a product with an f32 result", agrees);

pub(super) fn linear(input: &Tensor, weight: &Tensor, bias: Option<&Tensor>) -> Tensor {
    let rows = as_rows(input);
    let output = match bias {
        Some(bias) => bias.addmm(&rows, &weight.tr()),
        None => rows.mm(&weight.tr()),
    };
    output.internal_unsafe_view(with_last(input.size(), weight.size()[0]))
}

/// Does what [`linear`](super::linear) does, for an f32 `input` that `cast` has in the weight's half
/// precision. Autograd follows `input`, whose gradient is never rounded to that precision on a GPU.
pub fn linear_of_cast(
    input: &Tensor,
    cast: &Tensor,
    weight: &Tensor,
    bias: Option<&Tensor>,
) -> Tensor {
    let output = linear(&cast.detach(), weight, bias);
    if backward::is_wanted(&[input]) {
        let (shape, weight) = (input.size(), weight.detach());
        backward::set(&output, &[input], &[], move |gradient| {
            let rows = as_rows(gradient);
            let mut result = Tensor::empty(&shape, (Kind::Float, rows.device()));
            add_product(&mut result, Sum::Start, &rows, &weight);
            vec![result]
        });
    }
    output
}

/// Puts the product of two matrices of one dtype into the f32 `sum`, which has as many elements.
pub(super) fn add_product(sum: &mut Tensor, mode: Sum, left: &Tensor, right: &Tensor) {
    let mut sum = sum.view([left.size()[0], right.size()[1]]);
    match (left.kind(), mode) {
        (Kind::Float, Sum::Start) => drop(left.mm_out(&sum, right)),
        (Kind::Float, Sum::Continue) => drop(sum.addmm_(left, right)),
        _ if !counts_launches(sum.device()) => accumulate(&mut sum, mode, &left.mm(right)),
        (kind, _) if !F32_RESULTS.serves(sum.device(), kind) => {
            add_product(&mut sum, mode, &left.to_kind(Kind::Float), &right.to_kind(Kind::Float));
        }
        (_, Sum::Start) => drop(left.mm_dtype_out(&sum, right, Kind::Float)),
        (_, Sum::Continue) => drop(sum.addmm_dtype_out(&sum, left, right, Kind::Float)),
    }
}

fn agrees(device: Device, kind: Kind) -> Result<bool, TchError> {
    if kind == Kind::Float {
        return Ok(true);
    }
    let mut agrees = true;
    // A weight's gradient, and a bias's.
    for rows in [24, 1] {
        let (left, right) =
            (wave(&[40, rows], kind, device)?.f_tr()?, wave(&[40, 32], kind, device)?);
        let expected = left.f_unsqueeze(2)?.f_mul(&right)?.f_sum_dim_intlist(1, false, None)?;
        let (left, right) = (left.f_to_kind(kind)?, right.f_to_kind(kind)?);
        let sum = left.f_mm_dtype_out(&expected.f_empty_like()?, &right, Kind::Float)?;
        let twice = sum.f_addmm_dtype_out(&sum, &left, &right, Kind::Float)?;
        agrees &= is_close(&twice, &expected.f_mul_scalar(2.0)?, 1e-4)?;
    }
    Ok(agrees)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cast_input_gets_the_gradient_that_autograd_gives_it() {
        let wave = |shape: &[i64]| wave(shape, Kind::BFloat16, Device::Cpu).unwrap();
        let [weight, bias] = [wave(&[5, 4]), wave(&[5])].map(|it| it.to_kind(Kind::BFloat16));
        let [by_rule, by_autograd] = [true, false].map(|by_rule| {
            let input = wave(&[2, 3, 4]).set_requires_grad(true);
            let cast = input.to_kind(Kind::BFloat16);
            let output = match by_rule {
                true => linear_of_cast(&input, &cast, &weight, Some(&bias)),
                false => linear(&cast, &weight, Some(&bias)),
            };
            (&output * wave(&[2, 3, 5])).sum(None).backward();
            (output, input.grad())
        });
        assert!(by_rule.0.equal(&by_autograd.0) && by_rule.1.equal(&by_autograd.1));
    }
}
