//! Finds the physical devices of all ranks, and the memories that they use.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tch::Device;

use super::machine;
use crate::bad_input;
use crate::session::Ranks;

#[derive(Clone)]
pub struct Hardware {
    /// The devices are in the order of their ranks.
    pub devices: Vec<Device>,
    /// This has the rank of each device.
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
        let of_devices =
            all.iter().enumerate().flat_map(|(rank, own)| vec![rank; own.len()]).collect();
        let devices = all.into_iter().flatten().map(|gpu| gpu.map_or(Device::Cpu, Device::Cuda));
        let devices: Vec<_> = devices.collect();
        if !devices.len().is_multiple_of(replicas) {
            return Err(bad_input!(
                "{replicas} replicas cannot share {} equally. Change --replicas, --devices or the \
                 number of processes",
                crate::text::counted(devices.len(), "device")
            ));
        }
        let per_replica = devices.len() / replicas;
        let host_free = machine::free_bytes(Device::Cpu)?;
        let pool = |(index, &device): (usize, &Device)| {
            let free = match device {
                Device::Cuda(_) if (own_first + index) % per_replica >= most_used(per_replica) => 0,
                Device::Cuda(_) => machine::free_bytes(device)?,
                _ => host_free,
            };
            Ok(Pool { name: pool_name(ranks, device), free })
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
