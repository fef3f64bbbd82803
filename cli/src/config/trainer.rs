//! The `trainer` block.

use std::path::PathBuf;
use std::time::Duration;

use baton_stages::retrieval::Ties;

use super::dialect::{Dialect, metric_name};
use super::section::{NOT_NEGATIVE, SHARE, Section};

pub struct TrainerConfig {
    pub epochs: u64,
    pub max_samples_per_epoch: usize,
    pub save_dir: PathBuf,
    pub save_period: u64,
    pub save_interval: Option<Duration>,
    pub save_every_updates: Option<u64>,
    pub keep_last: usize,
    /// Of the files that lax loading tries.
    pub max_failed_share: f64,
    pub verbosity: usize,
    pub monitor: Option<Monitor>,
    /// How many epochs in a row may fail to improve on the best. The next one ends the run.
    pub early_stop: Option<u64>,
    pub init_val: bool,
    pub ties: Ties,
}

/// The figure that says which checkpoint is best: `metrics[group][name]`.
#[derive(Debug, PartialEq)]
pub struct Monitor {
    pub maximises: bool,
    pub group: String,
    pub name: String,
}

impl TrainerConfig {
    /// `metrics` are the model's, each as `group@name`.
    pub fn read(root: &Section, metrics: &[String], dialect: Dialect) -> Self {
        let block = root.section("trainer");
        block.require(&["epochs"]);
        if block.flag("wandb") == Some(true) {
            block.without_effect(&["wandb"]);
        }
        block.without_effect(&["project_name", "run_name", "neptune"]);
        let count =
            |key, least| block.count(key, least..=u32::MAX as usize).map(|count| count as u64);
        let expected =
            format!("\"off\", or \"max\" or \"min\" followed by one of {}", metrics.join(", "));
        let monitor =
            block.parsed("monitor", &expected, |value| Monitor::parse(value.as_str()?, metrics));
        let ties = [("averaged", Ties::Averaged), ("published", Ties::Published)];
        let minutes = block.number("save_every_minutes", NOT_NEGATIVE).unwrap_or(15.0);
        Self {
            epochs: count("epochs", 1).unwrap_or(1),
            max_samples_per_epoch: block
                .count("max_samples_per_epoch", 1..=usize::MAX)
                .unwrap_or(usize::MAX),
            save_dir: block.path("save_dir").unwrap_or_else(|| "exps".into()),
            save_period: count("save_period", 1).unwrap_or(1),
            save_interval: Duration::try_from_secs_f64(60.0 * minutes)
                .ok()
                .filter(|_| minutes > 0.0),
            save_every_updates: count("save_every_updates", 1),
            keep_last: count("keep_last", 1).unwrap_or(3) as usize,
            max_failed_share: block.number("max_failed_share", SHARE).unwrap_or(0.1),
            verbosity: block.count("verbosity", 0..=2).unwrap_or(1),
            monitor: monitor.flatten(),
            early_stop: count("early_stop", 0),
            init_val: block.flag("init_val").unwrap_or(dialect == Dialect::Original),
            ties: block.choice("ties", &ties).unwrap_or(Ties::Averaged),
        }
    }
}

impl Monitor {
    /// `Some(None)` for "off".
    fn parse(text: &str, metrics: &[String]) -> Option<Option<Self>> {
        let (maximises, metric) = match text.to_lowercase().split_whitespace().collect::<Vec<_>>()[..]
        {
            ["off"] => return Some(None),
            [mode @ ("max" | "min"), metric] => {
                let metric = &metric_name(metric);
                (mode == "max", metrics.iter().find(|known| known.eq_ignore_ascii_case(metric))?)
            }
            _ => return None,
        };
        let (group, name) = metric.split_once('@')?;
        Some(Some(Self { maximises, group: group.to_owned(), name: name.to_owned() }))
    }
}

impl std::fmt::Display for Monitor {
    fn fmt(&self, text: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(text, "{} {}@{}", if self.maximises { "max" } else { "min" }, self.group, self.name)
    }
}
