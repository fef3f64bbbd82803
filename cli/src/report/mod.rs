//! `baton report` and `baton plan --html`: one page that needs no script and no other file.
//!
//! `curves`, `devices`, `graph` and `matches` draw, and `page` puts all together.

mod canvas;
mod curves;
mod devices;
mod graph;
mod matches;
mod page;

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::storage;
use maud::Markup;
use serde_json::json;
use tracing::warn;

use crate::config::{Override, StorageConfig, read_document};
use crate::fault::bad_input;
use crate::run_folder::History;
use crate::run_folder::exhibits::{Exhibit, Matches, SplitView};
use crate::{Outcome, files, run_folder};

const DEFAULT_FILE: &str = "report.html";

struct Run {
    /// Its folder, as it was given.
    label: String,
    history: History,
    split: Option<SplitView>,
    matches: Option<Markup>,
}

pub fn run(folders: &[PathBuf], out: Option<PathBuf>, overrides: &[Override]) -> Result<Outcome> {
    if folders.len() > canvas::COLOURS.len() {
        let (given, most) = (folders.len(), canvas::COLOURS.len());
        return Err(bad_input!("a report overlays up to {most} runs, and {given} are given"));
    }
    let out = out.unwrap_or_else(|| match folders {
        [only] if !storage::is_remote(only) => only.join(DEFAULT_FILE),
        _ => DEFAULT_FILE.into(),
    });
    let runs = folders.iter().map(|folder| read(folder, overrides)).collect::<Result<Vec<_>>>()?;
    check_target(&out, "--out")?;
    let bytes = write(&out, page::of_runs(&runs)?)?;
    let updates = Vec::from_iter(runs.iter().map(|run| run.history.updates));
    Ok(Outcome {
        json: json!({"out": out.to_string_lossy(), "bytes": bytes, "updates": updates}),
        text: format!("Wrote {}", out.display()),
    })
}

pub fn write_plan(file: &Path, name: &str, split: &SplitView) -> Result<()> {
    write(file, page::of_plan(name, split)?).map(drop)
}

/// Only an earlier page is replaced.
pub fn check_target(file: &Path, flag: &str) -> Result<()> {
    crate::outputs::guard(file, flag, "report of Baton's", || {
        files::starts_with(file, page::OPENING)
    })
}

fn write(file: &Path, page: String) -> Result<usize> {
    crate::draft::replace(file, |draft| Ok(std::fs::write(draft, &page)?)).map(|()| page.len())
}

fn read(folder: &Path, overrides: &[Override]) -> Result<Run> {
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
    let matches = if_readable::<Matches>(folder);
    // The clips may be in a bucket that only the run's config can reach.
    if let Ok(document) = read_document(&config) {
        StorageConfig::apply_early(&document, &config, overrides)?;
    }
    let label = folder.display().to_string().trim_end_matches('/').to_owned();
    Ok(Run { label, history, split, matches: matches.as_ref().map(matches::gallery) })
}

/// The curves are worth having without the rest.
fn if_readable<E: Exhibit>(folder: &Path) -> Option<E> {
    E::read(folder).inspect_err(|fault| warn!("the page leaves out {fault}")).ok().flatten()
}
