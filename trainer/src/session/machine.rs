//! Says which of this machine's devices a job uses, and how.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::str::FromStr;

use baton_runtime::{Gpu, Schedule};

/// These settings are the `baton` command's options of the same names. Each has a default.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Machine {
    /// It chooses the kind of physical device.
    pub accelerator: Accelerator,
    /// A lone process takes all devices by default, and a rank takes one.
    pub devices: Option<Devices>,
    /// This many copies of the pipeline share the devices of all processes equally, whatever the
    /// config says.
    pub replicas: Option<NonZeroU16>,
    /// Each CPU device has this many threads. The same number gives the same bits.
    pub threads: Option<NonZeroU16>,
    /// It replaces the config's schedule.
    pub schedule: Option<Schedule>,
    /// Each logical device has this many bytes, whatever the config says.
    pub device_memory: Option<u64>,
    /// A plan is for cards of this kind, which need not be present. A run refuses this and the next two.
    pub gpu: Option<Gpu>,
    /// A plan is for cards with this many bytes: one figure for all, or one for each.
    pub gpu_memory: Vec<u64>,
    /// A plan takes its costs from this file, which [`plan`](crate::plan()) has saved.
    pub costs: Option<PathBuf>,
}

/// Chooses between CPUs and GPUs.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Accelerator {
    /// It takes the GPUs if there are any, and else the CPU.
    #[default]
    Auto,
    /// Each device is a group of cores.
    Cpu,
    /// Each device is a GPU.
    Cuda,
}

/// Chooses a process's physical devices. It parses from `2`, or from a list such as `0,2`.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Devices {
    /// It takes this many.
    Count(usize),
    /// It takes the GPUs with these numbers.
    Gpus(Vec<usize>),
}

impl Devices {
    /// Counts the devices.
    pub fn count(&self) -> usize {
        match self {
            Self::Count(count) => *count,
            Self::Gpus(gpus) => gpus.len(),
        }
    }
}

impl FromStr for Devices {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str = "give a number from 1, or different GPUs such as \"0,2\" or \"2,\"";
        if !text.contains(',') {
            let count: NonZeroU16 = text.trim().parse().map_err(|_| EXPECTED)?;
            return Ok(Self::Count(count.get().into()));
        }
        let mut gpus = Vec::new();
        for part in text.strip_suffix(',').unwrap_or(text).split(',') {
            let gpu = part.trim().parse().ok().filter(|gpu| !gpus.contains(gpu));
            gpus.push(gpu.ok_or(EXPECTED)?);
        }
        Ok(Self::Gpus(gpus))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_are_a_count_or_a_list() {
        assert_eq!("2".parse(), Ok(Devices::Count(2)));
        assert_eq!("2,".parse(), Ok(Devices::Gpus(vec![2])));
        assert_eq!("0, 2".parse(), Ok(Devices::Gpus(vec![0, 2])));
        for bad in ["0", "", ",", "1,1", "-1", "two"] {
            assert!(bad.parse::<Devices>().is_err(), "{bad}");
        }
    }
}
