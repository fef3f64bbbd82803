use tch::{Device, Kind};

use crate::{Error, Result};

/// How layers compute. The first four change the result, which nothing in a [`Split`](crate::Split) does.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// Sets the first weights and the dropout masks.
    pub seed: u64,
    /// The dtype of matrix products: `Float`, `Half` or `BFloat16`. Weights stay in f32.
    pub compute: Kind,
    /// Whether a GPU's f32 products round their inputs to TF32, for its tensor cores. This is a setting
    /// of the whole process, which the latest pipeline with a GPU decides.
    pub tf32: bool,
    /// Threads for each CPU device's kernels. It sets the order of some sums.
    pub threads: usize,
    /// Whether a layer output that is not finite ends the run.
    pub check_finite: bool,
    /// How many of a pipeline's first [reports](crate::UpdateReport) have a timeline. In those
    /// updates a GPU waits after every action.
    pub traced_updates: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 0,
            compute: Kind::Float,
            tf32: false,
            threads: 1,
            check_finite: false,
            traced_updates: 0,
        }
    }
}

impl Options {
    /// Checks the options, and loads what the devices need.
    pub(crate) fn prepare(&self, devices: &[Device]) -> Result<()> {
        if !matches!(self.compute, Kind::Float | Kind::Half | Kind::BFloat16) {
            return Err(Error::Invalid(format!("layers cannot compute in {:?}", self.compute)));
        }
        if self.threads == 0 {
            return Err(Error::Invalid("a device needs at least one thread".to_owned()));
        }
        if devices.iter().any(|device| device.is_cuda()) {
            let unusable = |reason| Error::Invalid(format!("CUDA cannot be loaded: {reason}"));
            baton_torch_ext::device::load_cuda().map_err(unusable)?;
            baton_torch_ext::device::allow_tf32(self.tf32)?;
        }
        Ok(())
    }
}
