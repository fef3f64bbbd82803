//! Operations that only CUDA has. No test on a CPU can check their numbers, so each is compared with
//! the plain path when a GPU is first used, and serves only if the two agree.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use tch::{Device, Kind, TchError, Tensor};

use super::{attention, lstm, products};
use crate::autograd::{GradientEdge, backward};
use crate::imitation;
use crate::memory::uncharged;

static ALL: [&Vetted; 3] = [&products::F32_RESULTS, &attention::FUSED_DROPOUT, &lstm::FUSED_CELL];

/// These are the precisions that layers compute in.
const KINDS: [Kind; 3] = [Kind::Float, Kind::Half, Kind::BFloat16];
/// libtorch numbers its devices in a signed byte.
const MOST_GPUS: usize = i8::MAX as usize;

const UNCHECKED: u8 = 0;
const SERVES: u8 = 1;
const REFUSED: u8 = 2;

/// This is an operation that only CUDA has, with its verdicts per GPU and precision.
pub(super) struct Vetted {
    name: &'static str,
    /// This compares the operation with the plain path, for layers that compute in that precision.
    agrees: fn(Device, Kind) -> Result<bool, TchError>,
    verdicts: [[AtomicU8; KINDS.len()]; MOST_GPUS],
}

impl Vetted {
    pub const fn new(
        name: &'static str,
        agrees: fn(Device, Kind) -> Result<bool, TchError>,
    ) -> Self {
        let verdicts = [const { [const { AtomicU8::new(UNCHECKED) }; KINDS.len()] }; MOST_GPUS];
        Self { name, agrees, verdicts }
    }

    pub fn serves(&self, device: Device, kind: Kind) -> bool {
        let verdict = self.verdict(device, kind);
        verdict.map_or_else(imitation::is_on, |verdict| verdict.load(Relaxed) == SERVES)
    }

    fn verdict(&self, device: Device, kind: Kind) -> Option<&AtomicU8> {
        let Device::Cuda(gpu) = device else { return None };
        Some(&self.verdicts.get(gpu)?[KINDS.iter().position(|&known| known == kind)?])
    }

    /// Returns why the operation cannot serve, if it cannot. A lack of memory says nothing of it, and
    /// is an error: taking the plain path for that would change one GPU's bits.
    fn fault(&self, device: Device, kind: Kind) -> Result<Option<String>, TchError> {
        let fault = format!("{} in {kind:?} disagrees with the plain path", self.name);
        match uncharged(|| (self.agrees)(device, kind)) {
            Ok(agrees) => Ok((!agrees).then_some(fault)),
            Err(error) if error.to_string().contains("out of memory") => Err(error),
            Err(error) => Ok(Some(format!(
                "{fault} ({})",
                error.to_string().lines().next().unwrap_or_default()
            ))),
        }
    }
}

/// Compares each operation with its plain path on this GPU in every precision, and says which disagree.
pub fn disagreements(device: Device) -> Result<Vec<String>, TchError> {
    let on_gpu = ALL.iter().filter(|_| device.is_cuda());
    let faults = on_gpu.flat_map(|one| KINDS.map(|kind| one.fault(device, kind)));
    faults.filter_map(Result::transpose).collect()
}

/// Settles which operations serve layers that compute in `kind` on this device, unless that is done.
pub fn settle(device: Device, kind: Kind) -> Result<(), TchError> {
    // Some of any layer's work is in f32.
    for (one, kind) in ALL.iter().flat_map(|one| [(one, Kind::Float), (one, kind)]) {
        let Some(verdict) = one.verdict(device, kind) else { continue };
        if verdict.load(Relaxed) == UNCHECKED {
            let fault = one.fault(device, kind)?;
            verdict.store(if fault.is_none() { SERVES } else { REFUSED }, Relaxed);
            if let (Some(fault), Device::Cuda(gpu)) = (fault, device) {
                tracing::warn!(
                    "on GPU {gpu}, {fault}. The plain path runs instead, with other bits"
                );
            }
        }
    }
    Ok(())
}

/// Returns the gradient of a scalar at each of `inputs`, computed on this thread.
pub(super) fn gradients(loss: &Tensor, inputs: &[Tensor]) -> Result<Vec<Tensor>, TchError> {
    let missing = || TchError::Torch("it gives no gradient".to_owned());
    let edge = |tensor| GradientEdge::of(tensor)?.ok_or_else(missing);
    let edges = inputs.iter().map(edge).collect::<Result<Vec<_>, _>>()?;
    let found = backward(&[(&edge(loss)?, loss.f_ones_like()?)], &Vec::from_iter(&edges))?;
    found.into_iter().map(|gradient| gradient.ok_or_else(missing)).collect()
}

/// Returns whether no element is further from the expected one than this share of the largest.
pub(super) fn is_close(got: &Tensor, expected: &Tensor, share: f64) -> Result<bool, TchError> {
    let distance = got.f_to_kind(Kind::Float)?.f_sub(expected)?.f_abs()?;
    let limit = expected.f_abs()?.f_max()?.f_mul_scalar(share)?;
    Ok(distance.f_le_tensor(&limit)?.f_logical_not()?.f_sum(None)?.f_int64_value(&[])? == 0)
}

/// Returns values between -1 and 1 that `kind` holds exactly, in f32.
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
