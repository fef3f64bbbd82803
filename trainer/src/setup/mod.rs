//! Turns a config into a split that is known to fit. Every command that runs or plans starts here.

mod hardware;
mod host_memory;
mod machine;
mod memory;
mod refusal;

use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{
    Error, MeasuredCosts, Model, Options, Pipeline, Placement, Plan, Profiler, Split,
};
use baton_stages::weights::Unread;
use hardware::Hardware;
pub use machine::{
    cores, cpu_is_fast_in, default_threads, devices_for_a_run, free_bytes, gpu_is_present,
    usable_gpus,
};
pub use memory::Memory;
use tch::Kind;
use tracing::info;

use crate::bad_input;
use crate::job::Job;
use crate::run_folder::report_files::{DeviceMemory, SplitView};
use crate::session::{Ranks, Session};
use crate::task::{Example, TaskSpec, Workload};
use crate::text::counted;
use crate::timetable::{Timetable, drawn_columns};

/// The time to measure a whole-batch loss grows with the square of the batch. A run can afford that.
const MOST_LOSS_ROWS_FOR_A_PLAN: usize = 4096;

/// Between physical devices, the planner assumes about the time to wake a thread. Between GPUs, it
/// assumes about the speed of PCIe 4.
const LATENCY_SECONDS: f64 = 50e-6;
const GPU_LINK_BYTES_PER_SECOND: f64 = 20e9;
/// Between processes, the planner assumes about what Gloo gives on loopback, which is about 10 Gbit/s.
const GLOO_BYTES_PER_SECOND: f64 = 1.4e9;

/// This is far more than any machine has cores or GPUs, and below the usual limits on threads.
const MAX_OWN_DEVICES: usize = 1024;

/// Returns a number below `count`. Steps of the golden ratio cover the range evenly, even in a short run.
pub fn scatter(index: usize, count: usize) -> usize {
    (((index + 1) as f64 * 0.618_033_988_749_895).fract() * count as f64) as usize
}

/// A plan may be for devices and memory that this machine does not have. A run may not.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Run,
    Plan,
    /// A search plans for other placements too.
    Search,
}

pub struct Setup {
    pub model: Arc<Model>,
    pub options: Options,
    pub split: Split,
    pub memory: Memory,
    /// The first workload is the main one.
    pub workloads: Vec<Workload>,
    purpose: Purpose,
    ranks: Ranks,
}

impl Setup {
    /// Places the model on the devices, and measures its layers there. Among several ranks the
    /// leader measures and decides, so that all come to one split.
    pub fn new(
        job: &Job,
        model: Model,
        workloads: Vec<Workload>,
        recorded_threads: Option<usize>,
        purpose: Purpose,
    ) -> Result<Self> {
        if workloads.iter().any(|work| work.trains) && !model.can_train() {
            return Err(job.fault(job.parsed.freeze_key, "it leaves nothing to train"));
        }
        let (model, pipeline) = (Arc::new(model), &job.pipeline);
        let session @ Session { machine: chosen, ranks, .. } = &job.session;
        let threads =
            ranks.on_leader("the threads", || Ok(machine::threads(session, recorded_threads)))?;
        let own_devices = machine::physical_devices(session, threads, purpose)?;
        let replicas = chosen.replica_count();
        let place = |costs: &MeasuredCosts, physical_count: usize| match &pipeline.layers {
            Some(layers) => {
                let groups: Vec<_> =
                    layers.iter().map(|(name, devices)| (name.as_str(), devices.clone())).collect();
                let key = format!("{}.pipelined_layers", pipeline.block);
                Placement::new(&model, &groups, pipeline.device_count)
                    .map_err(|error| job.fault(&key, error))
            }
            None => {
                let count = pipeline.device_count.unwrap_or(physical_count);
                Ok(Placement::balanced_by(&model, costs, count)?)
            }
        };
        let estimated = |physical_count| place(&MeasuredCosts::default(), physical_count);
        let most_used = |physical_count| match estimated(physical_count) {
            Ok(placement) if purpose != Purpose::Search => placement.device_count(),
            _ => physical_count,
        };
        let hardware = Hardware::gather(ranks, &own_devices, replicas, most_used)?;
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
        split.schedule = chosen.schedule.unwrap_or(pipeline.schedule);
        split.recompute = pipeline.recompute;
        split.cuda_graphs = pipeline.cuda_graphs;
        split.transfer_latency = LATENCY_SECONDS;
        if devices[0].is_cuda() && (ranks.is_alone() || cfg!(feature = "nccl")) {
            split.transfer_bytes_per_second = GPU_LINK_BYTES_PER_SECOND;
        } else if !ranks.is_alone() {
            split.transfer_bytes_per_second = GLOO_BYTES_PER_SECOND;
        }

        let mut options = Options::default();
        options.seed = job.seed;
        let wanted = job.parsed.precision;
        let can = machine::compute_kind(wanted, own_devices[0], pipeline.force_precision) == wanted;
        let all_can = !ranks.gather("the precision", Ok(can))?.contains(&false);
        options.compute = if all_can { wanted } else { Kind::Float };
        options.tf32 = pipeline.tf32 && devices[0].is_cuda();
        options.threads = threads;
        options.check_finite = pipeline.check_finite;
        options.panic_hook = session.owns_the_process();
        if session.owns_the_process() {
            baton_torch_ext::device::set_kernel_threads(threads);
        }

        let memory = Memory::new(job, hardware, &split, &workloads, options.compute, purpose)?;
        if purpose == Purpose::Run {
            memory.check_machine(&model, &split, &[])?;
        }
        let mut profiler = Profiler::new(devices[0], options.clone());
        (profiler.cache, profiler.most_bytes) =
            (pipeline.cost_cache.clone(), memory.hardware.own_free_bytes());
        if purpose != Purpose::Run {
            profiler.most_loss_rows = MOST_LOSS_ROWS_FOR_A_PLAN;
        }
        let spinner = session.spinner("measuring the layers");
        for Workload { graph, micro_batches, generate, .. } in &workloads {
            split.costs.merge(ranks.on_leader("the layers' costs", || {
                let examples = [generate(Example::Largest)?, generate(Example::Typical(0))?];
                Ok(profiler.measure(&model, graph, examples, *micro_batches)?)
            })?);
        }
        drop(spinner);
        split.placement = place(&split.costs, physical_count)?;
        split.budgets = Some(memory.budgets(&model, &split)?);
        Ok(Self { model, options, split, memory, workloads, purpose, ranks: ranks.clone() })
    }

    /// Sets up all the work of a run.
    pub fn of_spec(job: &Job, spec: TaskSpec, purpose: Purpose) -> Result<Self> {
        let workloads = spec.workloads()?;
        Self::new(job, spec.model, workloads, None, purpose)
    }

    /// Returns this setup's split with another placement, and with the budgets that `memory` gives it.
    pub fn split_with(&self, placement: Placement, memory: &Memory) -> Result<Split> {
        let mut split = self.split.clone();
        split.placement = placement;
        split.budgets = Some(memory.budgets(&self.model, &split)?);
        Ok(split)
    }

    /// Makes one plan for each workload.
    pub fn plans(&self, split: &Split) -> Result<Vec<Plan>, Error> {
        let plan = |work: &Workload| {
            Plan::new(&self.model, split, &work.graph, work.micro_batches, work.rows)
        };
        self.workloads.iter().map(plan).collect()
    }

    /// Returns the plans of this setup's own split, or a refusal that says what would fit.
    pub fn checked_plans(&self) -> Result<Vec<Plan>> {
        let plans = refusal::plans_or_advice(self)?;
        if self.purpose == Purpose::Run {
            self.memory.check_machine(&self.model, &self.split, &predicted_bytes(&plans))?;
        }
        let share = plans[0].recomputed_share();
        if share > 0.0 {
            let lift = refusal::lift_of_recomputation(self, share)?;
            let lift = lift.map(|set| format!(". {set} lifts that")).unwrap_or_default();
            info!("{:.0}% of the forward passes run twice, to save memory{lift}", 100.0 * share);
        }
        Ok(plans)
    }

    pub fn pipeline(&self, split: &Split) -> Result<Pipeline> {
        let (model, own_devices) = (self.model.clone(), self.memory.hardware.own_count);
        let group = self.ranks.group();
        Ok(Pipeline::in_group(model, split.clone(), &self.options, &group, own_devices)?)
    }

    pub fn parameters(&self) -> i64 {
        self.model.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>()).sum()
    }

    /// Makes this setup's own pipeline, with these weights. Each rank reads only those that it holds.
    pub fn pipeline_with(&self, weights: Unread) -> Result<Pipeline> {
        let mut pipeline = self.pipeline(&self.split)?;
        let loaded = weights.load(&mut pipeline).map_err(|error| match error {
            Error::File { .. } => bad_input!("{error}"),
            _ => error.into(),
        });
        self.ranks.agree("the weights", loaded).map(|()| pipeline)
    }

    /// Describes the setup, as in
    /// `182,581,761 parameters on 8 logical devices, run by 2 CPU devices of 1 thread`.
    pub fn describe(&self) -> String {
        let logical = self.split.placement.device_count();
        let replicas = self.split.replicas;
        let used = self.split.devices.len().min(replicas * logical);
        let threads = counted(self.options.threads, "thread");
        let mut physical = match self.split.devices[0].is_cuda() {
            true => counted(used, "GPU"),
            false => format!("{} of {threads}", counted(used, "CPU device")),
        };
        physical.extend((replicas > 1).then(|| format!(" as {replicas} replicas")));
        physical.extend(self.ranks.launch().map(|launch| format!(" in {} processes", launch.size)));
        let parameters = counted(self.parameters(), "parameter");
        format!("{parameters} on {}, run by {physical}", counted(logical, "logical device"))
    }

    /// Returns the `devices` of a command's JSON. With a pipeline, they have what that has planned
    /// and used.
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
        pipeline.map_or(Ok(()), |pipeline| add_peaks(&self.ranks, &mut devices, pipeline))?;
        Ok(devices)
    }

    /// Returns the report's view of the split, with the predicted timetable of the first workload.
    pub fn view(&self, plans: &[Plan]) -> Result<SplitView> {
        let spans = plans[0].timeline(&self.model);
        Ok(SplitView {
            description: self.describe(),
            layers: plans[0].layers(&self.model).into_iter().map(Into::into).collect(),
            devices: self.devices(plans, None)?,
            timetable: Timetable::of_plan(
                &plans[0],
                &spans,
                drawn_columns(plans[0].idle_shares().len()),
            ),
            measured_update: None,
        })
    }
}

/// Adds the pipeline's predicted and measured peaks to the `devices`. All ranks call this together.
pub fn add_peaks(ranks: &Ranks, devices: &mut [DeviceMemory], pipeline: &Pipeline) -> Result<()> {
    let peaks = ranks.gather("the peaks", Ok(pipeline.peak_bytes().to_vec()))?;
    // A short last update has a plan of its own, which may keep more.
    for (device, planned) in devices.iter_mut().zip(pipeline.predicted_bytes()) {
        device.predicted_bytes = device.predicted_bytes.max(planned);
        device.peak_bytes = peaks.iter().map(|of_rank| of_rank[device.index]).max();
    }
    Ok(())
}

/// Counts the replayed passes of all ranks, which call this together.
pub fn replayed_passes(ranks: &Ranks, pipeline: &Pipeline) -> Result<u64> {
    Ok(ranks.gather("the replays", Ok(pipeline.replayed_passes()))?.into_iter().sum())
}

/// Returns each logical device's highest peak in any of the plans.
pub fn predicted_bytes(plans: &[Plan]) -> Vec<u64> {
    let highest =
        |device: usize| plans.iter().map(|plan| plan.peak_bytes()[device]).max().unwrap_or(0);
    (0..plans[0].peak_bytes().len()).map(highest).collect()
}
