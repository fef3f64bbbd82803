//! Decides how much temporary memory each logical device may take.

use std::collections::BTreeMap;

use anyhow::Result;
use baton_runtime::{Model, Split};
use bytesize::ByteSize;
use serde::Serialize;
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
    /// Each logical device has this many bytes. With `None`, it has its resident bytes and a share of
    /// what is left.
    pub device_memory: Option<u64>,
    /// The shares follow these needs of the logical devices. Without any, they are equal.
    pub needs: Option<Vec<Need>>,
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

/// These are the temporary bytes of a logical device in the leanest plan, and in the fastest.
#[derive(Clone, Copy, Default)]
pub struct Need {
    pub least: u64,
    pub most: u64,
}

/// Holds what one physical device takes in all, in one replica.
#[derive(Clone, Serialize)]
pub struct DeviceTotal {
    pub index: usize,
    pub parameter_bytes: u64,
    pub optimizer_bytes: u64,
    pub temporary_bytes: u64,
    pub total_bytes: u64,
    /// On a card this is less than its memory, by what CUDA, NCCL and the allocator's cache may take.
    pub limit_bytes: u64,
    /// CUDA and NCCL are taken to need this much besides. Where the free memory was measured, it is NCCL alone.
    pub library_bytes: u64,
}

impl DeviceTotal {
    /// Formats the fields in their order.
    pub fn cells(&self) -> Vec<String> {
        let sizes = [
            self.parameter_bytes,
            self.optimizer_bytes,
            self.temporary_bytes,
            self.total_bytes,
            self.limit_bytes,
            self.library_bytes,
        ];
        [self.index.to_string()]
            .into_iter()
            .chain(sizes.map(|bytes| ByteSize(bytes).to_string()))
            .collect()
    }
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
            needs: None,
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
        let mut shares = vec![i64::MAX; resident.len()];
        for (pool, tenants) in self.pools(model, split)?.into_iter().zip(tenants) {
            let held: u64 = tenants.iter().map(|&logical| resident[logical]).sum();
            let need = |&logical: &usize| {
                let Need { least, most } =
                    self.needs.as_ref().map_or(Need::default(), |all| all[logical]);
                // A proportion gives only that much of the device's whole memory.
                let share = |bytes: u64| match self.proportions.get(&logical) {
                    Some(part) => (((bytes + 1) as f64 / part).min(1e15).ceil() as u64)
                        .saturating_sub(resident[logical])
                        .max(bytes),
                    None => bytes,
                };
                if self.needs.is_some() {
                    Need { least: share(least), most: share(most) }
                } else {
                    Need::default()
                }
            };
            let left = usable(&pool) as i64 - held as i64;
            for (&logical, share) in
                tenants.iter().zip(share_out(left, &Vec::from_iter(tenants.iter().map(need))))
            {
                shares[logical] = shares[logical].min(share);
            }
        }
        let allowance = |logical: usize| Allowance {
            memory: self
                .device_memory
                .unwrap_or(resident[logical].saturating_add_signed(shares[logical])),
            resident: resident[logical],
            proportion: self.proportions.get(&logical).copied().unwrap_or(1.0),
        };
        Ok((0..resident.len()).map(allowance).collect())
    }

    pub fn budgets(&self, model: &Model, split: &Split) -> Result<Vec<u64>> {
        let allowances = self.allowances(model, split)?;
        Ok(allowances.into_iter().map(|one| one.budget().max(0) as u64).collect())
    }

    /// Returns whether logical devices share a pool, in parts that the config does not fix.
    pub fn is_shared(&self, model: &Model, split: &Split) -> Result<bool> {
        let is_mixed = |tenants: &Vec<usize>| tenants.iter().any(|&logical| logical != tenants[0]);
        Ok(self.device_memory.is_none() && self.tenants(model, split)?.iter().any(is_mixed))
    }

    pub fn is_on_cards(&self) -> bool {
        self.hardware.pools[0].is_card
    }

    /// Adds up each physical device that has a logical one. Those take these `temporary` bytes.
    pub fn totals(
        &self,
        model: &Model,
        split: &Split,
        temporary: &[u64],
    ) -> Result<Vec<DeviceTotal>> {
        let (folding, pools) = (split.folding(model)?, self.pools(model, split)?);
        let (resident, allowances) =
            (split.resident(model, self.compute), self.allowances(model, split)?);
        let total = |(index, &pool): (usize, &usize)| {
            let physical = index % (split.devices.len() / split.replicas);
            let here = Vec::from_iter((0..folding.len()).filter(|&it| folding[it] == physical));
            let sum = |bytes: &dyn Fn(usize) -> u64| here.iter().map(|&it| bytes(it)).sum::<u64>();
            let (parameter_bytes, temporary_bytes) =
                (sum(&|it| resident[it].parameter_bytes), sum(&|it| temporary[it]));
            let held = sum(&|it| allowances[it].resident);
            let limit_bytes = match (&pools[pool], self.device_memory) {
                (Pool { is_card: false, .. }, _) => sum(&|it| allowances[it].memory),
                (card, Some(_)) => card.free,
                (card, None) => usable(card),
            };
            let (optimizer_bytes, total_bytes) = (held - parameter_bytes, held + temporary_bytes);
            let total = DeviceTotal {
                index,
                parameter_bytes,
                optimizer_bytes,
                temporary_bytes,
                total_bytes,
                limit_bytes,
                library_bytes: pools[pool].library_bytes,
            };
            (!here.is_empty()).then_some(total)
        };
        Ok(self.hardware.pool_of.iter().enumerate().filter_map(total).collect())
    }

    /// Refuses a split whose resident and `temporary` bytes are more than a machine or GPU has free.
    pub fn check_machine(&self, model: &Model, split: &Split, temporary: &[u64]) -> Result<()> {
        let (resident, tenants) = (self.resident(model, split), self.tenants(model, split)?);
        let pools = self.pools(model, split)?.into_iter().zip(&self.hardware.pools);
        for ((Pool { name, free, .. }, whole), tenants) in pools.zip(tenants) {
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
                    size => format!(
                        ", and the plan {size} more. Lower --device-memory, or leave it out"
                    ),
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
            pools[pool].library_bytes += bytes;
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

fn usable(pool: &Pool) -> u64 {
    (USABLE_SHARE * pool.free as f64) as u64
}

/// Shares out bytes, which may be below zero. All get the same fraction of the way from their least need
/// to their most, and equal parts of whatever is over or lacking.
fn share_out(bytes: i64, needs: &[Need]) -> Vec<i64> {
    let least: i64 = needs.iter().map(|need| need.least as i64).sum();
    let wish = |need: &Need| i128::from(need.most.saturating_sub(need.least));
    let wishes: i128 = needs.iter().map(wish).sum();
    let granted = i128::from(bytes - least).clamp(0, wishes);
    let rest = (bytes - least - granted as i64).div_euclid(needs.len().max(1) as i64);
    let share =
        |need: &Need| need.least as i64 + (wish(need) * granted / wishes.max(1)) as i64 + rest;
    needs.iter().map(share).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gets_its_least_need_first_and_none_more_than_its_most_while_another_lacks() {
        let needs = [(10, 10), (30, 130), (20, 320)].map(|(least, most)| Need { least, most });
        assert_eq!(share_out(60, &needs), [10, 30, 20]);
        assert_eq!(share_out(160, &needs), [10, 55, 95]);
        assert_eq!(share_out(490, &needs), [20, 140, 330]);
        assert_eq!(share_out(30, &needs), [0, 20, 10]);
        assert_eq!(share_out(10, &[Need::default(); 2]), [5, 5]);
    }
}
