//! Finds the physical devices of all ranks, and the memories that they use.

use anyhow::Result;
use baton_torch_ext::c10d::HAS_NCCL;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::machine;
use crate::bad_input;
use crate::session::Ranks;

#[derive(Clone)]
pub struct Hardware {
    /// The devices are in the order of their ranks.
    pub devices: Vec<Device>,
    /// This has the rank of each device, or zeros if there is no NCCL between them.
    pub ranks: Vec<usize>,
    /// This process drives this many of the devices, from index `own_first` on.
    pub own_count: usize,
    pub own_first: usize,
    pub pools: Vec<Pool>,
    /// Each device has an index into `pools` here.
    pub pool_of: Vec<usize>,
}

/// A pool is one GPU's memory, or that of a machine, which all its CPU devices share.
#[derive(Clone, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    /// This many bytes were free before anything was allocated.
    pub free: u64,
    /// CUDA or NCCL takes this many bytes besides.
    pub library_bytes: u64,
    pub is_card: bool,
}

impl Hardware {
    /// Gathers the devices of all ranks. Only the first `most_used` of a replica are asked for their
    /// memory, since asking a GPU takes some.
    pub fn gather(
        ranks: &Ranks,
        own: &[Device],
        replicas: usize,
        most_used: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let gpu =
            |device: &Device| if let Device::Cuda(index) = device { Some(*index) } else { None };
        let all = ranks.gather("the devices", Ok(own.iter().map(gpu).collect::<Vec<_>>()))?;
        let own_first: usize = all[..ranks.rank()].iter().map(Vec::len).sum();
        let of_devices = all
            .iter()
            .enumerate()
            .flat_map(|(rank, own)| vec![if HAS_NCCL { rank } else { 0 }; own.len()]);
        let of_devices = of_devices.collect();
        let devices = all.into_iter().flatten().map(|gpu| gpu.map_or(Device::Cpu, Device::Cuda));
        let devices: Vec<_> = devices.collect();
        let per_replica = Self::per_replica(devices.len(), replicas)?;
        let host_free = machine::free_bytes(Device::Cpu)?;
        let pool = |(index, &device): (usize, &Device)| {
            let free = match device {
                Device::Cuda(_) if (own_first + index) % per_replica >= most_used(per_replica) => 0,
                Device::Cuda(_) => machine::free_bytes(device)?,
                _ => host_free,
            };
            Ok(Pool {
                name: pool_name(ranks, device),
                free,
                library_bytes: 0,
                is_card: device.is_cuda(),
            })
        };
        let own_pools = own.iter().enumerate().map(pool).collect::<Result<Vec<_>>>();
        let (mut pools, mut pool_of) = (Vec::<Pool>::new(), Vec::new());
        for pool in ranks.gather("the free memory", own_pools)?.into_iter().flatten() {
            let known = pools.iter().position(|known| known.name == pool.name);
            pool_of.push(known.unwrap_or(pools.len()));
            pools.extend(known.is_none().then_some(pool));
        }
        Ok(Self { devices, ranks: of_devices, own_count: own.len(), own_first, pools, pool_of })
    }

    /// Describes cards that need not be present, by their free bytes. Each is taken to have a process of
    /// its own, so that a plan also holds with NCCL.
    pub fn of_cards(free: &[u64], library_bytes: u64) -> Self {
        let pool = |(index, &free)| Pool {
            name: format!("GPU {index}"),
            free,
            library_bytes,
            is_card: true,
        };
        Self {
            devices: (0..free.len()).map(Device::Cuda).collect(),
            ranks: (0..free.len()).collect(),
            own_count: free.len(),
            own_first: 0,
            pools: free.iter().enumerate().map(pool).collect(),
            pool_of: (0..free.len()).collect(),
        }
    }

    /// Describes CPU devices of a machine that need not be this one.
    pub fn of_cores(count: usize, free: u64) -> Self {
        Self {
            devices: vec![Device::Cpu; count],
            ranks: vec![0; count],
            own_count: count,
            own_first: 0,
            pools: vec![Pool {
                name: "the machine".to_owned(),
                free,
                library_bytes: 0,
                is_card: false,
            }],
            pool_of: vec![0; count],
        }
    }

    /// Drops all devices but the one with the least free memory.
    pub fn keep_the_smallest(&mut self) {
        self.pools.sort_by_key(|pool| pool.free);
        self.pools.truncate(1);
        self.devices.truncate(1);
        (self.ranks, self.pool_of, self.own_count, self.own_first) = (vec![0], vec![0], 1, 0);
    }

    /// Returns the name of a device's memory.
    pub fn name_of(&self, device: usize) -> &str {
        &self.pools[self.pool_of[device]].name
    }

    /// Returns each replica's number of devices.
    pub fn per_replica(devices: usize, replicas: usize) -> Result<usize> {
        if devices.is_multiple_of(replicas) {
            return Ok(devices / replicas);
        }
        Err(bad_input!(
            "{replicas} replicas cannot share {} equally. Change --replicas or `pipeline.replicas`, \
             --devices or the number of processes",
            crate::text::counted(devices, "device")
        ))
    }

    /// Returns the free bytes of this process's first device.
    pub fn own_free_bytes(&self) -> u64 {
        self.pools[self.pool_of[self.own_first]].free
    }
}

/// Returns a name that is equal for devices that share their memory.
fn pool_name(ranks: &Ranks, device: Device) -> String {
    match (device, ranks.is_alone()) {
        (Device::Cuda(index), true) => format!("GPU {index}"),
        (Device::Cuda(index), false) => format!("GPU {index} of rank {}", ranks.rank()),
        (_, true) => "this machine".to_owned(),
        (_, false) => format!("the machine {}", sysinfo::System::host_name().unwrap_or_default()),
    }
}
