//! Finds this machine's devices, threads, precision and free memory.

use std::path::Path;

use anyhow::Result;
use baton_torch_ext::device;
use tch::{Device, Kind};
use tracing::info;

use super::{Purpose, host_memory};
use crate::bad_input;
use crate::session::{Accelerator, Devices, Session};

/// Returns the default threads of a CPU device. It depends on the core count alone, since the number
/// of threads changes the bits.
pub fn default_threads() -> usize {
    (cores() / 4).clamp(1, 16)
}

/// Returns the type to compute in. Half precision without instructions for it is many times slower
/// than f32.
pub fn compute_kind(wanted: Kind, device: Device, forced: bool) -> Kind {
    if wanted == Kind::Float || device.is_cuda() || forced || cpu_is_fast_in(wanted) {
        return wanted;
    }
    info!(
        "This CPU has no fast half precision, so it computes in f32 (`pipeline.force_precision` overrides that)"
    );
    Kind::Float
}

pub fn cpu_is_fast_in(kind: Kind) -> bool {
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

/// Returns the devices that a run would take in this process.
pub fn devices_for_a_run(session: &Session) -> Result<Vec<Device>> {
    let replicas = session.machine.replicas.map_or(1, |replicas| replicas.get().into());
    physical_devices(session, threads(session, None), replicas, Purpose::Run)
}

/// Returns the threads of a CPU device. The session's number wins over the one that a run has `recorded`.
pub fn threads(session: &Session, recorded: Option<usize>) -> usize {
    let given = session.machine.threads.map(|given| usize::from(given.get()));
    given.or(recorded).unwrap_or_else(default_threads)
}

/// Returns this process's devices. One that runs alone takes all that its replicas can share,
/// and a rank takes one.
pub fn physical_devices(
    Session { machine, ranks, .. }: &Session,
    threads: usize,
    replicas: usize,
    purpose: Purpose,
) -> Result<Vec<Device>> {
    let (accelerator, listed) =
        (machine.accelerator, matches!(machine.devices, Some(Devices::Gpus(_))));
    if accelerator == Accelerator::Cpu && listed {
        return Err(bad_input!(
            "--devices lists GPUs, but --accelerator is cpu. Give a number of devices"
        ));
    }
    if listed && ranks.is_by_processes() {
        return Err(bad_input!(
            "all --processes would use the GPUs that --devices lists. Choose GPUs with CUDA_VISIBLE_DEVICES"
        ));
    }
    let on_gpus = accelerator == Accelerator::Cuda
        || listed
        || (accelerator == Accelerator::Auto && gpu_is_present());
    let count = |present: usize| match machine.devices {
        Some(Devices::Count(count)) => count,
        _ if ranks.is_alone() => (present / replicas).max(1) * replicas,
        _ => 1,
    };
    if !on_gpus {
        return Ok(vec![Device::Cpu; count(cores() / threads)]);
    }
    let visible = usable_gpus().map_err(|cause| {
        bad_input!("no GPU can be used: {cause}. Use --accelerator cpu to do without")
    })?;
    let gpus = match machine.devices.clone() {
        Some(Devices::Gpus(gpus)) => gpus,
        _ => {
            // A rank that sees no more than it needs has been given GPUs of its own by its launcher.
            let (count, local_rank) =
                (count(visible), ranks.launch().map_or(0, |launch| launch.local_rank));
            let first =
                if visible <= count && !ranks.is_by_processes() { 0 } else { local_rank * count };
            (first..first + count).collect()
        }
    };
    match gpus.iter().find(|&&gpu| gpu >= visible && (listed || purpose == Purpose::Run)) {
        Some(gpu) => Err(bad_input!(
            "this process needs GPU {gpu}, but the GPUs are numbered 0 to {}. Ask for fewer devices, replicas or processes, or use --accelerator cpu",
            visible - 1
        )),
        None => Ok(gpus.into_iter().map(Device::Cuda).collect()),
    }
}

/// Returns the replicas that are `wanted`, or one if a config wants more than the devices can share. That
/// changes no result of inference, and lets a model be used on a smaller machine than it was tuned for.
pub fn replicas_for_inference(session: &Session, threads: usize, wanted: usize) -> Result<usize> {
    if wanted == 1 || session.machine.replicas.is_some() {
        return Ok(wanted);
    }
    let own = physical_devices(session, threads, 1, Purpose::Run)?.len();
    let all: usize = session.ranks.gather("the number of devices", Ok(own))?.into_iter().sum();
    Ok(if all.is_multiple_of(wanted) { wanted } else { 1 })
}

pub fn gpu_is_present() -> bool {
    let hidden =
        std::env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| matches!(list.trim(), "" | "-1"));
    // The second is how WSL shows a GPU.
    let drivers = ["/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1"];
    !hidden && drivers.iter().any(|file| Path::new(file).exists())
}

pub fn usable_gpus() -> Result<usize, String> {
    device::load_cuda().map_err(|reason| {
        let version = device::libtorch_version();
        format!("this libtorch has no working CUDA ({reason}); install torch {version} with its dependencies, as `make build` does where `nvidia-smi` shows a GPU")
    })?;
    match tch::Cuda::device_count() {
        count @ 1.. => Ok(count as usize),
        _ => Err("CUDA finds none; check that `nvidia-smi` shows one, with a driver for CUDA 13"
            .to_owned()),
    }
}

/// Returns a device's free memory. A GPU that is only planned for counts as another like the first.
pub fn free_bytes(device: Device) -> Result<u64> {
    if let Device::Cuda(index) = device {
        let present = index < tch::Cuda::device_count() as usize;
        let index = if present { index } else { 0 };
        let free =
            device::warm_up(Device::Cuda(index)).and_then(|()| device::cuda_free_bytes(index));
        return free.map_err(|error| {
            let cause = error.to_string().lines().next().unwrap_or_default().to_owned();
            let fix = "Choose others with --devices, or use --accelerator cpu";
            bad_input!("GPU {index} cannot be used: {cause}. {fix}")
        });
    }
    Ok(host_memory::free_bytes())
}
