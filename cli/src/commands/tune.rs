//! `baton tune`: searches for a faster split, and writes it as a config.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use baton_runtime::{Placement, Plan, Split};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use super::{bench, plan};
use crate::Outcome;
use crate::args::PlanArguments;
use crate::config::{Config, remove_key};
use crate::console;
use crate::draft::Draft;
use crate::fault::{OrBadInput, bad_input};
use crate::files::{self, cannot_write};
use crate::setup::{Purpose, Setup, physical_devices, predicted_bytes};

/// How many candidates `--measure` runs, and for how many updates each.
const MEASURED_CANDIDATES: usize = 3;
const MEASURED_UPDATES: usize = 3;
/// A tuned budget is this much above the predicted peak, since another run's plan may differ.
const MARGIN: f64 = 1.1;

struct Candidate {
    /// An index into the setups, one for each micro-batch size.
    size: usize,
    /// Among those of its size, from 0.
    rank: usize,
    split: Split,
    plans: Vec<Plan>,
    seconds: f64,
}

struct Described {
    outcome: Outcome,
    seconds: f64,
}

impl Described {
    fn new(setup: &Setup, plans: &[Plan]) -> Result<Self> {
        Ok(Self { outcome: plan::describe(setup, plans)?, seconds: plans[0].seconds() })
    }
}

pub fn run(
    arguments: &PlanArguments,
    out: &Path,
    measure: bool,
    same_bits: bool,
) -> Result<Outcome> {
    let config = arguments.load()?;
    let purpose = Purpose::Search;
    let kind = "config of this name as `baton tune` writes it";
    crate::outputs::guard_in_place(out, "--out", kind, || is_tuned(out, &config))?;
    // A device or a pipe is written in place.
    let is_replaced = out.symlink_metadata().map_or(true, |file| file.is_file());
    let draft = is_replaced.then(|| Draft::of(out)).transpose().or_bad_input()?;
    if measure {
        physical_devices(&arguments.machine, arguments.machine.threads_or_default(), Purpose::Run)?;
    }
    let outline = config.family.outline(&config, &arguments.tokens)?;
    let bounds_the_inputs = outline.bounds_the_inputs;
    let original = plan::set_up_outline(&config, arguments, purpose, outline)?;
    let before = original.checked_plans().and_then(|plans| Described::new(&original, &plans));

    let (mut setups, mut documents) = (vec![original], vec![config.document.clone()]);
    for document in if same_bits { Vec::new() } else { config.family.recuts(&config) } {
        let recut = Config::from_document(document, &config.file, &[])?;
        match plan::set_up(&recut, arguments, purpose) {
            Ok(setup) => {
                setups.push(setup);
                documents.push(recut.document);
            }
            Err(error) => {
                info!(
                    "A cut into {} micro-batches is left out: {error:#}",
                    recut.pipeline.micro_batches
                )
            }
        }
    }
    let spinner = console::spinner("searching");
    let mut candidates = Vec::new();
    for (size, setup) in setups.iter_mut().enumerate() {
        setup.memory.proportions.clear();
        candidates.extend(best_splits(setup, size)?);
    }
    drop(spinner);
    // Every size was measured at another moment, so the best of each comes before any second best.
    candidates.sort_by(|a, b| a.rank.cmp(&b.rank).then(a.seconds.total_cmp(&b.seconds)));
    candidates.truncate(MEASURED_CANDIDATES);
    if measure {
        for candidate in &mut candidates {
            let (setup, predicted) = (&setups[candidate.size], console::seconds(candidate.seconds));
            setup.memory.check_machine(
                &setup.model,
                &candidate.split,
                &predicted_bytes(&candidate.plans),
            )?;
            let mut pipeline = setup.pipeline(&candidate.split)?;
            candidate.seconds = bench::median_seconds(
                &config,
                &mut pipeline,
                &setup.workloads[0],
                MEASURED_UPDATES,
            )?;
            info!(
                "A split predicted to take {predicted} took {}",
                console::seconds(candidate.seconds)
            );
        }
    }
    let best = candidates.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).ok_or_else(|| {
        bad_input!("no placement that was tried fits. Give more --devices or more --device-memory, or lower `batch_size`")
    })?;

    let is_recut = best.size != 0;
    if is_recut {
        let [before, after] = [0, best.size].map(|size| &setups[size].workloads[0]).map(|work| {
            format!("{} of {}", console::counted(work.micro_batches, "micro-batch"), work.rows)
        });
        warn!(
            "the tuned config cuts an update into {after}, where yours has {before}. The batch is \
             the same, but rounding and dropout differ, and so do the weights. --same-bits keeps yours"
        );
    }
    let mut setup = setups.swap_remove(best.size);
    setup.split = best.split;
    if bounds_the_inputs {
        tighten_proportions(&mut setup, &best.plans)?;
    }
    let document = tuned_document(documents.swap_remove(best.size), &config, arguments, &setup);
    let written = fs::write(draft.as_ref().map_or(out, Draft::path), format!("{document:#}\n"));
    written.with_context(|| cannot_write(out)).or_bad_input()?;
    draft.map_or(Ok(()), Draft::finish)?;
    let after = Described::new(&setup, &setup.plans(&setup.split)?)?;
    let mut outcome = report(before, after, out, measure.then_some(best.seconds));
    outcome.json["same_bits"] = (!is_recut).into();
    Ok(outcome)
}

/// Whether a program wrote the file, as a config of the same name with a placement. It then has no
/// comment or layout to lose.
fn is_tuned(file: &Path, config: &Config) -> bool {
    let text = files::starts_with(file, "{\n").then(|| fs::read_to_string(file).ok()).flatten();
    text.is_some_and(|text| {
        serde_json::from_str::<Value>(&text).is_ok_and(|document| {
            text == format!("{document:#}\n")
                && document.get("name") == config.document.get("name")
                && document[config.pipeline.block]["pipelined_layers"].is_object()
        })
    })
}

fn best_splits(setup: &Setup, size: usize) -> Result<Vec<Candidate>> {
    let work = &setup.workloads[0];
    let budgets = |placement: &Placement| {
        let mut split = setup.split.clone();
        split.placement = placement.clone();
        let allowances = setup.memory.allowances(&setup.model, &split).into_iter().flatten();
        allowances.map(|allowance| allowance.budget()).collect()
    };
    let tuned =
        setup.split.tune(&setup.model, &work.graph, work.micro_batches, work.rows, budgets)?;
    let candidate = |placement| {
        let split = setup.split_with(placement, &setup.memory).ok()?;
        // Validation has to fit too.
        let plans = setup.plans(&split).ok()?;
        Some(Candidate { size, rank: 0, seconds: plans[0].seconds(), split, plans })
    };
    // The config's own may have more logical devices than any that the search tries.
    let own = Some(setup.split.placement.clone()).filter(|own| !tuned.contains(own));
    let mut candidates: Vec<_> =
        tuned.into_iter().filter_map(candidate).take(MEASURED_CANDIDATES).collect();
    candidates.extend(own.and_then(candidate));
    candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(candidates
        .into_iter()
        .enumerate()
        .map(|(rank, candidate)| Candidate { rank, ..candidate })
        .collect())
}

/// Lowers the proportions to what the plans need. A share of the default memory would change with
/// whatever is free, so that gets none, and neither does a split that they would slow down.
fn tighten_proportions(setup: &mut Setup, plans: &[Plan]) -> Result<()> {
    let Some(device_memory) = setup.memory.device_memory else { return Ok(()) };
    let proportion = |needed: u64| {
        (100.0 * MARGIN * needed as f64 / device_memory as f64).ceil().clamp(1.0, 100.0) / 100.0
    };
    let mut memory = setup.memory.clone();
    memory.proportions = predicted_bytes(plans).into_iter().map(proportion).enumerate().collect();
    let split = setup.split_with(setup.split.placement.clone(), &memory)?;
    if setup.plans(&split).is_ok_and(|tight| tight[0].seconds() <= plans[0].seconds()) {
        (setup.memory, setup.split) = (memory, split);
    }
    Ok(())
}

/// In the config's own dialect.
fn tuned_document(
    mut document: Value,
    config: &Config,
    arguments: &PlanArguments,
    setup: &Setup,
) -> Value {
    let block = &mut document[config.pipeline.block];
    let (count_key, other_key, prefix) = match config.pipeline.block {
        "pipeline" => ("num_devices", "num_IPUs", ""),
        _ => ("num_IPUs", "num_devices", "IPU"),
    };
    remove_key(block, other_key);
    block[count_key] = setup.split.placement.device_count().into();
    let group = |(name, devices): (&str, Vec<usize>)| {
        (name.to_owned(), if let [only] = devices[..] { only.into() } else { devices.into() })
    };
    block["pipelined_layers"] = setup
        .split
        .placement
        .groups(&setup.model)
        .into_iter()
        .map(group)
        .collect::<Map<_, _>>()
        .into();
    remove_key(block, "available_memory_proportion");
    for (device, &proportion) in &setup.memory.proportions {
        block["available_memory_proportion"][format!("{prefix}{device}")] = proportion.into();
    }
    if let Some(bytes) = arguments.machine.device_memory {
        block["device_memory"] = if bytes.is_multiple_of(1 << 20) {
            format!("{}MiB", bytes >> 20).into()
        } else {
            bytes.into()
        };
    }
    if let Some((name, _)) = crate::config::SCHEDULES
        .iter()
        .find(|(_, schedule)| Some(*schedule) == arguments.machine.schedule)
    {
        block["schedule"] = (*name).into();
    }
    document
}

fn report(
    before: Result<Described>,
    after: Described,
    out: &Path,
    measured: Option<f64>,
) -> Outcome {
    let speed_up = before.as_ref().ok().map(|before| before.seconds / after.seconds);
    let refused = |error| Outcome { json: Value::Null, text: format!("{error:#}") };
    let (before, after) = (before.map_or_else(refused, |before| before.outcome), after.outcome);
    let mut text =
        format!("Before: {}\n\nAfter: {}\n\nWrote {}", before.text, after.text, out.display());
    text.extend(
        speed_up.map(|factor| format!(", which is predicted to be {factor:.2} times as fast")),
    );
    let json = json!({
        "before": before.json,
        "after": after.json,
        "speed_up": speed_up,
        "measured_update_seconds": measured,
        "out": out.to_string_lossy(),
    });
    Outcome { json, text }
}
