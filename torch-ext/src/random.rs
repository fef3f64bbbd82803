//! Random fills from a seed. tch's own draw from a generator that all threads share.

use std::mem::MaybeUninit;
use std::sync::{Mutex, PoisonError};

use tch::{Device, Kind, TchError, Tensor};

use crate::ffi;

/// Fills the tensor with values that are uniform in `low..high`.
pub fn uniform(mut tensor: Tensor, seed: u64, low: f64, high: f64) -> Result<Tensor, TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_fill_uniform(tensor.as_mut_ptr(), seed, low, high) }.check()?;
    Ok(tensor)
}

/// Fills the tensor with normal values of mean zero.
pub fn normal(mut tensor: Tensor, seed: u64, deviation: f64) -> Result<Tensor, TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_fill_normal(tensor.as_mut_ptr(), seed, deviation) }.check()?;
    Ok(tensor)
}

/// Runs `body` with libtorch's generator for `device` seeded, and kept from other callers of this.
/// Fused kernels and CUDA graphs draw from that one alone.
pub fn seeded<T>(device: Device, seed: u64, body: impl FnOnce() -> T) -> Result<T, TchError> {
    static GENERATORS: [Mutex<()>; 64] = [const { Mutex::new(()) }; 64];
    let gpu = if let Device::Cuda(index) = device { index as i64 } else { -1 };
    let generator = &GENERATORS[(gpu + 1) as usize % GENERATORS.len()];
    let _held = generator.lock().unwrap_or_else(PoisonError::into_inner);
    ffi::baton_seed_default_generator(gpu, seed).check()?;
    Ok(body())
}

/// Returns a mask shaped like `input`, which is on the CPU. Each element is zero with the given
/// probability, and else what keeps the mean at one.
pub fn dropout_mask(input: &Tensor, seed: u64, probability: f64) -> Result<Tensor, TchError> {
    if !(0.0..=1.0).contains(&probability) {
        return Err(TchError::Torch("a probability is between 0 and 1".to_owned()));
    }
    let keep = 1.0 - probability;
    let scale = if keep > 0.0 { keep.recip() } else { 0.0 };
    // Seeding libtorch's generator alone takes as long as a small mask does here.
    let mask = Tensor::f_empty(input.size(), (Kind::Float, Device::Cpu))?;
    if mask.numel() > 0 {
        // SAFETY: the tensor is new, contiguous and f32.
        let values =
            unsafe { std::slice::from_raw_parts_mut(mask.data_ptr().cast(), mask.numel()) };
        fill_mask(values, seed, keep, scale as f32);
    }
    mask.f_to_kind(input.kind())
}

/// Fills a dropout mask. Each output of SplitMix64 decides two elements.
fn fill_mask(values: &mut [MaybeUninit<f32>], mut state: u64, keep: f64, scale: f32) {
    let limit = (keep * (1_u64 << 32) as f64) as u64;
    let mut next_pair = || {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (state ^ (state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        let bits = bits ^ (bits >> 31);
        // A table, since a branch would often be mispredicted.
        [bits >> 32, bits & 0xffff_ffff]
            .map(|half| MaybeUninit::new([0.0, scale][usize::from(half < limit)]))
    };
    let (pairs, rest) = values.as_chunks_mut();
    pairs.fill_with(&mut next_pair);
    rest.fill(next_pair()[0]);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn masks_drop_their_share_and_are_independent_of_neighbours_and_of_other_seeds() {
        let like = Tensor::empty([100_001], tch::kind::FLOAT_CPU);
        let mask = |seed, probability| dropout_mask(&like, seed, probability).unwrap();
        let mean = |values: Tensor| values.mean(Kind::Double).double_value(&[]);
        let first = mask(1, 0.2);
        assert!(first.equal(&mask(1, 0.2)));
        assert_eq!(mean(first.eq(0.0).logical_or(&first.eq(1.25))), 1.0);
        assert!((mean(first.eq(0.0)) - 0.2).abs() < 0.005);
        for other in [first.roll(1, 0), first.roll(2, 0), mask(2, 0.2)] {
            assert!((mean(&first * other) - 1.0).abs() < 0.01);
        }
        assert_eq!((mean(mask(1, 0.0)), mean(mask(1, 1.0))), (1.0, 0.0));
        assert!(dropout_mask(&like, 1, 1.5).is_err());
    }
}
