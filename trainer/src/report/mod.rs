//! Draws runs and plans, as one page that needs no script and no other file.
//!
//! `curves`, `devices`, `graph` and `trade` draw, and `page` puts all together.

mod canvas;
mod curves;
mod devices;
mod graph;
mod page;
mod trade;

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::storage;
use serde_json::json;
use tracing::warn;

use crate::config::{Override, StorageConfig, read_document};
use crate::run_folder::History;
use crate::run_folder::report_files::{CurvePoint, Findings, ReportFile, SplitView};
use crate::session::Outcome;
use crate::setup::{DeviceTotal, Origin};
use crate::{bad_input, files, run_folder};

const DEFAULT_FILE: &str = "report.html";

type Draw = fn(&Findings) -> Option<String>;

struct Run {
    /// This is the run's folder, as it was given.
    label: String,
    history: History,
    split: Option<SplitView>,
    /// This is the HTML of the model's own section.
    findings: Option<String>,
}

/// Writes one HTML page about some runs, to `out` or else to `report.html`. The `overrides` say how a
/// bucket is reached.
pub fn report(
    folders: &[PathBuf],
    out: Option<PathBuf>,
    overrides: &[Override],
) -> Result<Outcome> {
    report_with(folders, out, overrides, |_| None)
}

/// Does the same, with a section of the model's own that `draw` gives as HTML.
#[doc(hidden)]
pub fn report_with(
    folders: &[PathBuf],
    out: Option<PathBuf>,
    overrides: &[Override],
    draw: Draw,
) -> Result<Outcome> {
    if folders.len() > canvas::COLOURS.len() {
        let (given, most) = (folders.len(), canvas::COLOURS.len());
        return Err(bad_input!("a report overlays up to {most} runs, and {given} are given"));
    }
    let out = out.unwrap_or_else(|| match folders {
        [only] if !storage::is_remote(only) => only.join(DEFAULT_FILE),
        _ => DEFAULT_FILE.into(),
    });
    let runs =
        folders.iter().map(|folder| read(folder, overrides, draw)).collect::<Result<Vec<_>>>()?;
    check_target(&out, "--out")?;
    let bytes = write(&out, page::of_runs(&runs)?)?;
    let updates = Vec::from_iter(runs.iter().map(|run| run.history.updates));
    Ok(Outcome {
        json: json!({"out": out.to_string_lossy(), "bytes": bytes, "updates": updates}),
        text: format!("Wrote {}", out.display()),
    })
}

/// Holds what a plan's page shows besides the split.
pub struct PlanView<'a> {
    pub name: &'a str,
    pub origin: &'a Origin,
    pub totals: &'a [DeviceTotal],
    pub curve: &'a [CurvePoint],
}

pub fn write_plan(file: &Path, plan: &PlanView, split: &SplitView) -> Result<()> {
    write(file, page::of_plan(plan, split)?).map(drop)
}

/// Fails unless `file` is vacant or an earlier page.
pub fn check_target(file: &Path, flag: &str) -> Result<()> {
    crate::outputs::guard(file, flag, "report of Baton's", || {
        files::starts_with(file, page::OPENING)
    })
}

fn write(file: &Path, page: String) -> Result<usize> {
    files::write(file, &page).map(|()| page.len())
}

fn read(folder: &Path, overrides: &[Override], draw: Draw) -> Result<Run> {
    StorageConfig::apply_early(&json!(null), folder, overrides)?;
    let (log, config) = (folder.join(run_folder::METRICS), folder.join(run_folder::CONFIG));
    // In a bucket, a run has no log until its first save.
    let has_log = files::is_folder(folder)? && files::exists(&log)?;
    let split = if files::is_folder(folder)? { if_readable::<SplitView>(folder) } else { None };
    if !has_log && split.is_none() {
        let (folder, log) = (folder.display(), run_folder::METRICS);
        return Err(bad_input!(
            "{folder} is no run: it has no {log}. Give the folder that `baton train` wrote"
        ));
    }
    let history = if has_log { History::read(&log)? } else { History::default() };
    let findings = if_readable::<Findings>(folder);
    // What the findings show may be in a bucket that only the run's config can reach.
    if let Ok(document) = read_document(&config) {
        StorageConfig::apply_early(&document, &config, overrides)?;
    }
    let label = folder.display().to_string().trim_end_matches('/').to_owned();
    Ok(Run { label, history, split, findings: findings.as_ref().and_then(draw) })
}

/// Reads a report file, and only warns of a fault, since the curves are worth having without it.
fn if_readable<E: ReportFile>(folder: &Path) -> Option<E> {
    E::read(folder).inspect_err(|fault| warn!("the page leaves out {fault}")).ok().flatten()
}
