//! `baton plan`: what a split would take, with no dataset and no weights.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use anyhow::Result;
use baton_runtime::{Plan, Span};
use bytesize::ByteSize;
use serde_json::{Value, json};

use crate::args::PlanArguments;
use crate::config::{Config, Outline};
use crate::console::{self, counted, percent, table};
use crate::setup::{Purpose, Setup, predicted_bytes};
use crate::timetable::TEXT_COLUMNS;
use crate::{Outcome, report};

pub fn run(arguments: &PlanArguments, html: Option<&Path>) -> Result<Outcome> {
    let config = arguments.load()?;
    html.map_or(Ok(()), |file| report::check_target(file, "--html"))?;
    let setup = set_up(&config, arguments, Purpose::Plan)?;
    let plans = setup.checked_plans()?;
    let mut outcome = describe(&setup, &plans)?;
    outcome.text = format!("{}: {}", console::printable(&config.name), outcome.text);
    if let Some(file) = html {
        report::write_plan(file, &config.name, &setup.view(&plans)?)?;
        outcome.text += &format!("\nWrote {}", file.display());
    }
    Ok(outcome)
}

/// What `train` would set up, but for the dataset's own sizes.
pub fn set_up(config: &Config, arguments: &PlanArguments, purpose: Purpose) -> Result<Setup> {
    set_up_outline(config, arguments, purpose, config.family.outline(config, &arguments.tokens)?)
}

pub fn set_up_outline(
    config: &Config,
    PlanArguments { machine, .. }: &PlanArguments,
    purpose: Purpose,
    Outline { model, training: mut workloads, inference, validates, .. }: Outline,
) -> Result<Setup> {
    workloads.extend(inference.into_iter().filter(|_| validates));
    Setup::new(config, machine, model, workloads, machine.threads_or_default(), purpose)
}

pub fn describe(setup: &Setup, plans: &[Plan]) -> Result<Outcome> {
    let (plan, work) = (&plans[0], &setup.workloads[0]);
    let (timeline, idle_shares) = (plan.timeline(&setup.model), plan.idle_shares());
    let mut devices =
        Vec::from_iter(setup.devices(plans, None)?.iter().map(|device| json!(device)));
    let mut rows = vec![
        [
            "device",
            "on",
            "parameters",
            "optimizer",
            "budget",
            "predicted",
            "busy",
            "idle",
            "layers",
            "recomputed",
        ]
        .map(String::from)
        .to_vec(),
    ];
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
            (0..devices.len())
                .filter(|&layer| devices[layer] == index)
                .map(move |layer| (*group, layer))
        });
        let layers: Vec<Layer> = here.collect();
        let spans: Vec<&Span> = layers
            .iter()
            .filter_map(|layer| spans_of_layers.get(&label(layer)))
            .flatten()
            .copied()
            .collect();
        let twice = spans.iter().filter(|span| matches!(span.action, "recompute" | "replay"));
        let twice: BTreeSet<_> = twice.filter_map(|span| span.layer.clone()).collect();
        let recomputed: Vec<Layer> =
            layers.iter().copied().filter(|layer| twice.contains(&label(layer))).collect();
        let busy =
            spans.iter().map(|span| span.duration).sum::<std::time::Duration>().as_secs_f64()
                / (plan.seconds() * setup.split.replicas as f64);
        let idle = idle_shares[folding[index]];

        device["layers"] = layers.iter().map(label).collect();
        device["recomputed_layers"] = recomputed.iter().map(label).collect();
        device["parameter_bytes"] = resident[index].parameter_bytes.into();
        device["optimizer_bytes"] = resident[index].optimizer_bytes.into();
        (device["busy_share"], device["idle_share"]) = (busy.into(), idle.into());
        let mut row = vec![index.to_string(), folding[index].to_string()];
        let sizes = [
            resident[index].parameter_bytes,
            resident[index].optimizer_bytes,
            budgets[index],
            predicted[index],
        ];
        row.extend(sizes.map(|bytes| ByteSize(bytes).to_string()));
        row.extend([
            percent(busy),
            percent(idle),
            runs(&layers, &groups),
            runs(&recomputed, &groups),
        ]);
        rows.push(row);
    }
    let samples = work.samples();
    let idle_share = idle_shares.iter().sum::<f64>() / idle_shares.len() as f64;
    let text = format!(
        "{}\n\n{}\n\n{}\n\nAn update of {} takes {}: {:.1} samples a second, with the devices idle for {} of the time.\n\
         The loader holds up to {} of inputs besides.",
        setup.describe(),
        table(&rows, 8),
        setup.timetable(plan, TEXT_COLUMNS),
        counted(samples, "sample"),
        console::seconds(plan.seconds()),
        samples as f64 / plan.seconds(),
        percent(idle_share),
        ByteSize(setup.memory.loader_bytes)
    );
    let json = json!({
        "devices": Value::from(devices),
        "update_seconds": plan.seconds(),
        "samples_per_second": samples as f64 / plan.seconds(),
        "idle_share": idle_share,
        "recomputed_share": plan.recomputed_share(),
        "loader_bytes": setup.memory.loader_bytes,
    });
    Ok(Outcome { json, text })
}

/// A group, and an index in it.
type Layer<'a> = (&'a str, usize);

fn label((group, index): &Layer) -> String {
    format!("{group}[{index}]")
}

/// `txt_transformer[3-5] txt_proj`.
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
