//! Says where the calling thread's CPU operators take their random numbers from.

use tch::{Device, TchError};

use crate::Status;

unsafe extern "C" {
    /// A `source` of 0 is libtorch's own generator, 1 is seeded and 2 is steady.
    safe fn baton_set_randomness(source: i64, seed: u64) -> Status;
    safe fn baton_reseed_gpu(gpu: i64, seed: u64) -> Status;
}

/// This is a source of random numbers that leaves libtorch's own generator alone.
#[derive(Clone, Copy)]
pub enum Randomness {
    /// The numbers depend on this seed and on the order of the calls.
    Seeded(u64),
    /// The usual distributions give every element one value, so dropout keeps all. A result then does not
    /// depend on how a batch is cut. A permutation is the reversal, so that a shuffle of rows does.
    Steady,
}

impl Randomness {
    /// Runs `body` with this source. Such calls do not nest.
    pub fn during<T>(self, body: impl FnOnce() -> T) -> Result<T, TchError> {
        struct Restore;
        impl Drop for Restore {
            fn drop(&mut self) {
                let _ = baton_set_randomness(0, 0);
            }
        }
        match self {
            Self::Seeded(seed) => baton_set_randomness(1, seed),
            Self::Steady => baton_set_randomness(2, 0),
        }
        .check()?;
        let _restore = Restore;
        Ok(body())
    }
}

/// Seeds libtorch's generator for `device`, if that is a GPU. It takes no lock, so it is for a caller
/// that already has the generator to itself.
pub fn reseed_gpu(device: Device, seed: u64) -> Result<(), TchError> {
    let Device::Cuda(index) = device else { return Ok(()) };
    baton_reseed_gpu(index as i64, seed).check()
}
