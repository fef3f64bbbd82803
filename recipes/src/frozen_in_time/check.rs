//! `baton check` finds what a run would meet in its data, and fetches its model files.

use std::collections::{HashMap, HashSet};
use std::num::NonZeroU16;
use std::thread;

use anyhow::Result;
use baton_data::{Dataset, DroppedRow, Location, Prefetcher, check_file, storage};
use baton_trainer::error::OrBadInput;
use baton_trainer::text::{counted, printable};
use baton_trainer::{Job, Outcome, Use, bad_input, text};
use serde_json::{Value, json};

use super::architecture::Architecture;
use super::config::FrozenInTimeConfig;
use super::first_weights;
use super::loading::warn_of_unused_times;

/// Each worker may be this many files ahead, so that one long video holds up no other.
const AHEAD: usize = 256;

/// Says what is wrong with each file that has been read, if anything.
type Verdicts = HashMap<Location, Option<String>>;

struct CheckedSet {
    role: String,
    dataset: Dataset,
    /// The files are in dataset order, each with its reason.
    bad_files: Vec<(Location, String)>,
}

/// Prints its findings before it fails, so that a script gets both them and the exit status.
pub fn run(job: &Job, workers: Option<NonZeroU16>) -> Result<Outcome> {
    let settings = FrozenInTimeConfig::of(job)?;
    job.check_paths(Use::NewRun)?;
    let mut sets = Vec::new();
    for (role, loader) in settings.loaders() {
        let dataset = loader.dataset(job.seed)?;
        warn_of_unused_times(&dataset, loader);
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
        if number >= settings.training.len() {
            known.extend(set.locations().map(|location| (location, None)));
            known.extend(set.bad_files.iter().cloned().map(|(path, reason)| (path, Some(reason))));
        }
    }

    let mut lines: Vec<_> = sets.iter().flat_map(CheckedSet::findings).map(printable).collect();
    let faults = lines.len();
    lines.extend(sets.iter().map(CheckedSet::summary));
    let mut folders = settings.loaders().flat_map(|(_, loader)| &loader.folders);
    let in_bucket = folders.any(|(_, path)| storage::is_remote(path));
    let needless = if in_bucket { "hub" } else { "network" };
    lines.push(format!("The model's files are on this machine, so a run needs no {needless}"));
    let mut json = json!({"ok": faults == 0});
    sets.iter().for_each(|set| json[&set.role] = set.json());
    let outcome = Outcome { json, text: lines.join("\n") };
    if faults == 0 {
        return Ok(outcome);
    }
    job.session.print(outcome)?;
    Err(bad_input!("found {} in the data", counted(faults, "fault")))
}

impl CheckedSet {
    fn locations(&self) -> impl Iterator<Item = Location> {
        self.dataset.items().filter_map(|item| item.ok()?.location)
    }

    fn find_bad_files(&mut self, job: &Job, known: &Verdicts, workers: usize) -> Result<()> {
        let (dataset, items) = (&self.dataset, self.dataset.len());
        let bar = job.session.bar(&format!("checking {}", self.role), 0, items as u64);
        // Of a file with segments, the first of them stands for the whole.
        let mut cut_files = HashSet::new();
        let is_first = |it: &Location| it.segment.is_some() && cut_files.insert(it.file.clone());
        let firsts: HashSet<_> = self.locations().filter(is_first).collect();
        let check = |item| {
            let Some(location) = dataset.item(item)?.location else { return Ok(None) };
            let mut verdict =
                known.get(&location).cloned().map_or_else(|| check_file(location.clone()), Ok)?;
            if verdict.is_none() && firsts.contains(&location) {
                verdict = check_file(&location.file)?;
            }
            Ok(verdict.map(|reason| (location, reason)))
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
        rows.chain(
            files.map(|(location, reason)| format!("{}: {reason}", location.path().display())),
        )
    }

    fn summary(&self) -> String {
        let items = counted(self.dataset.len(), "item");
        let bad = counted(self.bad_files.len(), "bad file");
        let dropped = counted(self.dataset.dropped_rows().len(), "dropped row");
        format!("The {} set has {items}: {bad}, {dropped}", self.role)
    }

    fn json(&self) -> Value {
        let file = |(location, reason): &(Location, String)| json!({"path": location.path().to_string_lossy(), "reason": reason});
        let row = |row: &DroppedRow| json!({"table": row.table().to_string_lossy(), "line": row.line(), "reason": row.reason()});
        json!({
            "items": self.dataset.len(),
            "bad_files": Value::from_iter(self.bad_files.iter().map(file)),
            "dropped_rows": Value::from_iter(self.dataset.dropped_rows().iter().map(row)),
        })
    }
}
