//! Finds what a job is planned for: this machine's devices, or those that its options describe.

use std::fmt;
use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{CostSource, Error, Options, Profiler};
use baton_torch_ext::c10d::HAS_NCCL;
use tch::{Device, Kind};

use super::hardware::Hardware;
use super::{CostsFile, Purpose, machine};
use crate::bad_input;
use crate::config::MAX_DEVICES;
use crate::job::Job;
use crate::session::{Devices, Machine, Session};
use crate::text::{precision, printable};

/// CUDA's context, its kernels and cuBLAS's workspaces are taken to need this much of a card.
const CUDA_BYTES: u64 = 768 << 20;

/// Between unknown GPUs, the planner assumes about the speed of PCIe 4.
const GPU_LINK_BYTES_PER_SECOND: f64 = 20e9;
/// Between known ones, it assumes this share of their data sheet's speed.
const SHARE_OF_A_LINK: f64 = 0.7;
/// More cards than this are in several machines, with about 100 Gbit/s for each card between them.
const CARDS_IN_A_MACHINE: usize = 8;
const NETWORK_BYTES_PER_SECOND: f64 = 12e9;
/// Between processes, the planner assumes about what Gloo gives on loopback, which is about 10 Gbit/s.
const GLOO_BYTES_PER_SECOND: f64 = 1.4e9;

/// An estimate touches only a small part of the memory that it allocates.
const ESTIMATED_BYTES_FOR_A_FREE_ONE: u64 = 8;

pub struct Target {
    pub hardware: Hardware,
    pub profiler: Profiler,
    pub origin: Origin,
    pub link_bytes_per_second: f64,
    /// It is set if the options give the cards' memory.
    pub has_given_cards: bool,
}

/// Says where a plan's costs come from. It displays as a sentence.
#[derive(Clone)]
pub struct Origin {
    pub is_estimated: bool,
    pub is_of_a_gpu: bool,
    /// This is the model name of the CPU or the GPU.
    pub device_name: String,
    /// The device had this much free memory.
    pub free_bytes: u64,
    /// The layers computed in this precision.
    pub precision: &'static str,
    pub file: Option<PathBuf>,
}

impl Target {
    /// Of this machine's devices, only the first `most_used` of a replica are asked for their memory.
    pub fn of(
        job: &Job,
        [threads, replicas]: [usize; 2],
        purpose: Purpose,
        most_used: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let chosen @ Machine { gpu, gpu_memory, costs, .. } = &job.session.machine;
        let is_elsewhere = gpu.is_some() || costs.is_some();
        if purpose == Purpose::Run && (is_elsewhere || !gpu_memory.is_empty()) {
            return Err(bad_input!(
                "a run takes this machine's devices, so it has no `gpu`, `gpu_memory` or `costs`"
            ));
        }
        let mut options = Options::default();
        (options.seed, options.threads) = (job.seed, threads);
        (options.compute, options.tf32) = (job.parsed.precision, job.pipeline.tf32);
        options.check_finite = job.pipeline.check_finite;
        options.panic_hook = job.session.owns_the_process();
        let mut target = match is_elsewhere {
            true => Self::elsewhere(job, options, replicas)?,
            false => Self::here(job, options, replicas, purpose, most_used)?,
        };
        let sizes = match (&gpu_memory[..], gpu) {
            ([], None) => return Ok(target),
            ([], Some(gpu)) => &[gpu.memory_bytes][..],
            (sizes, _) => sizes,
        };
        let count = card_count(chosen, replicas)?;
        let free = sizes.iter().cycle().take(count).map(|size| size.saturating_sub(CUDA_BYTES));
        (target.hardware, target.has_given_cards) =
            (Hardware::of_cards(&Vec::from_iter(free), CUDA_BYTES), true);
        target.link_bytes_per_second = link_between(chosen, count);
        Ok(target)
    }

    fn here(
        job: &Job,
        mut options: Options,
        replicas: usize,
        purpose: Purpose,
        most_used: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let (session @ Session { ranks, .. }, wanted) = (&job.session, options.compute);
        let own = machine::physical_devices(session, options.threads, replicas, purpose)?;
        let hardware = Hardware::gather(ranks, &own, replicas, most_used)?;
        let (device, free_bytes) = (hardware.devices[0], hardware.own_free_bytes());
        let can = machine::compute_kind(wanted, own[0], job.pipeline.force_precision) == wanted;
        if ranks.gather("the precision", Ok(can))?.contains(&false) {
            options.compute = Kind::Float;
        }
        options.tf32 &= device.is_cuda();
        let mut profiler = Profiler::new(device, options);
        (profiler.cache, profiler.most_bytes) = (job.pipeline.cost_cache.clone(), free_bytes);
        let link_bytes_per_second = match (device.is_cuda(), ranks.is_alone()) {
            (true, is_alone) if is_alone || HAS_NCCL => GPU_LINK_BYTES_PER_SECOND,
            (_, false) => GLOO_BYTES_PER_SECOND,
            (_, true) => f64::INFINITY,
        };
        let origin = Origin::new(&profiler, profiler.device_name(), free_bytes, None);
        Ok(Self { hardware, profiler, origin, link_bytes_per_second, has_given_cards: false })
    }

    /// Takes the costs from a file, or else from a data sheet.
    fn elsewhere(job: &Job, options: Options, replicas: usize) -> Result<Self> {
        let chosen @ Machine { gpu, costs, .. } = &job.session.machine;
        let (mut profiler, count) =
            (Profiler::new(Device::Cuda(0), options), card_count(chosen, replicas)?);
        let (name, free_bytes) = if let Some(path) = costs {
            let file = CostsFile::read(path, job)?;
            if !file.is_of_a_gpu {
                (profiler.device, profiler.options.tf32) = (Device::Cpu, false);
                profiler.options.threads = file.threads;
            }
            if file.computes_in_f32 {
                profiler.options.compute = Kind::Float;
            }
            profiler.source = CostSource::Earlier(file.costs);
            (file.device_name, file.free_bytes)
        } else {
            let (gpu, cuda_graphs) =
                (gpu.expect("one of the two is given"), job.pipeline.cuda_graphs);
            profiler.source = CostSource::DataSheet { gpu, cuda_graphs };
            profiler.most_bytes =
                ESTIMATED_BYTES_FOR_A_FREE_ONE * machine::free_bytes(Device::Cpu)?;
            (gpu.name.to_owned(), gpu.memory_bytes)
        };
        let has_given_cards = profiler.device.is_cuda();
        let (hardware, link_bytes_per_second) = match has_given_cards {
            true => (Hardware::of_cards(&vec![free_bytes; count], 0), link_between(chosen, count)),
            false => (Hardware::of_cores(count, free_bytes), f64::INFINITY),
        };
        let origin = Origin::new(&profiler, name, free_bytes, costs.clone());
        Ok(Self { hardware, profiler, origin, link_bytes_per_second, has_given_cards })
    }
}

/// Counts devices that are not here. By default there is one for each size given, or for each replica.
fn card_count(Machine { devices, gpu_memory, .. }: &Machine, replicas: usize) -> Result<usize> {
    let listed = Some(gpu_memory.len()).filter(|&sizes| sizes > 1);
    let count = devices.as_ref().map(Devices::count).or(listed).unwrap_or(replicas);
    match listed {
        _ if count > MAX_DEVICES => {
            Err(bad_input!("a plan is for at most {MAX_DEVICES} cards, not {count}"))
        }
        Some(sizes) if sizes != count => Err(bad_input!(
            "--gpu-memory has {sizes} sizes, and --devices is {count}. Give one size for all cards, or one for each"
        )),
        _ => Ok(count),
    }
}

fn link_between(machine: &Machine, cards: usize) -> f64 {
    let within = machine
        .gpu
        .map_or(GPU_LINK_BYTES_PER_SECOND, |gpu| SHARE_OF_A_LINK * gpu.link_bytes_per_second);
    if cards > CARDS_IN_A_MACHINE { within.min(NETWORK_BYTES_PER_SECOND) } else { within }
}

impl Origin {
    fn new(
        profiler: &Profiler,
        device_name: String,
        free_bytes: u64,
        file: Option<PathBuf>,
    ) -> Self {
        Self {
            is_estimated: matches!(profiler.source, CostSource::DataSheet { .. }),
            is_of_a_gpu: profiler.device.is_cuda(),
            device_name,
            free_bytes,
            precision: precision(profiler.options.compute, profiler.options.tf32),
            file,
        }
    }

    /// Returns the `costs` of a command's JSON.
    pub fn word(&self) -> &'static str {
        if self.is_estimated { "estimated" } else { "measured" }
    }

    /// Adds the file and the fix to an error from finding the costs.
    pub(super) fn explain(&self, error: Error) -> anyhow::Error {
        let Some(file) = &self.file else { return error.into() };
        bad_input!(
            "{}: {error}. Save the costs again, with the same model, batch, --tokens and --devices",
            file.display()
        )
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, text: &mut fmt::Formatter) -> fmt::Result {
        let (name, precision) = (printable(&self.device_name), self.precision);
        if self.is_estimated {
            return write!(
                text,
                "The costs are estimated from the data sheet of the {name}, in {precision}."
            );
        }
        let kind = if self.is_of_a_gpu { "GPU" } else { "CPU" };
        let name = if name.is_empty() { name } else { format!(" ({name})") };
        match &self.file {
            None => write!(
                text,
                "The costs are measured on this machine's {kind}{name}, in {precision}."
            ),
            Some(file) => {
                let file = printable(file.display());
                write!(
                    text,
                    "The costs are from {file}, measured on a {kind}{name} in {precision}."
                )
            }
        }
    }
}
