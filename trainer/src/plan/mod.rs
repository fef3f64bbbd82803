//! Shows what a split would take, with no dataset and no weights.

mod curve;

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;
use baton_runtime::{Plan, Span};
use bytesize::ByteSize;
use serde_json::{Value, json};
use tracing::info;

use crate::job::Job;
use crate::report::{self, PlanView};
use crate::session::Outcome;
use crate::setup::{CostsFile, DeviceTotal, Purpose, Setup, Size, predicted_bytes};
use crate::text::{self, counted, percent, table};
use crate::timetable::{TEXT_COLUMNS, Timetable};

/// Names the files that [`plan`] writes.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct PlanOptions {
    /// This page draws the plan.
    pub html: Option<PathBuf>,
    /// This file gets the costs that were measured, for [`Machine::costs`](crate::Machine::costs). It is
    /// written even if the plan does not fit.
    pub save_costs: Option<PathBuf>,
}

/// Shows a job's memory, speed and timetable, with no dataset and no weights.
pub fn plan(job: &Job, PlanOptions { html, save_costs }: &PlanOptions) -> Result<Outcome> {
    html.iter().try_for_each(|file| report::check_target(file, "--html"))?;
    save_costs.iter().try_for_each(|file| CostsFile::check_target(file))?;
    let size = Size::of(job, Purpose::Plan)?;
    if let Some(path) = save_costs {
        // With these, `tune` can compare sizes of micro-batch.
        let mut file = CostsFile::of(job, &size.setup)?;
        size.neighbours(job, &[])?
            .into_iter()
            .for_each(|other| file.costs.merge(other.setup.split.costs));
        file.write(path)?;
        info!("Wrote {}", path.display());
    }
    let mut setup = size.setup;
    let plans = setup.checked_plans()?;
    setup.warn_of_limits(&plans, false)?;
    let (mut outcome, curve) = (describe(&setup, &plans)?, curve::points(&setup)?);
    outcome.text = format!("{}: {}", text::printable(&job.name), outcome.text);
    outcome.text.extend((curve.len() > 1).then(|| format!("\n\n{}", curve::text(&setup, &curve))));
    outcome.json["memory_curve"] = json!(curve);
    if let Some(file) = html {
        let view = PlanView {
            name: &job.name,
            origin: &setup.origin,
            totals: &setup.totals(&plans)?,
            curve: &curve,
        };
        report::write_plan(file, &view, &setup.view(&plans)?)?;
        outcome.text += &format!("\nWrote {}", file.display());
    }
    Ok(outcome)
}

/// Returns the share of an update in which the devices are idle, on average.
pub fn idle_share(plan: &Plan) -> f64 {
    let shares = plan.idle_shares();
    shares.iter().sum::<f64>() / shares.len() as f64
}

/// Shows a setup's plans.
pub fn describe(setup: &Setup, plans: &[Plan]) -> Result<Outcome> {
    let (plan, work) = (&plans[0], &setup.workloads[0]);
    let (timeline, idle_shares) = (plan.timeline(&setup.model), plan.idle_shares());
    let mut devices =
        Vec::from_iter(setup.devices(plans, None)?.iter().map(|device| json!(device)));
    let heads = "device on parameters optimizer budget predicted busy idle layers recomputed";
    let mut rows = vec![Vec::from_iter(heads.split(' ').map(String::from))];
    let groups = setup.split.placement.groups(&setup.model);
    let resident = setup.split.resident(&setup.model, setup.options.compute);
    let (folding, predicted) = (setup.split.folding(&setup.model)?, predicted_bytes(plans));
    let budgets = setup.memory.budgets(&setup.model, &setup.split)?;
    let mut spans_of_layers: HashMap<&String, Vec<&Span>> = HashMap::new();
    for (layer, span) in timeline.iter().filter_map(|span| Some((span.layer.as_ref()?, span))) {
        spans_of_layers.entry(layer).or_default().push(span);
    }
    for (index, device) in devices.iter_mut().enumerate() {
        let here = groups.iter().flat_map(|(group, devices)| {
            let own = (0..devices.len()).filter(|&layer| devices[layer] == index);
            own.map(move |layer| (*group, layer))
        });
        let layers: Vec<Layer> = here.collect();
        let spans = layers.iter().filter_map(|layer| spans_of_layers.get(&label(layer)));
        let spans: Vec<&Span> = spans.flatten().copied().collect();
        let runs_twice = |layer: &Layer| {
            let mut spans = spans_of_layers.get(&label(layer)).into_iter().flatten();
            spans.any(|span| matches!(span.action, "recompute" | "replay"))
        };
        let recomputed: Vec<Layer> = layers.iter().copied().filter(runs_twice).collect();
        let busy_time: std::time::Duration = spans.iter().map(|span| span.duration).sum();
        let busy = busy_time.as_secs_f64() / (plan.seconds() * setup.split.replicas as f64);
        let idle = idle_shares[folding[index]];

        device["layers"] = layers.iter().map(label).collect();
        device["recomputed_layers"] = recomputed.iter().map(label).collect();
        device["parameter_bytes"] = resident[index].parameter_bytes.into();
        device["optimizer_bytes"] = resident[index].optimizer_bytes.into();
        (device["busy_share"], device["idle_share"]) = (busy.into(), idle.into());
        let mut row = vec![index.to_string(), folding[index].to_string()];
        let held = &resident[index];
        let sizes = [held.parameter_bytes, held.optimizer_bytes, budgets[index], predicted[index]];
        row.extend(sizes.map(|bytes| ByteSize(bytes).to_string()));
        row.extend([percent(busy), percent(idle)]);
        row.extend([runs(&layers, &groups), runs(&recomputed, &groups)]);
        rows.push(row);
    }
    let (samples, idle_share, totals) = (work.samples(), idle_share(plan), setup.totals(plans)?);
    let heads =
        ["physical", "parameters", "optimizer", "temporary", "total", "limit", "CUDA, NCCL"]
            .map(String::from);
    let total_rows =
        Vec::from_iter([heads.to_vec()].into_iter().chain(totals.iter().map(DeviceTotal::cells)));
    let text = format!(
        "{}\n{}\n\n{}\n\n{}\n\n{}\n\nAn update of {} takes {}: {:.1} samples a second, with the devices idle for {} of the time.\n\
         The loader holds up to {} of inputs besides.",
        setup.describe(),
        setup.origin,
        table(&rows, 8),
        table(&total_rows, heads.len()),
        Timetable::of_plan(plan, &timeline, TEXT_COLUMNS),
        counted(samples, "sample"),
        text::seconds(plan.seconds()),
        samples as f64 / plan.seconds(),
        percent(idle_share),
        ByteSize(setup.memory.loader_bytes)
    );
    let json = json!({
        "devices": Value::from(devices),
        "physical_devices": totals,
        "replicas": setup.split.replicas,
        "micro_batch": work.rows,
        "costs": setup.origin.word(),
        "update_seconds": plan.seconds(),
        "samples_per_second": samples as f64 / plan.seconds(),
        "idle_share": idle_share,
        "recomputed_share": plan.recomputed_share(),
        "loader_bytes": setup.memory.loader_bytes,
    });
    Ok(Outcome { json, text })
}

/// A layer is known by its group and its index in that group.
type Layer<'a> = (&'a str, usize);

fn label((group, index): &Layer) -> String {
    format!("{group}[{index}]")
}

/// Names the layers by their consecutive runs, as in `blocks[3-5] head`.
fn runs(layers: &[Layer], groups: &[(&str, Vec<usize>)]) -> String {
    let name = |run: &[Layer]| {
        let ((group, first), (_, last)) = (run[0], run[run.len() - 1]);
        match groups.iter().any(|(name, devices)| *name == group && devices.len() == run.len()) {
            true => group.to_owned(),
            false if first == last => format!("{group}[{first}]"),
            false => format!("{group}[{first}-{last}]"),
        }
    };
    layers.chunk_by(|a, b| a.0 == b.0 && a.1 + 1 == b.1).map(name).collect::<Vec<_>>().join(" ")
}
