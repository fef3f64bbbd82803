//! libtorch's fused attention, with dropout on its probabilities.

use tch::{Device, Kind, TchError, Tensor};

use super::vetted::{Vetted, gradients, is_close, wave};
use crate::device::rehearses_gpu;
use crate::imitation;
use crate::random::seeded;

pub(super) static FUSED_DROPOUT: Vetted = Vetted::new("fused attention with dropout", agrees);

/// Returns whether libtorch's attention may drop probabilities by itself for such tensors. It draws
/// from the device's generator, so the caller must be [`seeded`].
pub fn attention_can_drop(device: Device, kind: Kind) -> bool {
    FUSED_DROPOUT.serves(device, kind) || (device == Device::Cpu && rehearses_gpu())
}

/// Computes libtorch's attention with a `mask` to add, and drops this `share` of the probabilities.
pub fn fused_attention([query, key, value]: [&Tensor; 3], mask: &Tensor, share: f64) -> Tensor {
    // CUDA's kernel takes the same memory with dropout, where the CPU would leave the fused path.
    let share = if imitation::is_on() { 0.0 } else { share };
    Tensor::scaled_dot_product_attention(query, key, value, Some(mask), share, false, None, false)
}

/// Compares the fused attention with the plain path. With the identity for its values, attention gives
/// its probabilities, and so shows which it dropped. The plain path then drops the same.
fn agrees(device: Device, kind: Kind) -> Result<bool, TchError> {
    const RATE: f64 = 0.25;
    const SHAPE: [i64; 4] = [2, 3, 32, 32];
    let (mut agrees, side) = (true, SHAPE[3]);
    let share = if kind == Kind::BFloat16 { 4e-2 } else { 1e-2 };
    let waves = wave(&[&[4], &SHAPE[..]].concat(), kind, device)?.f_unbind(0)?;
    let mask = Tensor::f_zeros([2, 1, 1, side], (Kind::Float, device))?;
    let _ = mask.f_get(1)?.f_narrow(2, side - 8, 8)?.f_fill_(f64::NEG_INFINITY)?;
    let fused = |query: &Tensor, key: &Tensor, value: &Tensor| {
        let [query, key, value, mask] = [query, key, value, &mask].map(|it| it.f_to_kind(kind));
        let (query, key, value, mask) = (query?, key?, value?, Some(mask?));
        seeded(device, 1, || {
            Tensor::f_scaled_dot_product_attention(
                &query, &key, &value, mask, RATE, false, None, false,
            )
        })?
    };
    let identity = Tensor::f_eye(side, (Kind::Float, device))?.f_repeat([2, 3, 1, 1])?;
    let kept = fused(&waves[0], &waves[1], &identity)?.f_ne(0.0)?.f_to_kind(Kind::Float)?;
    let share_kept = kept.f_get(0)?.f_mean(None)?;
    agrees &= is_close(&share_kept, &share_kept.f_full_like(1.0 - RATE)?, 0.05)?;

    let inputs: Vec<_> = waves[..3].iter().map(|it| it.copy().set_requires_grad(true)).collect();
    let scores = inputs[0].f_matmul(&inputs[1].f_transpose(2, 3)?)?;
    let scores = scores.f_div_scalar((side as f64).sqrt())?.f_add(&mask)?;
    let factors = kept.f_div_scalar(1.0 - RATE)?;
    let plain = scores.f_softmax(-1, None)?.f_mul(&factors)?.f_matmul(&inputs[2])?;
    let with_gradients = |output: Tensor| -> Result<_, TchError> {
        let loss = output.f_mul(&waves[3])?.f_sum(None)?;
        let mut all = gradients(&loss, &inputs)?;
        all.push(output.f_detach()?);
        Ok(all)
    };
    let got = with_gradients(fused(&inputs[0], &inputs[1], &inputs[2])?)?;
    for (got, expected) in got.iter().zip(with_gradients(plain)?) {
        agrees &= is_close(got, &expected, share)?;
    }
    Ok(agrees)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_comparison_passes_on_the_attention_of_the_cpu() {
        for kind in [Kind::Float, Kind::Half, Kind::BFloat16] {
            assert!(agrees(Device::Cpu, kind).unwrap(), "{kind:?}");
        }
    }
}
