//! Operations that only CUDA has. No test on a CPU can check their numbers, so each is compared with
//! the plain path when a GPU is first used, and serves only if the two agree.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

use tch::{Device, Kind, TchError, Tensor};

use super::{attention, lstm, products};
use crate::memory::uncharged;

static ALL: [&Vetted; 3] = [&products::F32_RESULTS, &attention::FUSED_DROPOUT, &lstm::FUSED_CELL];

/// One such operation.
pub(super) struct Vetted {
    name: &'static str,
    agrees: fn(Device) -> Result<bool, TchError>,
    /// A bit for each GPU on which it has agreed.
    serves: AtomicU64,
}

impl Vetted {
    pub const fn new(name: &'static str, agrees: fn(Device) -> Result<bool, TchError>) -> Self {
        Self { name, agrees, serves: AtomicU64::new(0) }
    }

    pub fn serves(&self, device: Device) -> bool {
        self.serves.load(Ordering::Relaxed) & bit(device) != 0
    }

    /// An operation that fails does not agree.
    fn check(&self, device: Device) -> bool {
        uncharged(|| (self.agrees)(device)).unwrap_or(false)
    }
}

/// Compares each operation with its plain path on this GPU, and names those that disagree.
pub fn disagreements(device: Device) -> Vec<&'static str> {
    let on_gpu = ALL.iter().filter(|_| device.is_cuda());
    on_gpu.filter(|one| !one.check(device)).map(|one| one.name).collect()
}

/// Settles which operations serve on this GPU, once for the process.
pub(crate) fn settle(gpu: usize) {
    static SETTLED: Mutex<BTreeSet<usize>> = Mutex::new(BTreeSet::new());
    let mut settled = SETTLED.lock().unwrap_or_else(PoisonError::into_inner);
    if !settled.insert(gpu) {
        return;
    }
    for one in ALL {
        if one.check(Device::Cuda(gpu)) {
            one.serves.fetch_or(bit(Device::Cuda(gpu)), Ordering::Relaxed);
        } else {
            let name = one.name;
            tracing::warn!(
                "on GPU {gpu}, {name} disagrees with the plain path, which runs instead"
            );
        }
    }
}

fn bit(device: Device) -> u64 {
    match device {
        Device::Cuda(index) => 1_u64.checked_shl(index as u32).unwrap_or(0),
        _ => 0,
    }
}

/// Whether no element is further from the expected one than this share of the largest.
pub(super) fn is_close(got: &Tensor, expected: &Tensor, share: f64) -> Result<bool, TchError> {
    let distance = got.f_to_kind(Kind::Float)?.f_sub(expected)?.f_abs()?;
    let limit = expected.f_abs()?.f_max()?.f_mul_scalar(share)?;
    Ok(distance.f_le_tensor(&limit)?.f_logical_not()?.f_sum(None)?.f_int64_value(&[])? == 0)
}

/// Values between -1 and 1 that `kind` holds exactly, in f32.
pub(super) fn wave(shape: &[i64], kind: Kind, device: Device) -> Result<Tensor, TchError> {
    let steps = Tensor::f_arange(shape.iter().product::<i64>(), (Kind::Float, device))?;
    steps.f_square()?.f_sin()?.f_view(shape)?.f_to_kind(kind)?.f_to_kind(Kind::Float)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_or_missing_number_is_not_close() {
        let expected = Tensor::from_slice(&[1.0_f32, -10.0]);
        let close = |got: [f32; 2]| is_close(&Tensor::from_slice(&got), &expected, 0.01).unwrap();
        assert!(close([1.09, -10.0]));
        assert!(!close([1.11, -10.0]) && !close([f32::NAN, -10.0]));
    }
}
