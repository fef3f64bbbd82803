//! From a config to a split that is known to fit. Every command that runs or plans starts here.

mod hardware;
mod machine;
mod memory;
mod refusal;

use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{
    Batch, Error, MeasuredCosts, Model, Options, Pipeline, Placement, Plan, Profiler, Split,
};
use hardware::Hardware;
pub use machine::{
    cores, cpu_is_fast_in, default_threads, free_bytes, gpu_is_present, physical_devices,
    usable_gpus,
};
pub use memory::Memory;
use tch::Kind;
use tracing::info;

use crate::args::MachineArguments;
use crate::config::Config;
use crate::console::{self, counted};
use crate::fault::bad_input;
use crate::ranks;
use crate::run_folder::exhibits::{DeviceMemory, SplitView};
use crate::timetable::{Timetable, drawn_columns};

/// What the planner assumes between physical devices: about the time to wake a thread, and between
/// GPUs about the speed of PCIe 4.
const LATENCY_SECONDS: f64 = 50e-6;
const GPU_LINK_BYTES_PER_SECOND: f64 = 20e9;
/// Between processes: about what Gloo gives on loopback, which is also about 10 Gbit/s.
const GLOO_BYTES_PER_SECOND: f64 = 1.4e9;

/// Far more than any machine has cores or GPUs, and below the usual limits on threads.
const MAX_OWN_DEVICES: usize = 1024;

/// One update or one forward run of a graph, with inputs that stand in for a dataset's.
pub struct Workload {
    pub graph: String,
    pub trains: bool,
    pub micro_batches: usize,
    pub rows: usize,
    /// Of one micro-batch.
    pub input_bytes: u64,
    pub generate: Box<dyn Fn(Example) -> Result<Batch>>,
}

impl Workload {
    pub fn samples(&self) -> usize {
        self.micro_batches * self.rows
    }
}

#[derive(Clone, Copy)]
pub enum Example {
    /// The largest shapes that the config allows.
    Largest,
    /// The micro-batch of this number, with lengths as they usually are.
    Typical(usize),
}

/// A number below `count`. Steps of the golden ratio cover the range evenly, even in a short run.
pub fn scatter(index: usize, count: usize) -> usize {
    (((index + 1) as f64 * 0.618_033_988_749_895).fract() * count as f64) as usize
}

/// A plan may be for devices and memory that this machine does not have. A run may not.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Run,
    Plan,
    /// Plans for other placements too.
    Search,
}

pub struct Setup {
    pub model: Arc<Model>,
    pub options: Options,
    pub split: Split,
    pub memory: Memory,
    /// The first is the main one.
    pub workloads: Vec<Workload>,
    purpose: Purpose,
}

impl Setup {
    /// Places the model on the devices, and measures its layers there. Among several ranks the
    /// leader measures and decides, so that all come to one split.
    pub fn new(
        config: &Config,
        arguments: &MachineArguments,
        model: Model,
        workloads: Vec<Workload>,
        threads: usize,
        purpose: Purpose,
    ) -> Result<Self> {
        if workloads.iter().any(|work| work.trains) && !model.can_train() {
            return Err(config.fault("arch.args.freeze", "it leaves nothing to train"));
        }
        let (model, pipeline) = (Arc::new(model), &config.pipeline);
        let threads = ranks::from_leader("the threads", || Ok(threads))?;
        let own_devices = machine::physical_devices(arguments, threads, purpose)?;
        let replicas = usize::from(arguments.replicas);
        let place = |costs: &MeasuredCosts, physical_count: usize| match &pipeline.layers {
            Some(layers) => {
                let groups: Vec<_> =
                    layers.iter().map(|(name, devices)| (name.as_str(), devices.clone())).collect();
                let key = format!("{}.pipelined_layers", pipeline.block);
                Placement::new(&model, &groups, pipeline.device_count)
                    .map_err(|error| config.fault(&key, error))
            }
            None => Ok(Placement::balanced_by(
                &model,
                costs,
                pipeline.device_count.unwrap_or(physical_count),
            )?),
        };
        let estimated = |physical_count| place(&MeasuredCosts::default(), physical_count);
        let most_used = |physical_count| match estimated(physical_count) {
            Ok(placement) if purpose != Purpose::Search => placement.device_count(),
            _ => physical_count,
        };
        let hardware = Hardware::gather(&own_devices, replicas, most_used)?;
        let (devices, physical_count) =
            (hardware.devices.clone(), hardware.devices.len() / replicas);
        let mut split = Split::new(estimated(physical_count)?, devices.clone());
        let used = own_devices.len().min(split.placement.device_count() * replicas);
        if purpose == Purpose::Run && used > MAX_OWN_DEVICES {
            return Err(bad_input!(
                "--devices is {}, and one process runs at most {MAX_OWN_DEVICES}, since each has \
                 threads of its own. This machine has {}; give about that many",
                own_devices.len(),
                counted(cores(), "core")
            ));
        }
        split.replicas = replicas;
        split.schedule = arguments.schedule.unwrap_or(pipeline.schedule);
        split.recompute = pipeline.recompute;
        split.cuda_graphs = pipeline.cuda_graphs;
        split.transfer_latency = LATENCY_SECONDS;
        if devices[0].is_cuda() && (ranks::is_alone() || cfg!(feature = "nccl")) {
            split.transfer_bytes_per_second = GPU_LINK_BYTES_PER_SECOND;
        } else if !ranks::is_alone() {
            split.transfer_bytes_per_second = GLOO_BYTES_PER_SECOND;
        }

        let mut options = Options::default();
        options.seed = config.seed;
        let wanted = config.precision;
        let can = machine::compute_kind(wanted, own_devices[0], pipeline.force_precision) == wanted;
        let all_can = !ranks::gather("the precision", Ok(can))?.contains(&false);
        options.compute = if all_can { wanted } else { Kind::Float };
        options.tf32 = pipeline.tf32 && devices[0].is_cuda();
        options.threads = threads;
        options.check_finite = pipeline.check_finite;
        baton_torch_ext::device::set_kernel_threads(threads);

        let memory =
            Memory::new(config, arguments, hardware, &split, &workloads, options.compute, purpose)?;
        if purpose == Purpose::Run {
            memory.check_machine(&model, &split, &[])?;
        }
        let mut profiler = Profiler::new(devices[0], options.clone());
        (profiler.cache, profiler.most_bytes) =
            (pipeline.cost_cache.clone(), memory.hardware.own_free_bytes());
        let spinner = console::spinner("measuring the layers");
        for Workload { graph, micro_batches, generate, .. } in &workloads {
            split.costs.merge(ranks::from_leader("the layers' costs", || {
                let examples = [generate(Example::Largest)?, generate(Example::Typical(0))?];
                Ok(profiler.measure(&model, graph, examples, *micro_batches)?)
            })?);
        }
        drop(spinner);
        split.placement = place(&split.costs, physical_count)?;
        split.budgets = Some(memory.budgets(&model, &split)?);
        Ok(Self { model, options, split, memory, workloads, purpose })
    }

    /// The same with another placement.
    pub fn split_with(&self, placement: Placement, memory: &Memory) -> Result<Split> {
        let mut split = self.split.clone();
        split.placement = placement;
        split.budgets = Some(memory.budgets(&self.model, &split)?);
        Ok(split)
    }

    /// One plan for each workload.
    pub fn plans(&self, split: &Split) -> Result<Vec<Plan>, Error> {
        let plan = |work: &Workload| {
            Plan::new(&self.model, split, &work.graph, work.micro_batches, work.rows)
        };
        self.workloads.iter().map(plan).collect()
    }

    /// The plans of this setup's own split, or a refusal that says what would fit.
    pub fn checked_plans(&self) -> Result<Vec<Plan>> {
        let plans = refusal::plans_or_advice(self)?;
        if self.purpose == Purpose::Run {
            self.memory.check_machine(&self.model, &self.split, &predicted_bytes(&plans))?;
        }
        let share = plans[0].recomputed_share();
        if share > 0.0 {
            let lift = refusal::lift_of_recomputation(self, share)?
                .map(|set| format!(". {set} lifts that"));
            info!(
                "{:.0}% of the forward passes run twice, to save memory{}",
                100.0 * share,
                lift.unwrap_or_default()
            );
        }
        Ok(plans)
    }

    pub fn pipeline(&self, split: &Split) -> Result<Pipeline> {
        let (model, own_devices) = (self.model.clone(), self.memory.hardware.own_count);
        Ok(Pipeline::in_group(model, split.clone(), &self.options, ranks::group(), own_devices)?)
    }

    /// `182,581,761 parameters on 8 logical devices, run by 2 CPU devices of 1 thread`.
    pub fn describe(&self) -> String {
        let parameters: i64 =
            self.model.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>()).sum();
        let logical = self.split.placement.device_count();
        let replicas = self.split.replicas;
        let used = self.split.devices.len().min(replicas * logical);
        let mut physical = match self.split.devices[0].is_cuda() {
            true => counted(used, "GPU"),
            false => format!(
                "{} of {}",
                counted(used, "CPU device"),
                counted(self.options.threads, "thread")
            ),
        };
        physical.extend((replicas > 1).then(|| format!(" as {replicas} replicas")));
        physical.extend(ranks::launch().map(|launch| format!(" in {} processes", launch.size)));
        format!(
            "{} on {}, run by {physical}",
            counted(parameters, "parameter"),
            counted(logical, "logical device")
        )
    }

    /// The `devices` of a command's JSON. With a pipeline, it has what that has planned and used.
    pub fn devices(
        &self,
        plans: &[Plan],
        pipeline: Option<&Pipeline>,
    ) -> Result<Vec<DeviceMemory>> {
        let (folding, predicted) = (self.split.folding(&self.model)?, predicted_bytes(plans));
        let entry = |(index, &budget_bytes): (usize, &u64)| DeviceMemory {
            index,
            physical: folding[index],
            budget_bytes,
            predicted_bytes: predicted[index],
            peak_bytes: None,
        };
        let mut devices: Vec<_> =
            self.split.budgets.iter().flatten().enumerate().map(entry).collect();
        pipeline.map_or(Ok(()), |pipeline| add_peaks(&mut devices, pipeline))?;
        Ok(devices)
    }

    /// The first workload, as predicted.
    pub fn view(&self, plans: &[Plan]) -> Result<SplitView> {
        Ok(SplitView {
            description: self.describe(),
            layers: plans[0].layers(&self.model).into_iter().map(Into::into).collect(),
            devices: self.devices(plans, None)?,
            timetable: self.timetable(&plans[0], drawn_columns(plans[0].idle_shares().len())),
            measured_update: None,
        })
    }

    pub fn timetable(&self, plan: &Plan, columns: usize) -> Timetable {
        let (spans, devices) = (plan.timeline(&self.model), 0..plan.idle_shares().len());
        Timetable::new(&spans, devices, 0.0..plan.seconds(), columns)
    }
}

/// Every rank calls this together.
pub fn add_peaks(devices: &mut [DeviceMemory], pipeline: &Pipeline) -> Result<()> {
    let peaks = ranks::gather("the peaks", Ok(pipeline.peak_bytes().to_vec()))?;
    // A short last update has a plan of its own, which may keep more.
    for (device, planned) in devices.iter_mut().zip(pipeline.predicted_bytes()) {
        device.predicted_bytes = device.predicted_bytes.max(planned);
        device.peak_bytes = peaks.iter().map(|of_rank| of_rank[device.index]).max();
    }
    Ok(())
}

/// Of all ranks, which call this together.
pub fn replayed_passes(pipeline: &Pipeline) -> Result<u64> {
    Ok(ranks::gather("the replays", Ok(pipeline.replayed_passes()))?.into_iter().sum())
}

/// Per logical device, the highest peak of any of the plans.
pub fn predicted_bytes(plans: &[Plan]) -> Vec<u64> {
    let highest =
        |device: usize| plans.iter().map(|plan| plan.peak_bytes()[device]).max().unwrap_or(0);
    (0..plans[0].peak_bytes().len()).map(highest).collect()
}
