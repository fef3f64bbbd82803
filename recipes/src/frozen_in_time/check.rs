//! `baton check` finds what a run would meet in its data, and fetches its model files.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::thread;

use anyhow::Result;
use baton_data::{Dataset, DroppedRow, Prefetcher, check_file, storage};
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use baton_trainer::{Job, Outcome, Use, bad_input, text};
use serde_json::{Value, json};

use super::architecture::Architecture;
use super::config::FrozenInTimeConfig;
use super::first_weights;

/// Each worker may be this many files ahead, so that one long video holds up no other.
const AHEAD: usize = 256;

/// Says what is wrong with each file that has been read, if anything.
type Verdicts = HashMap<PathBuf, Option<String>>;

struct CheckedSet {
    role: &'static str,
    dataset: Dataset,
    /// The files are in dataset order, each with its reason.
    bad_files: Vec<(PathBuf, String)>,
}

/// Prints its findings before it fails, so that a script gets both them and the exit status.
pub fn run(job: &Job, workers: Option<NonZeroU16>) -> Result<Outcome> {
    let settings = FrozenInTimeConfig::of(job)?;
    job.check_paths(Use::NewRun)?;
    let mut sets = Vec::new();
    for (role, loader) in ["training", "inference"].into_iter().zip(settings.loaders()) {
        let dataset = loader.subsampled(Dataset::open(&loader.source, loader.split)?, job.seed);
        sets.push(CheckedSet { role, dataset, bad_files: Vec::new() });
    }
    let architecture = Architecture::open(job)?;
    architecture.tokenizer()?;
    first_weights::find(job, &architecture.model()?)?.check().or_bad_input()?;

    let workers = workers.map_or_else(num_cpus::get, |workers| workers.get().into());
    // The sets may share files. Inference goes first, because only its verdicts need to be kept.
    let mut known = Verdicts::new();
    for (number, set) in sets.iter_mut().enumerate().rev() {
        set.find_bad_files(job, &known, workers)?;
        if number > 0 {
            known.extend(set.paths().map(|path| (path, None)));
            known.extend(set.bad_files.iter().cloned().map(|(path, reason)| (path, Some(reason))));
        }
    }

    let mut lines: Vec<_> = sets.iter().flat_map(CheckedSet::findings).map(printable).collect();
    let faults = lines.len();
    lines.extend(sets.iter().map(CheckedSet::summary));
    let mut folders = settings.loaders().flat_map(|loader| &loader.folders);
    let in_bucket = folders.any(|(_, path)| storage::is_remote(path));
    let needless = if in_bucket { "hub" } else { "network" };
    lines.push(format!("The model's files are on this machine, so a run needs no {needless}"));
    let mut json = json!({"ok": faults == 0});
    sets.iter().for_each(|set| json[set.role] = set.json());
    let outcome = Outcome { json, text: lines.join("\n") };
    if faults == 0 {
        return Ok(outcome);
    }
    job.session.print(outcome)?;
    Err(bad_input!("found {} in the data", counted(faults, "fault")))
}

impl CheckedSet {
    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        (0..self.dataset.len()).filter_map(|item| self.dataset.path(item))
    }

    fn find_bad_files(&mut self, job: &Job, known: &Verdicts, workers: usize) -> Result<()> {
        let (dataset, items) = (&self.dataset, self.dataset.len());
        let bar = job.session.bar(&format!("checking {}", self.role), 0, items as u64);
        let check = |item| {
            let Some(path) = dataset.path(item) else { return Ok(None) };
            let verdict = known.get(&path).cloned().map_or_else(|| check_file(&path), Ok)?;
            Ok(verdict.map(|reason| (path, reason)))
        };
        thread::scope(|scope| {
            let checked = Prefetcher::scoped(scope, 0..items, workers, AHEAD * workers, check);
            for bad in bar.wrap_iter(checked) {
                if let Some(file) = bad? {
                    self.bad_files.push(file);
                    bar.set_message(format!("({} bad)", text::count(self.bad_files.len())));
                }
            }
            Ok(())
        })
    }

    fn findings(&self) -> impl Iterator<Item = String> {
        let rows = self.dataset.dropped_rows().iter().map(DroppedRow::to_string);
        let files = self.bad_files.iter();
        rows.chain(files.map(|(path, reason)| format!("{}: {reason}", path.display())))
    }

    fn summary(&self) -> String {
        let items = counted(self.dataset.len(), "item");
        let bad = counted(self.bad_files.len(), "bad file");
        let dropped = counted(self.dataset.dropped_rows().len(), "dropped row");
        format!("The {} set has {items}: {bad}, {dropped}", self.role)
    }

    fn json(&self) -> Value {
        let file = |(path, reason): &(PathBuf, String)| json!({"path": path.to_string_lossy(), "reason": reason});
        let row = |row: &DroppedRow| json!({"table": row.table().to_string_lossy(), "line": row.line(), "reason": row.reason()});
        json!({
            "items": self.dataset.len(),
            "bad_files": Value::from_iter(self.bad_files.iter().map(file)),
            "dropped_rows": Value::from_iter(self.dataset.dropped_rows().iter().map(row)),
        })
    }
}
