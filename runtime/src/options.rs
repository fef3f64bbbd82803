use tch::{Device, Kind};

use crate::{Error, Result};

/// The options say how layers compute. The first four change the result, which nothing in a
/// [`Split`](crate::Split) does.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The seed sets the first weights and the dropout masks.
    pub seed: u64,
    /// This is the dtype of matrix products: `Float`, `Half` or `BFloat16`. Weights stay in f32.
    pub compute: Kind,
    /// This says whether a GPU's f32 products round their inputs to TF32, for its tensor cores. It is a
    /// setting of the whole process, which the latest pipeline with a GPU decides.
    pub tf32: bool,
    /// Each CPU device's kernels use this many threads. The number sets the order of some sums.
    pub threads: usize,
    /// This says whether a layer output that is not finite ends the run.
    pub check_finite: bool,
    /// This many of a pipeline's first [reports](crate::UpdateReport) have a timeline. In those updates
    /// a GPU waits after every action.
    pub traced_updates: u64,
    /// This says whether making a pipeline, or measuring with a profiler, installs a panic hook for the
    /// whole process. The default is true. With the hook, a layer's panic is not printed and its error
    /// says where it was, and other panics go to the previous hook.
    ///
    /// If false, the process's hook is left alone, and a layer's panic is still an error, but without a
    /// location. A hook that was installed for another pipeline stays, and serves this one too.
    pub panic_hook: bool,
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
            panic_hook: true,
        }
    }
}

impl Options {
    /// Checks the options, loads what the devices need, and installs the panic hook if it is wanted.
    pub(crate) fn prepare(&self, devices: &[Device]) -> Result<()> {
        if !matches!(self.compute, Kind::Float | Kind::Half | Kind::BFloat16) {
            return Err(Error::Invalid(format!("layers cannot compute in {:?}", self.compute)));
        }
        if self.threads == 0 {
            return Err(Error::Invalid("a device needs at least one thread".to_owned()));
        }
        if self.panic_hook {
            crate::panics::install_hook();
        }
        if devices.iter().any(|device| device.is_cuda()) {
            let unusable = |reason| Error::Invalid(format!("CUDA cannot be loaded: {reason}"));
            baton_torch_ext::device::load_cuda().map_err(unusable)?;
            baton_torch_ext::device::allow_tf32(self.tf32)?;
        }
        Ok(())
    }
}
