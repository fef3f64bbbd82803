//! From a config to a split that is known to fit. Every command that runs or plans starts here.

mod machine;
mod memory;
mod refusal;

use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{
    Batch, Error, MeasuredCosts, Model, Options, Pipeline, Placement, Plan, Profiler, Split,
};
pub use machine::{default_threads, free_bytes, physical_devices};
pub use memory::Memory;
use serde_json::{Value, json};
use tracing::info;

use crate::args::MachineArguments;
use crate::config::Config;
use crate::console::{self, counted};

/// What the planner assumes between physical devices: about the time to wake a thread, and between
/// GPUs about the speed of PCIe 4.
const LATENCY_SECONDS: f64 = 50e-6;
const GPU_LINK_BYTES_PER_SECOND: f64 = 20e9;

/// One update or one forward run of a graph, with inputs that stand in for a dataset's.
pub struct Workload {
    pub graph: &'static str,
    pub trains: bool,
    pub micro_batches: usize,
    pub rows: usize,
    /// Of one micro-batch.
    pub input_bytes: u64,
    pub generate: Box<dyn Fn(Example) -> Result<Batch>>,
}

#[derive(Clone, Copy)]
pub enum Example {
    /// The largest shapes that the config allows.
    Largest,
    /// The micro-batch of this number, with lengths as they usually are.
    Typical(usize),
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
    /// Places the model on this machine's devices, and measures its layers there.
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
        let devices = machine::physical_devices(arguments, threads, purpose)?;
        let place = |costs: &MeasuredCosts| match &pipeline.layers {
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
                pipeline.device_count.unwrap_or(devices.len()),
            )?),
        };
        let mut split = Split::new(place(&MeasuredCosts::default())?, devices.clone());
        split.schedule = arguments.schedule.unwrap_or(pipeline.schedule);
        split.recompute = pipeline.recompute;
        split.transfer_latency = LATENCY_SECONDS;
        if devices[0].is_cuda() {
            split.transfer_bytes_per_second = GPU_LINK_BYTES_PER_SECOND;
        }

        let mut options = Options::default();
        options.seed = config.seed;
        options.compute =
            machine::compute_kind(config.frozen.precision, devices[0], pipeline.force_precision);
        options.threads = threads;
        options.check_finite = pipeline.check_finite;
        baton_torch_ext::device::set_kernel_threads(threads);

        let memory = Memory::new(config, arguments, &split, &workloads, options.compute, purpose)?;
        if purpose == Purpose::Run {
            memory.check_machine(&model, &split, &[])?;
        }
        let mut profiler = Profiler::new(devices[0], options.clone());
        (profiler.cache, profiler.most_bytes) =
            (pipeline.cost_cache.clone(), memory.free(devices[0]));
        let spinner = console::spinner("measuring the layers");
        for Workload { graph, micro_batches, generate, .. } in &workloads {
            let examples = [generate(Example::Largest)?, generate(Example::Typical(0))?];
            split.costs.merge(profiler.measure(&model, graph, examples, *micro_batches)?);
        }
        drop(spinner);
        split.placement = place(&split.costs)?;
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
            Plan::new(&self.model, split, work.graph, work.micro_batches, work.rows)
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
        Ok(Pipeline::new(self.model.clone(), split.clone(), &self.options)?)
    }

    /// `182,581,761 parameters on 8 logical devices, run by 2 CPU devices of 1 thread`.
    pub fn describe(&self) -> String {
        let parameters: i64 =
            self.model.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>()).sum();
        let logical = self.split.placement.device_count();
        let used = self.split.devices.len().min(logical);
        let physical = match self.split.devices[0].is_cuda() {
            true => counted(used, "GPU"),
            false => format!(
                "{} of {}",
                counted(used, "CPU device"),
                counted(self.options.threads, "thread")
            ),
        };
        format!(
            "{} on {}, run by {physical}",
            counted(parameters, "parameter"),
            counted(logical, "logical device")
        )
    }

    /// The `devices` of a command's JSON. With a pipeline, it has what that has planned and used.
    pub fn devices_json(&self, plans: &[Plan], pipeline: Option<&Pipeline>) -> Result<Vec<Value>> {
        let (folding, predicted) = (self.split.folding(&self.model)?, predicted_bytes(plans));
        let budgets = self.split.budgets.iter().flatten().enumerate();
        let entry = |(index, budget): (usize, &u64)| json!({"index": index, "physical": folding[index], "budget_bytes": budget, "predicted_bytes": predicted[index]});
        let mut devices: Vec<_> = budgets.map(entry).collect();
        if let Some(pipeline) = pipeline {
            // A short last update has a plan of its own, which may keep more.
            let planned = pipeline.predicted_bytes();
            for (index, peak) in pipeline.peak_bytes().iter().enumerate() {
                devices[index]["predicted_bytes"] = predicted[index].max(planned[index]).into();
                devices[index]["peak_bytes"] = (*peak).into();
            }
        }
        Ok(devices)
    }
}

/// Per logical device, the highest peak of any of the plans.
pub fn predicted_bytes(plans: &[Plan]) -> Vec<u64> {
    let highest =
        |device: usize| plans.iter().map(|plan| plan.peak_bytes()[device]).max().unwrap_or(0);
    (0..plans[0].peak_bytes().len()).map(highest).collect()
}
