//! Searches for the fastest way to run a config on some devices, and writes it as a config.

mod search;
mod verdict;

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::storage::drafts::Draft;
use bytesize::ByteSize;
use search::{Candidate, Search};
use serde_json::{Map, Value, json};
use tracing::{info, warn};

use crate::config::remove_key;
use crate::error::OrBadInput;
use crate::files::{self, cannot_write};
use crate::job::{Job, Use};
use crate::session::{Devices, Outcome};
use crate::setup::{Purpose, Setup, Size, devices_for_a_run, predicted_bytes};
use crate::{bad_input, bench, plan, text};

/// `--measure` runs this many candidates, each for [`MEASURED_UPDATES`] timed updates.
const MEASURED_CANDIDATES: usize = 3;
const MEASURED_UPDATES: usize = 3;

/// Says how [`tune`] searches.
#[derive(Debug, Clone, Copy, Default)]
#[non_exhaustive]
pub struct TuneOptions {
    /// It runs the best few splits, and keeps the fastest.
    pub measure: bool,
    /// It keeps the replicas and the size of micro-batch, so that the tuned config gives the same bits.
    pub same_bits: bool,
    /// It keeps the number of micro-batches, and gives them about the most rows that fit.
    pub largest_batch: bool,
}

/// Searches for the fastest replicas, placement and size of micro-batch on the session's devices, and
/// writes them to `out` as a config. Replicas that the session gives are kept.
pub fn tune(job: &Job, out: &Path, options: TuneOptions) -> Result<Outcome> {
    let kind = "config of this name as `baton tune` writes it";
    crate::outputs::guard_in_place(out, "--out", kind, || is_tuned(out, job))?;
    // A device or a pipe is written in place.
    let is_replaced = out.symlink_metadata().map_or(true, |file| file.is_file());
    let draft = is_replaced.then(|| Draft::of(out)).transpose();
    let draft = draft.with_context(|| cannot_write(out)).or_bad_input()?;
    if options.measure {
        devices_for_a_run(&job.session)?;
    }
    let keeps_replicas = options.same_bits || job.session.machine.replicas.is_some();
    let unreplicated = if keeps_replicas { None } else { without_unfit_replicas(job)? };
    let original_replicas = job.replicas();
    let job = unreplicated.as_ref().unwrap_or(job);
    let own = Size::of(job, Purpose::Search)?;
    let mut original = own.setup.clone();
    let before = original
        .checked_plans()
        .and_then(|plans| Ok((plan::describe(&original, &plans)?, plans[0].seconds())));

    let (spinner, devices) = (job.session.spinner("searching"), original.split.devices.len());
    let replica_counts = match keeps_replicas {
        true => vec![original.split.replicas],
        false => (1..=devices).filter(|&replicas| devices.is_multiple_of(replicas)).collect(),
    };
    let search = Search { job, original: &original, original_replicas, replica_counts };
    let mut candidates = match options.largest_batch {
        false => search.candidates(own, !options.same_bits)?,
        true => own
            .largest(job, |size| search.fits(size))?
            .map_or(Ok(Vec::new()), |size| search.candidates(size, false))?,
    };
    drop(spinner);
    if options.measure {
        candidates.truncate(MEASURED_CANDIDATES);
        candidates.iter_mut().try_for_each(|candidate| measure(job, candidate))?;
        candidates.sort_by(|a, b| a.score().total_cmp(&b.score()));
    }
    let best = candidates.first().ok_or_else(|| {
        let memory = if original.memory.is_on_cards() { "larger cards" } else { "more --device-memory" };
        bad_input!("no placement that was tried fits. Give more --devices or {memory}, or lower `batch_size`")
    })?;

    let document = tuned_document(best.document.clone(), job, &best.setup);
    let written = fs::write(draft.as_ref().map_or(out, Draft::path), format!("{document:#}\n"));
    written.with_context(|| cannot_write(out)).or_bad_input()?;
    draft.map_or(Ok(()), Draft::finish).with_context(|| cannot_write(out))?;
    best.setup.warn_of_limits(&best.plans, false)?;
    if let Some(changes) = verdict::changes(&search, &best.setup) {
        warn!("{changes}{}", if options.largest_batch { "" } else { ". --same-bits keeps yours" });
    }
    let mut outcome = report(before, &original, &candidates, out)?;
    outcome.json["measured_update_seconds"] = json!(options.measure.then_some(best.seconds));
    Ok(outcome)
}

/// Returns the job without its config's replicas, if those were tuned for another number of devices.
fn without_unfit_replicas(job: &Job) -> Result<Option<Job>> {
    let devices = job.session.machine.devices.as_ref().map(Devices::count);
    if devices.is_none_or(|devices| devices.is_multiple_of(job.replicas())) {
        return Ok(None);
    }
    let mut document = job.document.clone();
    remove_key(&mut document[job.pipeline.block], "replicas");
    job.with_document(document, Vec::new()).map(Some)
}

/// Runs a candidate, and gives it the time that it took.
fn measure(
    job: &Job,
    Candidate { setup, plans, seconds, was_run, .. }: &mut Candidate,
) -> Result<()> {
    let optimizer =
        job.open(Use::Plan)?.spec()?.phases.first().map(|phase| phase.optimizer.clone());
    setup.memory.check_machine(&setup.model, &setup.split, &predicted_bytes(plans))?;
    let (mut pipeline, work) = (setup.pipeline(&setup.split)?, &setup.workloads[0]);
    let took =
        bench::median_seconds(job, &mut pipeline, work, optimizer.as_ref(), MEASURED_UPDATES)?;
    info!("A split predicted to take {} took {}", text::seconds(*seconds), text::seconds(took));
    (*seconds, *was_run) = (took, true);
    Ok(())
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
    block["replicas"] = setup.split.replicas.into();
    remove_key(block, "recompute");
    // A plan takes only what makes it faster, so a lower proportion would only hold back a larger batch.
    remove_key(block, "available_memory_proportion");
    for device in
        (0..setup.split.placement.device_count()).filter(|_| setup.memory.device_memory.is_some())
    {
        block["available_memory_proportion"][format!("{prefix}{device}")] = 1.0.into();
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

/// `before` describes the original's plan, and has the time of its update.
fn report(
    before: Result<(Outcome, f64)>,
    original: &Setup,
    candidates: &[Candidate],
    out: &Path,
) -> Result<Outcome> {
    let Candidate { setup, plans, has_same_bits, .. } = &candidates[0];
    let batches = setup.workloads[0].samples() as f64 / original.workloads[0].samples() as f64;
    let speed_up = before.as_ref().ok().map(|(_, seconds)| batches * seconds / plans[0].seconds());
    let refused = |error| Outcome { json: Value::Null, text: format!("{error:#}") };
    let (before, after) =
        (before.map_or_else(refused, |(before, _)| before), plan::describe(setup, plans)?);
    let (ranking, reason) = (verdict::ranking(candidates)?, verdict::reason(candidates));
    let mut text = format!(
        "Before: {}\n\nAfter: {}\n\n{}\n\n{reason}\n",
        before.text, after.text, ranking.text
    );
    let alone = setup.bytes_on_one_device()?;
    let device = if setup.memory.is_on_cards() { "card" } else { "device" };
    text.extend(alone.map(|bytes| {
        format!("The model fits one {device}, where it takes {}.\n", ByteSize(bytes))
    }));
    text += &format!("Wrote {}", out.display());
    text.extend(
        speed_up.map(|factor| format!(", which is predicted to be {factor:.2} times as fast")),
    );
    let json = json!({
        "before": before.json,
        "after": after.json,
        "speed_up": speed_up,
        "out": out.to_string_lossy(),
        "same_bits": has_same_bits,
        "candidates": ranking.json,
        "reason": reason,
        "fits_one_device": alone.is_some(),
    });
    Ok(Outcome { json, text })
}
