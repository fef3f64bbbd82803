//! Turns a config into a split that is known to fit. Every command that runs or plans starts here.

mod costs_file;
mod fit;
mod hardware;
mod host_memory;
mod machine;
mod memory;
mod refusal;
mod sizes;
mod target;

use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{Error, MeasuredCosts, Model, Options, Pipeline, Placement, Plan, Split};
use baton_stages::weights::Unread;
use baton_torch_ext::imitation::imitating;
pub use costs_file::CostsFile;
use hardware::Hardware;
pub use machine::{
    cores, cpu_is_fast_in, default_threads, devices_for_a_run, free_bytes, gpu_is_present,
    usable_gpus,
};
pub use memory::{DeviceTotal, Memory};
pub use sizes::Size;
pub use target::Origin;
use target::Target;

use crate::bad_input;
use crate::job::Job;
use crate::run_folder::report_files::{DeviceMemory, SplitView};
use crate::session::{Ranks, Session};
use crate::task::{Example, TaskSpec, Workload};
use crate::text::counted;
use crate::timetable::{Timetable, drawn_columns};

/// The time to measure a whole-batch loss grows with the square of the batch. A run can afford that.
const MOST_LOSS_ROWS_FOR_A_PLAN: usize = 4096;

/// Between physical devices, the planner assumes about the time to wake a thread.
const LATENCY_SECONDS: f64 = 50e-6;
/// Each end of a transfer between GPUs takes a launch, and events that order its streams.
const GPU_TRANSFER_SECONDS: f64 = 50e-6;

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

#[derive(Clone)]
pub struct Setup {
    pub model: Arc<Model>,
    pub options: Options,
    pub split: Split,
    pub memory: Memory,
    /// The first workload is the main one.
    pub workloads: Vec<Workload>,
    pub origin: Origin,
    /// It is set if the config gives no placement, so that another may be taken.
    may_move_layers: bool,
    /// It is set if a plan must fit the devices' memory, and not only its budgets.
    holds_to_the_memory: bool,
    ranks: Ranks,
}

impl Setup {
    /// Places the model on the devices, and measures its layers there. Among several ranks the
    /// leader measures and decides, so that all come to one split. That split has no budgets until
    /// [`Self::checked_plans`] has fitted it.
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
        let replicas = match workloads.iter().any(|work| work.trains) {
            true => job.replicas(),
            false => machine::replicas_for_inference(session, threads, job.replicas())?,
        };
        let Target { hardware, mut profiler, origin, link_bytes_per_second, has_given_cards } =
            Target::of(job, [threads, replicas], purpose, most_used)?;
        let own_count = hardware.own_count;
        let physical_count = Hardware::per_replica(hardware.devices.len(), replicas)?;
        let mut split = Split::new(estimated(physical_count)?, hardware.devices.clone());
        let used = own_count.min(split.placement.device_count() * replicas);
        if purpose == Purpose::Run && used > MAX_OWN_DEVICES {
            return Err(bad_input!(
                "--devices is {own_count}, and one process runs at most {MAX_OWN_DEVICES}, since each has \
                 threads of its own. This machine has {}; give about that many",
                counted(cores(), "core")
            ));
        }
        split.replicas = replicas;
        split.schedule = chosen.schedule.unwrap_or(pipeline.schedule);
        split.recompute = pipeline.recompute;
        split.cuda_graphs = pipeline.cuda_graphs;
        split.transfer_latency = LATENCY_SECONDS;
        split.transfer_overhead =
            if split.devices[0].is_cuda() { GPU_TRANSFER_SECONDS } else { 0.0 };
        split.transfer_bytes_per_second = link_bytes_per_second;

        let options = profiler.options.clone();
        if session.owns_the_process() {
            baton_torch_ext::device::set_kernel_threads(threads);
        }
        let memory = Memory::new(job, hardware, &split, &workloads, options.compute, purpose)?;
        if purpose == Purpose::Run {
            memory.check_machine(&model, &split, &[])?;
        } else {
            profiler.most_loss_rows = MOST_LOSS_ROWS_FOR_A_PLAN;
        }
        let spinner = session.spinner("measuring the layers");
        for Workload { graph, micro_batches, generate, .. } in &workloads {
            split.costs.merge(ranks.on_leader("the layers' costs", || {
                let examples =
                    || anyhow::Ok([generate(Example::Largest)?, generate(Example::Typical(0))?]);
                let examples = if origin.is_estimated { imitating(examples) } else { examples() }?;
                profiler
                    .measure(&model, graph, examples, *micro_batches)
                    .map_err(|error| origin.explain(error))
            })?);
        }
        drop(spinner);
        split.placement = place(&split.costs, physical_count)?;
        let is_on_cards = memory.is_on_cards();
        Ok(Self {
            model,
            options,
            split,
            memory,
            workloads,
            origin,
            may_move_layers: pipeline.layers.is_none(),
            holds_to_the_memory: purpose == Purpose::Run
                || has_given_cards
                || (purpose == Purpose::Search && is_on_cards),
            ranks: ranks.clone(),
        })
    }

    /// Sets up all the work of a run.
    pub fn of_spec(job: &Job, spec: TaskSpec, purpose: Purpose) -> Result<Self> {
        let workloads = spec.workloads()?;
        Self::new(job, spec.model, workloads, None, purpose)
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

    /// Returns what each physical device takes under these plans.
    pub fn totals(&self, plans: &[Plan]) -> Result<Vec<DeviceTotal>> {
        self.memory.totals(&self.model, &self.split, &predicted_bytes(plans))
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
