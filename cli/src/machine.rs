//! Fits a job to this machine: its devices, threads, precision and memory.

use std::path::Path;

use anyhow::Result;
use baton_runtime::{Model, Placement, Split};
use baton_torch_ext::device;
use bytesize::ByteSize;
use tch::{Device, Kind};
use tracing::info;

use crate::args::{Accelerator, Devices, RunArguments};
use crate::config::Config;
use crate::fault::bad_input;

/// The share of free memory that a run plans with.
const USABLE_SHARE: f64 = 0.8;
/// What the planner assumes between GPUs: about what PCIe 4 gives.
const GPU_LINK_BYTES_PER_SECOND: f64 = 20e9;

/// The default depends on the core count alone, since the number of threads changes the bits.
pub fn default_threads() -> usize {
    (cores() / 4).clamp(1, 16)
}

/// Places the model on this machine's devices, with a budget for each logical device.
pub fn split(
    config: &Config,
    arguments: &RunArguments,
    model: &Model,
    threads: usize,
) -> Result<Split> {
    let pipeline = &config.pipeline;
    let mut devices = physical_devices(arguments, threads)?;
    let placement = match &pipeline.layers {
        Some(layers) => {
            let groups: Vec<_> =
                layers.iter().map(|(name, devices)| (name.as_str(), devices.clone())).collect();
            let key = format!("{}.pipelined_layers", pipeline.block);
            Placement::new(model, &groups, pipeline.device_count)
                .map_err(|error| config.fault(&key, error))?
        }
        None => Placement::balanced(model, pipeline.device_count.unwrap_or(devices.len()))?,
    };
    devices.truncate(placement.device_count());
    let mut split = Split::new(placement, devices);
    split.schedule = arguments.schedule.unwrap_or(pipeline.schedule);
    split.recompute = pipeline.recompute;
    if split.devices[0].is_cuda() {
        split.transfer_bytes_per_second = GPU_LINK_BYTES_PER_SECOND;
    }
    split.budgets =
        Some(budgets(&split, model, arguments.device_memory.or(pipeline.device_memory))?);
    Ok(split)
}

/// Half precision without instructions for it is many times slower than f32.
pub fn compute_kind(wanted: Kind, device: Device, forced: bool) -> Kind {
    if wanted == Kind::Float || device.is_cuda() || forced || cpu_is_fast_in(wanted) {
        return wanted;
    }
    info!(
        "This CPU has no fast half precision, so it computes in f32 (`pipeline.force_precision` overrides that)"
    );
    Kind::Float
}

fn cpu_is_fast_in(kind: Kind) -> bool {
    #[cfg(target_arch = "x86_64")]
    return match kind {
        Kind::BFloat16 => is_x86_feature_detected!("avx512bf16"),
        _ => is_x86_feature_detected!("avx512fp16"),
    };
    #[cfg(not(target_arch = "x86_64"))]
    false
}

pub fn cores() -> usize {
    num_cpus::get().min(num_cpus::get_physical())
}

fn physical_devices(arguments: &RunArguments, threads: usize) -> Result<Vec<Device>> {
    let (accelerator, listed) =
        (arguments.accelerator, matches!(arguments.devices, Some(Devices::Gpus(_))));
    if accelerator == Accelerator::Cpu && listed {
        return Err(bad_input!(
            "--devices lists GPUs, but --accelerator is cpu. Give a number of devices"
        ));
    }
    let on_gpus = accelerator == Accelerator::Cuda
        || listed
        || (accelerator == Accelerator::Auto && gpu_is_present());
    if !on_gpus {
        let count = match arguments.devices {
            Some(Devices::Count(count)) => count,
            _ => (cores() / threads).max(1),
        };
        return Ok(vec![Device::Cpu; count]);
    }
    let visible = usable_gpus().map_err(|cause| {
        bad_input!("no GPU can be used: {cause}. Use --accelerator cpu to do without")
    })?;
    let gpus = match arguments.devices.clone() {
        Some(Devices::Gpus(gpus)) => gpus,
        Some(Devices::Count(count)) => (0..count).collect(),
        None => (0..visible).collect(),
    };
    match gpus.iter().find(|&&gpu| gpu >= visible) {
        Some(gpu) => Err(bad_input!(
            "--devices asks for GPU {gpu}, but the GPUs are numbered 0 to {}",
            visible - 1
        )),
        None => Ok(gpus.into_iter().map(Device::Cuda).collect()),
    }
}

fn gpu_is_present() -> bool {
    let hidden =
        std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"));
    // The second is how WSL shows a GPU.
    !hidden
        && ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"]
            .iter()
            .any(|file| Path::new(file).exists())
}

fn usable_gpus() -> Result<usize, String> {
    device::load_cuda().map_err(|reason| {
        format!("this libtorch has no working CUDA ({reason}); `make build` installs it where `nvidia-smi` shows a GPU")
    })?;
    match tch::Cuda::device_count() {
        count @ 1.. => Ok(count as usize),
        _ => Err("CUDA finds none; check that `nvidia-smi` shows one, with a driver for CUDA 13"
            .to_owned()),
    }
}

/// Per logical device, the bytes for temporary tensors: what its parameters and their training
/// state leave of `device_memory`, or else an equal share of what all leave of the free memory.
fn budgets(split: &Split, model: &Model, device_memory: Option<u64>) -> Result<Vec<u64>> {
    let resident = split.placement.resident_bytes(model);
    let homes: Vec<Device> =
        split.folding(model)?.into_iter().map(|index| split.devices[index]).collect();
    let budget = |logical: usize| {
        let sharing = || (0..homes.len()).filter(|&other| homes[other] == homes[logical]);
        let (needed, free) =
            (sharing().map(|other| resident[other]).sum::<u64>(), free_bytes(homes[logical])?);
        let too_little = |has: String, needed: u64| {
            let needed = ByteSize(needed);
            bad_input!(
                "{has}, and its parameters, gradients and optimizer state alone take {needed}"
            )
        };
        if needed > free {
            return Err(too_little(
                format!("{:?} has {} free", homes[logical], ByteSize(free)),
                needed,
            ));
        }
        match device_memory {
            Some(memory) => memory.checked_sub(resident[logical]).ok_or_else(|| {
                too_little(
                    format!("logical device {logical} is given {}", ByteSize(memory)),
                    resident[logical],
                )
            }),
            None => Ok(((USABLE_SHARE * free as f64) as u64).saturating_sub(needed)
                / sharing().count() as u64),
        }
    };
    (0..homes.len()).map(budget).collect()
}

fn free_bytes(device: Device) -> Result<u64> {
    if let Device::Cuda(index) = device {
        return Ok(device::cuda_free_bytes(index)?);
    }
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    // A control group's use includes file cache that would give way, so only its own pages count.
    let in_group = system.cgroup_limits().map(|group| group.total_memory.saturating_sub(group.rss));
    Ok(system.available_memory().min(in_group.unwrap_or(u64::MAX)))
}
