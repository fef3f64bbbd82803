//! `baton budget` turns a throughput into the device-hours of a set of runs.

use std::path::Path;

use anyhow::{Context, Result};
use baton_trainer::run_folder::History;
use baton_trainer::setup::{Origin, Purpose, Setup};
use baton_trainer::text::{table, time_span};
use baton_trainer::{Devices, JobLoader, Machine, Outcome, Use, bad_input, run_folder};
use serde_json::json;
use tracing::info;

use crate::args::BudgetArguments;

/// Holds what a config or a run says about one run.
struct Known {
    samples: f64,
    throughput: f64,
    devices: Option<usize>,
    /// The throughput was planned with costs of this origin.
    origin: Option<Origin>,
}

pub fn run(loader: &JobLoader, arguments: BudgetArguments) -> Result<Outcome> {
    let BudgetArguments { configurations, seeds, price, .. } = arguments;
    let known = match &arguments.source {
        Some(folder) if baton_trainer::files::is_folder(folder)? => Some(of_run(folder)?),
        Some(file) => Some(of_config(loader, file, &arguments)?),
        None => None,
    };
    let origin = known.as_ref().and_then(|known| known.origin.clone());
    let Machine { gpu, gpu_memory, costs, .. } = &loader.session.machine;
    if origin.is_none() && (gpu.is_some() || costs.is_some() || !gpu_memory.is_empty()) {
        return Err(bad_input!(
            "--gpu, --gpu-memory and --costs are for planning a config's throughput. Give a config and no --throughput, or leave them out"
        ));
    }
    let needed = |flag: &str| bad_input!("give {flag}, or a config or a run to take it from");
    let samples = arguments.samples.or(known.as_ref().map(|known| known.samples));
    let samples = samples.ok_or_else(|| needed("--samples"))?;
    let (mut throughputs, mut shares) = (arguments.throughput, arguments.device_share);
    if throughputs.is_empty() {
        throughputs.push(known.as_ref().ok_or_else(|| needed("--throughput"))?.throughput);
    }
    if shares.is_empty() {
        let given = loader.session.machine.devices.as_ref().map(Devices::count);
        shares.push(known.and_then(|known| known.devices).or(given).unwrap_or(1) as f64);
    }
    let count = throughputs.len().max(shares.len());
    if [&throughputs, &shares].iter().any(|list| list.len() != 1 && list.len() != count) {
        return Err(bad_input!(
            "give one --throughput for each --device-share, or one for them all"
        ));
    }

    let mut rows =
        vec![["device share", "samples/s", "one run", "device-hours"].map(String::from).to_vec()];
    rows[0].extend(price.map(|_| "cost".to_owned()));
    let mut entries = Vec::new();
    for (&share, &throughput) in shares.iter().cycle().zip(throughputs.iter().cycle()).take(count) {
        let run_hours = samples / (throughput * 3600.0);
        let device_hours =
            configurations * f64::from(seeds) * share * samples / (throughput * 3600.0);
        let cost = price.map(|price| price * device_hours);
        let mut row = vec![
            share.to_string(),
            format!("{throughput:.1}"),
            time_span(3600.0 * run_hours),
            format!("{device_hours:.2}"),
        ];
        row.extend(cost.map(|cost| format!("{cost:.2}")));
        rows.push(row);
        entries.push(json!({
            "device_share": share,
            "throughput": throughput,
            "run_hours": run_hours,
            "device_hours": device_hours,
            "cost": cost,
        }));
    }
    let mut json = entries[0].clone();
    (json["samples"], json["shares"]) = (samples.into(), entries.into());
    let title = format!("{configurations} configurations x {seeds} seeds x {samples} samples");
    let mut text = format!("{title}\n{}", table(&rows, 5));
    if let Some(origin) = origin {
        (json["costs"], text) = (origin.word().into(), format!("{text}\n{origin}"));
    }
    Ok(Outcome { json, text })
}

/// Returns the samples that the run has trained on, and its mean speed.
fn of_run(folder: &Path) -> Result<Known> {
    let path = folder.join(run_folder::METRICS);
    let History { samples, seconds, .. } = History::read(&path)?;
    if samples == 0.0 {
        return Err(bad_input!("{} has no update yet", path.display()));
    }
    let devices = run_folder::newest_state(folder)?.map(|state| state.physical_devices);
    Ok(Known { samples, throughput: samples / seconds, devices, origin: None })
}

/// Returns the samples of all epochs, and the speed that `plan` predicts. Only what is not given is
/// worked out.
fn of_config(loader: &JobLoader, file: &Path, arguments: &BudgetArguments) -> Result<Known> {
    let job = loader.load(file)?;
    let model = baton_recipes::model_of(&job.document).context("the job has no model")?;
    let of_phases = match arguments.samples {
        Some(samples) => vec![samples],
        None => (model.run_samples)(&job)?,
    };
    let samples: f64 = of_phases.iter().sum();
    let has_devices =
        !arguments.device_share.is_empty() || loader.session.machine.devices.is_some();
    if let (Some(&throughput), true) = (arguments.throughput.first(), has_devices) {
        return Ok(Known { samples, throughput, devices: None, origin: None });
    }
    let mut setup = Setup::of_spec(&job, job.open(Use::Plan)?.spec()?, Purpose::Plan)?;
    let plans = setup.checked_plans()?;
    info!("What is not given is taken from the plan for {}", setup.describe());
    let speed = |phase: usize| setup.workloads[phase].samples() as f64 / plans[phase].seconds();
    // The speeds are relative to the first phase, so that a run of one has exactly its plan's figure.
    let slowdown = |(phase, own): (usize, &f64)| own / samples * (speed(0) / speed(phase));
    let throughput = speed(0) / of_phases.iter().enumerate().map(slowdown).sum::<f64>();
    let origin = Some(setup.origin.clone()).filter(|_| arguments.throughput.is_empty());
    if origin.is_some() {
        setup.warn_of_limits(&plans, true)?;
    }
    Ok(Known { samples, throughput, devices: Some(plans[0].idle_shares().len()), origin })
}
