//! `baton check`: finds what a run would meet in its data, and fetches its model files.

use std::collections::HashMap;
use std::num::NonZeroU16;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::Result;
use baton_data::{Dataset, DroppedRow, check_file, storage};
use serde_json::{Value, json};

use crate::config::{Config, Use};
use crate::console::{self, counted, printable};
use crate::fault::bad_input;
use crate::{Outcome, frozen};

/// What is wrong with each file that has been read, if anything.
type Verdicts = HashMap<PathBuf, Option<String>>;

struct CheckedSet {
    role: &'static str,
    dataset: Dataset,
    /// With their reasons, in dataset order.
    bad_files: Vec<(PathBuf, String)>,
}

/// Prints its findings before it fails, so that a script gets both them and the exit status.
pub fn run(config: &Config, workers: Option<NonZeroU16>) -> Result<Outcome> {
    let Ok(frozen) = config.frozen() else { return open_task(config) };
    config.check_paths(Use::NewRun)?;
    let mut sets = Vec::new();
    for (role, loader) in ["training", "inference"].into_iter().zip(frozen.loaders()) {
        let dataset = loader.subsampled(Dataset::open(&loader.source, loader.split)?, config.seed);
        sets.push(CheckedSet { role, dataset, bad_files: Vec::new() });
    }
    frozen::fetch_model_files(config)?;

    let workers = workers.map_or_else(num_cpus::get, |workers| workers.get().into());
    // The sets may share files. Inference goes first, because only its verdicts need to be kept.
    let mut known = Verdicts::new();
    for (number, set) in sets.iter_mut().enumerate().rev() {
        set.find_bad_files(&known, workers)?;
        if number > 0 {
            known.extend(set.paths().map(|path| (path, None)));
            known.extend(set.bad_files.iter().cloned().map(|(path, reason)| (path, Some(reason))));
        }
    }

    let mut lines: Vec<_> = sets.iter().flat_map(CheckedSet::findings).map(printable).collect();
    let faults = lines.len();
    lines.extend(sets.iter().map(CheckedSet::summary));
    let in_bucket =
        config.family.paths(Use::NewRun).iter().any(|(_, path)| storage::is_remote(path));
    let needless = if in_bucket { "hub" } else { "network" };
    lines.push(format!("The model's files are on this machine, so a run needs no {needless}"));
    let mut json = json!({"ok": faults == 0});
    sets.iter().for_each(|set| json[set.role] = set.json());
    let outcome = Outcome { json, text: lines.join("\n") };
    if faults == 0 {
        return Ok(outcome);
    }
    outcome.print()?;
    Err(bad_input!("found {} in the data", counted(faults, "fault")))
}

/// For the models whose runs skip nothing, and so refuse the data at its first fault.
fn open_task(config: &Config) -> Result<Outcome> {
    let task = config.open(Use::NewRun)?;
    task.check()?;
    task.first_weights(&task.model()?)?;
    let sizes = task.data_sizes();
    let lines: String = sizes.iter().map(|(what, size)| format!("{what}: {size}\n")).collect();
    Ok(Outcome {
        json: json!({"ok": true, "sizes": Value::from_iter(sizes)}),
        text: format!("{lines}The data can be read, and the model's files are on this machine"),
    })
}

impl CheckedSet {
    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        (0..self.dataset.len()).filter_map(|item| self.dataset.path(item))
    }

    fn find_bad_files(&mut self, known: &Verdicts, workers: usize) -> Result<()> {
        let items = self.dataset.len();
        let bar = console::bar(&format!("checking {}", self.role), 0, items as u64);
        let (next, failures) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || -> Result<Vec<_>> {
            let mut found = Vec::new();
            let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|&item| item < items);
            for item in std::iter::from_fn(claim) {
                let Some(path) = self.dataset.path(item) else { break };
                let verdict = known.get(&path).cloned().map_or_else(|| check_file(&path), Ok)?;
                if let Some(reason) = verdict {
                    found.push((item, (path, reason)));
                    let failures = failures.fetch_add(1, Ordering::Relaxed) + 1;
                    bar.set_message(format!("({} bad)", console::count(failures)));
                }
                bar.inc(1);
            }
            Ok(found)
        };
        let mut found = thread::scope(|scope| -> Result<_> {
            let spawn = |_| thread::Builder::new().spawn_scoped(scope, work);
            let mut found = Vec::new();
            for worker in (0..workers.min(items)).map(spawn).collect::<Vec<_>>() {
                found.extend(
                    worker?.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?,
                );
            }
            Ok(found)
        })?;
        found.sort_unstable_by_key(|(item, _)| *item);
        self.bad_files = found.into_iter().map(|(_, file)| file).collect();
        Ok(())
    }

    fn findings(&self) -> impl Iterator<Item = String> {
        let rows = self.dataset.dropped_rows().iter().map(DroppedRow::to_string);
        rows.chain(
            self.bad_files.iter().map(|(path, reason)| format!("{}: {reason}", path.display())),
        )
    }

    fn summary(&self) -> String {
        format!(
            "The {} set has {}: {}, {}",
            self.role,
            counted(self.dataset.len(), "item"),
            counted(self.bad_files.len(), "bad file"),
            counted(self.dataset.dropped_rows().len(), "dropped row")
        )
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
