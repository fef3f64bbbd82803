//! `baton bench`: steady throughput on generated tensors and random weights.

use std::time::Instant;

use anyhow::Result;
use baton_runtime::{Batch, Pipeline, Resident};
use bytesize::ByteSize;
use serde_json::json;

use crate::Outcome;
use crate::args::PlanArguments;
use crate::config::Config;
use crate::console::{self, counted, table};
use crate::setup::{self, Example, Purpose, Setup, Workload};

pub fn run(arguments: &PlanArguments, inference: bool, updates: usize) -> Result<Outcome> {
    let config = arguments.load()?;
    let tokens = format!("{:?}", arguments.tokens);
    crate::ranks::join(
        &config,
        &arguments.machine,
        json!({"the command": "bench", "--inference": inference, "--updates": updates, "--caption-tokens": tokens}),
    )?;
    let (outline, machine) =
        (config.family.outline(&config, &arguments.tokens)?, &arguments.machine);
    let mut work = if inference { outline.inference } else { outline.training };
    work.truncate(1);
    let threads = machine.threads_or_default();
    let setup = Setup::new(&config, machine, outline.model, work, threads, Purpose::Run)?;
    tracing::info!("{}: {}", config.name, setup.describe());
    let plans = setup.checked_plans()?;
    let (work, mut pipeline) = (&setup.workloads[0], setup.pipeline(&setup.split)?);
    let seconds = median_seconds(&config, &mut pipeline, work, updates)?;

    let devices = setup.devices(&plans, Some(&pipeline))?;
    let mut rows = vec![["device", "budget", "predicted", "peak"].map(String::from).to_vec()];
    rows.extend(devices.iter().map(|device| {
        let sizes = [device.budget_bytes, device.predicted_bytes, device.peak_bytes.unwrap_or(0)];
        [device.index.to_string()]
            .into_iter()
            .chain(sizes.map(|bytes| ByteSize(bytes).to_string()))
            .collect()
    }));
    let samples = work.samples();
    let text = format!(
        "{}\n{:.2} samples a second: {} for {} (the median of {updates}; predicted {})",
        table(&rows, 4),
        samples as f64 / seconds,
        console::seconds(seconds),
        counted(samples, "sample"),
        console::seconds(plans[0].seconds())
    );
    let shapes = setup.model.parameter_shapes();
    let parameters: i64 = shapes.map(|(_, shape)| shape.iter().product::<i64>()).sum();
    let resident = setup.split.placement.resident(&setup.model, setup.options.compute);
    let held = |device: &Resident| if inference { device.parameter_bytes } else { device.total() };
    let json = json!({
        "samples_per_second": samples as f64 / seconds,
        "update_seconds": seconds,
        "predicted_update_seconds": plans[0].seconds(),
        "updates": updates,
        "parameters": parameters,
        "resident_bytes": resident.iter().map(held).sum::<u64>(),
        "devices": devices,
        "replayed_passes": setup::replayed_passes(&pipeline)?,
    });
    Ok(Outcome { json, text })
}

/// The median time of `timed` updates, or forward runs, that follow one to warm up. CUDA graphs
/// take a second one, in which they are recorded.
pub fn median_seconds(
    config: &Config,
    pipeline: &mut Pipeline,
    work: &Workload,
    timed: usize,
) -> Result<f64> {
    let batches = (0..work.micro_batches).map(|number| (work.generate)(Example::Typical(number)));
    let batches = batches.collect::<Result<Vec<Batch>>>()?;
    let untimed = 1 + usize::from(config.pipeline.cuda_graphs);
    let bar = console::bar("timing", 0, (untimed + timed) as u64);
    let mut ends = Vec::new();
    let mut mark_end = || {
        ends.push(Instant::now());
        bar.inc(1);
    };
    if !work.trains {
        for _ in 0..untimed + timed {
            pipeline.forward(&work.graph, &batches)?;
            mark_end();
        }
    } else {
        let optimizer = config.family.optimizer();
        let mut updates = (0..untimed + timed).map(|_| anyhow::Ok(batches.clone())).peekable();
        while updates.peek().is_some() {
            let call = updates.by_ref().take(config.pipeline.updates_per_call);
            pipeline.train(&work.graph, &optimizer, call, |_| mark_end())?;
        }
    }
    let mut seconds: Vec<f64> =
        ends[untimed - 1..].windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
    seconds.sort_by(f64::total_cmp);
    Ok((seconds[(timed - 1) / 2] + seconds[timed / 2]) / 2.0)
}
