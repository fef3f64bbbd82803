//! Measures steady throughput on generated tensors and random weights.

use std::num::NonZeroU16;
use std::time::Instant;

use anyhow::{Context, Result};
use baton_runtime::{Batch, Optimizer, Pipeline, Resident};
use bytesize::ByteSize;
use serde_json::json;

use crate::job::{Job, Use};
use crate::session::Outcome;
use crate::setup::{Purpose, Setup};
use crate::task::{Example, Workload};
use crate::text::{counted, table};
use crate::{setup, text};

/// Times this many `updates` of a job's first phase, or as many forward runs with `inference`.
pub fn bench(job: &Job, inference: bool, updates: NonZeroU16) -> Result<Outcome> {
    let (tokens, updates) = (format!("{:?}", job.usual_tokens), usize::from(updates.get()));
    job.join_ranks(json!({"the command": "bench", "--inference": inference, "--updates": updates, "--caption-tokens": tokens}))?;
    let spec = job.open(Use::Plan)?.spec()?;
    let phase = spec.phases.first().filter(|_| !inference);
    let work = if inference { spec.inference.first() } else { phase.map(|phase| &phase.update) };
    let work = work.context("the task describes no such work")?.clone();
    let mut setup = Setup::new(job, spec.model, vec![work], None, Purpose::Run)?;
    tracing::info!("{}: {}", job.name, setup.describe());
    let plans = setup.checked_plans()?;
    let (work, mut pipeline) = (&setup.workloads[0], setup.pipeline(&setup.split)?);
    let seconds = median_seconds(job, &mut pipeline, work, phase.map(|it| &it.optimizer), updates)?;

    let devices = setup.devices(&plans, Some(&pipeline))?;
    let mut rows = vec![["device", "budget", "predicted", "peak"].map(String::from).to_vec()];
    for device in &devices {
        let sizes = [device.budget_bytes, device.predicted_bytes, device.peak_bytes.unwrap_or(0)];
        let mut row = vec![device.index.to_string()];
        row.extend(sizes.map(|bytes| ByteSize(bytes).to_string()));
        rows.push(row);
    }
    // Every generated micro-batch is full.
    let samples = work.micro_batches * work.rows;
    let text = format!(
        "{}\n{:.2} samples a second: {} for {} (the median of {updates}; predicted {})",
        table(&rows, 4),
        samples as f64 / seconds,
        text::seconds(seconds),
        counted(samples, "sample"),
        text::seconds(plans[0].seconds())
    );
    let resident = setup.split.placement.resident(&setup.model, setup.options.compute);
    let held = |device: &Resident| if inference { device.parameter_bytes } else { device.total() };
    let json = json!({
        "samples_per_second": samples as f64 / seconds,
        "update_seconds": seconds,
        "predicted_update_seconds": plans[0].seconds(),
        "updates": updates,
        "parameters": setup.parameters(),
        "resident_bytes": resident.iter().map(held).sum::<u64>(),
        "devices": devices,
        "replayed_passes": setup::replayed_passes(&job.session.ranks, &pipeline)?,
    });
    Ok(Outcome { json, text })
}

/// Returns the median time of `timed` updates, or forward runs, that follow one to warm up. CUDA
/// graphs take a second one, in which they are recorded.
pub fn median_seconds(
    job: &Job,
    pipeline: &mut Pipeline,
    work: &Workload,
    optimizer: Option<&Optimizer>,
    timed: usize,
) -> Result<f64> {
    let batches = (0..work.micro_batches).map(|number| (work.generate)(Example::Typical(number)));
    let batches = batches.collect::<Result<Vec<Batch>>>()?;
    let untimed = 1 + usize::from(job.pipeline.cuda_graphs);
    let bar = job.session.bar("timing", 0, (untimed + timed) as u64);
    let mut ends = Vec::new();
    let mut mark_end = || {
        ends.push(Instant::now());
        bar.inc(1);
    };
    if let Some(optimizer) = optimizer {
        let mut updates = (0..untimed + timed).map(|_| anyhow::Ok(batches.clone())).peekable();
        while updates.peek().is_some() {
            let call = updates.by_ref().take(job.pipeline.updates_per_call);
            pipeline.train(&work.graph, optimizer, call, |_| mark_end())?;
        }
    } else {
        for _ in 0..untimed + timed {
            pipeline.forward(&work.graph, &batches)?;
            mark_end();
        }
    }
    let mut seconds: Vec<f64> =
        ends[untimed - 1..].windows(2).map(|pair| (pair[1] - pair[0]).as_secs_f64()).collect();
    seconds.sort_by(f64::total_cmp);
    Ok((seconds[(timed - 1) / 2] + seconds[timed / 2]) / 2.0)
}
