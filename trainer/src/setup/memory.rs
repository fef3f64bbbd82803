//! Decides how much temporary memory each logical device may take.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_runtime::{Model, Split};
use bytesize::ByteSize;
use tch::{Device, Kind};

use super::hardware::{Hardware, Pool};
use super::{Purpose, machine};
use crate::bad_input;
use crate::error::NoRoom;
use crate::job::Job;
use crate::task::Workload;

/// A run plans with this share of the free memory.
const USABLE_SHARE: f64 = 0.8;
/// The loader holds the update that runs, the one that is queued, and at most one more.
const UPDATES_IN_THE_LOADER: u64 = 3;

#[derive(Clone)]
pub struct Memory {
    /// Each logical device has this many bytes. With `None`, it has its resident bytes and an equal
    /// share of what is left.
    pub device_memory: Option<u64>,
    /// Each key is a logical device. One that is absent may take all that is left.
    pub proportions: BTreeMap<usize, f64>,
    /// This is the config key of the proportions.
    pub proportions_key: String,
    /// Inputs take at most this much of the host's memory. No device is charged for them.
    pub loader_bytes: u64,
    compute: Kind,
    /// It is set if there are gradients and optimizer state.
    trains: bool,
    pub hardware: Hardware,
}

/// Describes one logical device's memory.
#[derive(Clone, Copy)]
pub struct Allowance {
    pub memory: u64,
    pub resident: u64,
    pub proportion: f64,
}

impl Allowance {
    /// Returns the bytes for temporary tensors, which are below zero if not even the resident ones fit.
    pub fn budget(self) -> i64 {
        let left = self.memory as i64 - self.resident as i64;
        left.min((self.proportion * self.memory as f64) as i64)
    }
}

impl Memory {
    pub fn new(
        job: &Job,
        hardware: Hardware,
        split: &Split,
        workloads: &[Workload],
        compute: Kind,
        purpose: Purpose,
    ) -> Result<Self> {
        let pipeline = &job.pipeline;
        let proportions_key = format!("{}.available_memory_proportion", pipeline.block);
        let highest = split.placement.device_count() - 1;
        if let Some(device) = pipeline.proportions.keys().find(|&&device| device > highest) {
            let problem =
                format!("it names device {device}, but the devices are numbered 0 to {highest}");
            return Err(job.fault(&proportions_key, problem));
        }
        let free = machine::free_bytes(Device::Cpu)?;
        // A plan makes two example micro-batches, and loads nothing.
        let held = |work: &Workload| match purpose {
            Purpose::Run => UPDATES_IN_THE_LOADER * work.micro_batches as u64,
            Purpose::Plan | Purpose::Search => 2,
        };
        let inputs = workloads.iter().map(|work| held(work).saturating_mul(work.input_bytes));
        let inputs = inputs.max().unwrap_or(0);
        if inputs > free {
            return Err(bad_input!(
                "the inputs that are loaded at once would take {}, and this machine has {} free. Lower `batch_size`, \
                 `gradientAccumulation` or the inference `batches_per_step`",
                ByteSize(inputs),
                ByteSize(free)
            ));
        }
        let update_bytes =
            workloads.iter().map(|work| work.micro_batches as u64 * work.input_bytes).max();
        Ok(Self {
            device_memory: job.session.machine.device_memory.or(pipeline.device_memory),
            proportions: pipeline.proportions.clone(),
            proportions_key,
            loader_bytes: UPDATES_IN_THE_LOADER * update_bytes.unwrap_or(0),
            compute,
            trains: workloads.iter().any(|work| work.trains),
            hardware,
        })
    }

    /// Returns each logical device's allowance. All replicas follow one plan, so the one with the
    /// least memory decides.
    pub fn allowances(&self, model: &Model, split: &Split) -> Result<Vec<Allowance>> {
        let (resident, tenants) = (self.resident(model, split), self.tenants(model, split)?);
        let mut shares = vec![u64::MAX; resident.len()];
        for (pool, tenants) in self.pools(model, split)?.into_iter().zip(tenants) {
            let usable = (USABLE_SHARE * pool.free as f64) as u64;
            let left =
                usable.saturating_sub(tenants.iter().map(|&logical| resident[logical]).sum());
            for &logical in &tenants {
                shares[logical] = shares[logical].min(left / tenants.len() as u64);
            }
        }
        let allowance = |logical: usize| Allowance {
            memory: self.device_memory.unwrap_or(resident[logical] + shares[logical]),
            resident: resident[logical],
            proportion: self.proportions.get(&logical).copied().unwrap_or(1.0),
        };
        Ok((0..resident.len()).map(allowance).collect())
    }

    pub fn budgets(&self, model: &Model, split: &Split) -> Result<Vec<u64>> {
        let allowances = self.allowances(model, split)?;
        Ok(allowances.into_iter().map(|one| one.budget().max(0) as u64).collect())
    }

    /// Refuses a split whose resident and `temporary` bytes are more than a machine or GPU has free.
    pub fn check_machine(&self, model: &Model, split: &Split, temporary: &[u64]) -> Result<()> {
        let (resident, tenants) = (self.resident(model, split), self.tenants(model, split)?);
        let pools = self.pools(model, split)?.into_iter().zip(&self.hardware.pools);
        for ((Pool { name, free }, whole), tenants) in pools.zip(tenants) {
            let here = |bytes: &[u64]| {
                tenants.iter().filter_map(|&logical| bytes.get(logical)).sum::<u64>()
            };
            let (resident, temporary) = (here(&resident), here(temporary));
            if resident + temporary > free {
                let beside = match ByteSize(whole.free - free) {
                    ByteSize(0) => String::new(),
                    size => format!(" beside the {size} that NCCL is taken to need"),
                };
                let (free, resident) = (ByteSize(free), ByteSize(resident));
                let more = match ByteSize(temporary) {
                    ByteSize(0) => ". Use more devices or a smaller model".to_owned(),
                    size => format!(", and the plan {size} more. Lower --device-memory"),
                };
                return Err(NoRoom(format!(
                    "{name} has {free} free{beside}, but parameters, gradients and optimizer state take {resident}{more}"
                )).into());
            }
        }
        Ok(())
    }

    /// Returns the pools, less what NCCL takes of them at their first transfers.
    fn pools(&self, model: &Model, split: &Split) -> Result<Vec<Pool>> {
        let Hardware { pools, pool_of, ranks, .. } = &self.hardware;
        let mut pools = pools.clone();
        for (&pool, bytes) in pool_of.iter().zip(split.transport_bytes(model, ranks)?) {
            pools[pool].free = pools[pool].free.saturating_sub(bytes);
        }
        Ok(pools)
    }

    fn resident(&self, model: &Model, split: &Split) -> Vec<u64> {
        let devices = split.resident(model, self.compute).into_iter();
        devices.map(|it| if self.trains { it.total() } else { it.parameter_bytes }).collect()
    }

    /// Lists the logical devices that use each pool, once for each replica in which they do.
    fn tenants(&self, model: &Model, split: &Split) -> Result<Vec<Vec<usize>>> {
        let (folding, mut tenants) =
            (split.folding(model)?, vec![Vec::new(); self.hardware.pools.len()]);
        for pools in self.hardware.pool_of.chunks(split.devices.len() / split.replicas) {
            for (logical, &physical) in folding.iter().enumerate() {
                tenants[pools[physical]].push(logical);
            }
        }
        Ok(tenants)
    }
}
