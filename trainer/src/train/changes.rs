//! Collects the settings that decide a run's result, so that a resume can tell which have changed.

use std::collections::BTreeSet;

use baton_runtime::Options;
use serde_json::Value;
use tracing::warn;

use crate::job::Job;
use crate::run_folder::RunSettings;

/// These keys and blocks change only speed, memory or where things are kept, or act only on a new
/// run. Any other key counts, so a new one is reported until it is listed here. What matters in the
/// pipeline block is added by value, under one name whatever its spelling.
const SAFE_TO_CHANGE: [&str; 17] = [
    "$schema",
    "name",
    "pipeline",
    "IPU_options",
    "gcp",
    "s3",
    "trainer.save_dir",
    "trainer.save_period",
    "trainer.save_every_minutes",
    "trainer.save_every_updates",
    "trainer.keep_last",
    "trainer.keep_start",
    "trainer.sharded_checkpoints",
    "trainer.max_failed_share",
    "trainer.verbosity",
    "trainer.wandb",
    "trainer.project_name",
];

pub fn settings(
    job: &Job,
    data_sizes: &[(String, usize)],
    options: &Options,
    replicas: usize,
) -> RunSettings {
    let sizes = data_sizes.iter().map(|(name, size)| (name.clone(), (*size).into()));
    let mut settings = RunSettings::from_iter(sizes);
    let is_safe = |path: &str| {
        let names_it = |key: &String| key == path || Some(key.as_str()) == path.rsplit('.').next();
        SAFE_TO_CHANGE.contains(&path)
            || job.without_effect.iter().any(|key| key == path)
            || job.parsed.keys_safe_to_change.iter().any(names_it)
    };
    flatten(&is_safe, "", &job.document, &mut settings);
    let precision = crate::text::precision(options.compute, options.tf32);
    let derived: [(_, Value); 4] = [
        ("--replicas", replicas.into()),
        ("seed", job.seed.into()),
        ("gradientAccumulation x replication_factor", job.pipeline.micro_batches.into()),
        ("the precision in use", precision.into()),
    ];
    settings.extend(derived.map(|(key, value)| (key.to_owned(), value)));
    settings
}

/// Warns of each difference and of what has `other_contents`, and returns the names of both.
pub fn report(before: &RunSettings, now: &RunSettings, other_contents: Vec<String>) -> Vec<String> {
    let keys: BTreeSet<_> = before.keys().chain(now.keys()).collect();
    let mut changed: Vec<_> =
        keys.into_iter().filter(|&key| !same(before.get(key), now.get(key))).cloned().collect();
    let shown = |value: Option<&Value>| value.map_or("not set".to_owned(), Value::to_string);
    let line = |key: &String| {
        format!("\n  {key} was {}, and is {}", shown(before.get(key)), shown(now.get(key)))
    };
    let mut lines: String = changed.iter().map(line).collect();
    lines.extend(other_contents.iter().map(|name| format!("\n  {name} changed")));
    if !lines.is_empty() {
        warn!("with these changes the run will differ from an unbroken one:{lines}");
    }
    changed.extend(other_contents);
    changed
}

fn flatten(is_safe: &dyn Fn(&str) -> bool, path: &str, value: &Value, settings: &mut RunSettings) {
    if is_safe(path) {
        return;
    }
    let mut enter = |key: &str, inner| {
        let path = if path.is_empty() { key.to_owned() } else { format!("{path}.{key}") };
        flatten(is_safe, &path, inner, settings);
    };
    match value {
        Value::Null => {}
        Value::Object(map) => map.iter().for_each(|(key, inner)| enter(key, inner)),
        Value::Array(list) if list.iter().any(Value::is_object) => {
            list.iter().enumerate().for_each(|(index, inner)| enter(&index.to_string(), inner));
        }
        _ => drop(settings.insert(path.to_owned(), value.clone())),
    }
}

/// Tells whether two settings are equal. `8` and `8.0` are one number.
fn same(before: Option<&Value>, now: Option<&Value>) -> bool {
    match before.zip(now) {
        Some((Value::Number(a), Value::Number(b))) if a.is_f64() != b.is_f64() => {
            a.as_f64() == b.as_f64()
        }
        _ => before == now,
    }
}
