//! Simulates one update of the full FrozenInTime on up to 512 devices, as stages and as replicas, and
//! times the planner on the largest jobs.
//!
//! `cargo run --release --example scaling`

use std::time::Instant;

use baton_runtime::{Placement, Plan, Result, Split};
use baton_stages::frozen_in_time::{self, Config, Negatives};
use tch::Device;

const MICRO_BATCHES: usize = 1024;
const ROWS: usize = 16;

/// The devices are taken to compute this fast, and each to have such a link to the others.
const FLOPS: f64 = 200e12;
const LINK_BYTES_PER_SECOND: f64 = 25e9;
const LATENCY_SECONDS: f64 = 20e-6;
/// The layers' estimates are for 70 GFLOP/s, so the links are slowed down by as much as the devices.
const SLOWDOWN: f64 = FLOPS / 70e9;

fn main() -> Result<()> {
    let mut config = Config::default();
    (config.video.planned_frames, config.negatives) = (2, Negatives::Batch);
    let model = frozen_in_time::model(&config)?;
    let plan = |stages: usize, replicas: usize, micro_batches: usize| {
        let mut split =
            Split::new(Placement::balanced(&model, stages)?, vec![Device::Cpu; stages * replicas]);
        split.replicas = replicas;
        split.transfer_latency = LATENCY_SECONDS * SLOWDOWN;
        split.transfer_bytes_per_second = LINK_BYTES_PER_SECOND / SLOWDOWN;
        Plan::new(&model, &split, frozen_in_time::TRAIN, micro_batches, ROWS)
    };
    let seconds = |stages, replicas| plan(stages, replicas, MICRO_BATCHES).map(|it| it.seconds());
    let alone = seconds(1, 1)?;
    println!("Simulated speed-up over one device\ndevices  1 stage  2 stages  4 stages  8 stages");
    for devices in [8, 16, 32, 64, 128, 256, 512] {
        print!("{devices:7}");
        for stages in [1, 2, 4, 8] {
            print!("{:9.1} ", alone / seconds(stages, devices / stages)?);
        }
        println!();
    }
    println!("\nMeasured time to plan\nreplicas  stages  micro-batches  seconds");
    for (replicas, stages, micro_batches) in
        [(512, 1, 512), (512, 8, 4096), (1, 8, 16_384), (512, 8, 16_384)]
    {
        let start = Instant::now();
        plan(stages, replicas, micro_batches)?;
        println!("{replicas:8}{stages:8}{micro_batches:15}{:9.2}", start.elapsed().as_secs_f64());
    }
    Ok(())
}
