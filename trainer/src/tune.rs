//! Searches for a faster split, and writes it as a config.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::storage::drafts::Draft;
use baton_runtime::{Placement, Plan, Split};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use crate::config::remove_key;
use crate::error::OrBadInput;
use crate::files::{self, cannot_write};
use crate::job::{Job, Use};
use crate::session::Outcome;
use crate::setup::{Purpose, Setup, devices_for_a_run, predicted_bytes};
use crate::{bad_input, bench, plan, text};

/// `--measure` runs this many candidates, each for [`MEASURED_UPDATES`] timed updates.
const MEASURED_CANDIDATES: usize = 3;
const MEASURED_UPDATES: usize = 3;
/// A tuned budget is this much above the predicted peak, since another run's plan may differ.
const MARGIN: f64 = 1.1;

struct Candidate {
    /// This is an index into the setups, of which each micro-batch size has one.
    size: usize,
    /// This is the candidate's place among those of its size, from 0.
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

/// Says how [`tune`] searches.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct TuneOptions {
    /// It runs the best few splits, and keeps the fastest.
    pub measure: bool,
    /// It tries no other size of micro-batch, so that the tuned config gives the same bits.
    pub same_bits: bool,
}

/// Searches for a faster split on the session's devices, and writes it to `out` as a config.
pub fn tune(job: &Job, out: &Path, options: TuneOptions) -> Result<Outcome> {
    let (TuneOptions { measure, same_bits }, purpose) = (options, Purpose::Search);
    let kind = "config of this name as `baton tune` writes it";
    crate::outputs::guard_in_place(out, "--out", kind, || is_tuned(out, job))?;
    // A device or a pipe is written in place.
    let is_replaced = out.symlink_metadata().map_or(true, |file| file.is_file());
    let draft = is_replaced.then(|| Draft::of(out)).transpose();
    let draft = draft.with_context(|| cannot_write(out)).or_bad_input()?;
    if measure {
        devices_for_a_run(&job.session)?;
    }
    let spec = job.open(Use::Plan)?.spec()?;
    let (bounds_the_inputs, recuts) = (spec.bounds_the_inputs, spec.recuts.clone());
    let optimizer = spec.phases.first().map(|phase| phase.optimizer.clone());
    let original = Setup::of_spec(job, spec, purpose)?;
    let before = original.checked_plans().and_then(|plans| Described::new(&original, &plans));

    let (mut setups, mut documents) = (vec![original], vec![job.document.clone()]);
    for document in recuts.into_iter().filter(|_| !same_bits) {
        let recut = job.with_document(document, Vec::new())?;
        match recut.open(Use::Plan).and_then(|task| Setup::of_spec(&recut, task.spec()?, purpose)) {
            Ok(setup) => {
                setups.push(setup);
                documents.push(recut.document);
            }
            Err(error) => {
                let parts = recut.pipeline.micro_batches;
                info!("A cut into {parts} micro-batches is left out: {error:#}");
            }
        }
    }
    let spinner = job.session.spinner("searching");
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
            let (setup, predicted) = (&setups[candidate.size], text::seconds(candidate.seconds));
            let temporary = predicted_bytes(&candidate.plans);
            setup.memory.check_machine(&setup.model, &candidate.split, &temporary)?;
            let mut pipeline = setup.pipeline(&candidate.split)?;
            let (work, optimizer) = (&setup.workloads[0], optimizer.as_ref());
            let took =
                bench::median_seconds(job, &mut pipeline, work, optimizer, MEASURED_UPDATES)?;
            info!("A split predicted to take {predicted} took {}", text::seconds(took));
            candidate.seconds = took;
        }
    }
    let best = candidates.into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds)).ok_or_else(|| {
        bad_input!("no placement that was tried fits. Give more --devices or more --device-memory, or lower `batch_size`")
    })?;

    let is_recut = best.size != 0;
    if is_recut {
        let [before, after] = [0, best.size].map(|size| &setups[size].workloads[0]).map(|work| {
            format!("{} of {}", text::counted(work.micro_batches, "micro-batch"), work.rows)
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
    let document = tuned_document(documents.swap_remove(best.size), job, &setup);
    let written = fs::write(draft.as_ref().map_or(out, Draft::path), format!("{document:#}\n"));
    written.with_context(|| cannot_write(out)).or_bad_input()?;
    draft.map_or(Ok(()), Draft::finish).with_context(|| cannot_write(out))?;
    let after = Described::new(&setup, &setup.plans(&setup.split)?)?;
    let mut outcome = report(before, after, out, measure.then_some(best.seconds));
    outcome.json["same_bits"] = (!is_recut).into();
    Ok(outcome)
}

/// Tells whether a program wrote the file, as a config of the same name with a placement. It then
/// has no comment or layout to lose.
fn is_tuned(file: &Path, job: &Job) -> bool {
    let text = files::starts_with(file, "{\n").then(|| fs::read_to_string(file).ok()).flatten();
    text.is_some_and(|text| {
        serde_json::from_str::<Value>(&text).is_ok_and(|document| {
            text == format!("{document:#}\n")
                && document.get("name") == job.document.get("name")
                && document[job.pipeline.block]["pipelined_layers"].is_object()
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
    // The config's own placement may have more logical devices than any that the search tries.
    let own = Some(setup.split.placement.clone()).filter(|own| !tuned.contains(own));
    let mut candidates: Vec<_> =
        tuned.into_iter().filter_map(candidate).take(MEASURED_CANDIDATES).collect();
    candidates.extend(own.and_then(candidate));
    candidates.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    let ranked = candidates.into_iter().enumerate();
    Ok(ranked.map(|(rank, candidate)| Candidate { rank, ..candidate }).collect())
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

/// Writes the setup's split into a config, in the config's own dialect.
fn tuned_document(mut document: Value, job: &Job, setup: &Setup) -> Value {
    let block = &mut document[job.pipeline.block];
    let (count_key, other_key, prefix) = match job.pipeline.block {
        "pipeline" => ("num_devices", "num_IPUs", ""),
        _ => ("num_IPUs", "num_devices", "IPU"),
    };
    remove_key(block, other_key);
    block[count_key] = setup.split.placement.device_count().into();
    let group = |(name, devices): (&str, Vec<usize>)| {
        (name.to_owned(), if let [only] = devices[..] { only.into() } else { devices.into() })
    };
    let groups = setup.split.placement.groups(&setup.model);
    block["pipelined_layers"] = groups.into_iter().map(group).collect::<Map<_, _>>().into();
    remove_key(block, "available_memory_proportion");
    for (device, &proportion) in &setup.memory.proportions {
        block["available_memory_proportion"][format!("{prefix}{device}")] = proportion.into();
    }
    if let Some(bytes) = job.session.machine.device_memory {
        block["device_memory"] = if bytes.is_multiple_of(1 << 20) {
            format!("{}MiB", bytes >> 20).into()
        } else {
            bytes.into()
        };
    }
    if let Some((name, _)) = crate::config::SCHEDULES
        .iter()
        .find(|(_, schedule)| Some(*schedule) == job.session.machine.schedule)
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
