//! Reads the `trainer` block.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::section::{NOT_NEGATIVE, Section};

/// Holds the `trainer` block. A recipe sets the fields for which its dialect has keys of its own.
#[derive(Debug)]
pub struct TrainerConfig {
    pub(crate) save_dir: Option<PathBuf>,
    /// A checkpoint is saved after every so many epochs.
    pub save_period: Option<u64>,
    pub(crate) save_interval: Option<Duration>,
    /// A checkpoint is saved after every so many updates.
    pub save_every_updates: Option<u64>,
    pub(crate) keep_last: usize,
    /// With this, each of several ranks writes its own shards of a checkpoint.
    pub(crate) sharded_checkpoints: bool,
    /// If it is set, validation goes by updates, and not by epochs.
    pub validate_every_updates: Option<u64>,
    /// A line of progress is logged this often. Without it, a bar or the clock decides.
    pub print_every_updates: Option<u64>,
    /// [`Task::example`](crate::Task::example) is asked this often.
    pub example_every_updates: Option<u64>,
    /// A run stops once more than this share of the files that it tries are skipped.
    pub max_failed_share: f64,
    pub(crate) verbosity: usize,
    #[doc(hidden)]
    pub monitor: Option<Monitor>,
    /// This many validations in a row may fail to improve on the best. The next one ends the run.
    pub(crate) early_stop: Option<u64>,
    /// With this, a new run validates before its first update.
    pub init_val: bool,
    /// With this, that validation counts towards the best, and its weights are saved.
    pub(crate) keeps_start: bool,
    /// It is set if the run is meant for Weights & Biases.
    pub(crate) wandb_project: Option<String>,
    /// With this, the official client logs there while the run goes on.
    pub(crate) logs_live: bool,
}

/// A monitor names the figure that says which checkpoint is best, as `metrics[group][name]`.
#[doc(hidden)]
#[derive(Debug, PartialEq)]
pub struct Monitor {
    pub maximises: bool,
    pub group: String,
    pub name: String,
}

impl TrainerConfig {
    /// Reads the keys that the `trainer` block has in every dialect. `metrics` are the model's, each
    /// as `group@name`.
    pub fn read(block: &Section, metrics: &[String]) -> Self {
        let project = block.text("project_name").unwrap_or_else(|| "baton".to_owned());
        let is_live =
            |value: &Value| value.as_str().is_some_and(|it| it.eq_ignore_ascii_case("live"));
        block.describe("wandb", || json!({"type": ["boolean", "string"]}));
        let wandb = block.parsed("wandb", "true, false or \"live\"", |value| {
            is_live(value).then_some((true, true)).or(value.as_bool().map(|is_on| (is_on, false)))
        });
        let (has_wandb, logs_live) = wandb.unwrap_or_default();
        let wandb_project = has_wandb.then_some(project);
        if wandb_project.is_none() {
            block.without_effect(&["project_name"]);
        }
        let expected =
            format!("\"off\", or \"max\" or \"min\" followed by one of {}", metrics.join(", "));
        let monitor =
            block.parsed("monitor", &expected, |value| Monitor::parse(value.as_str()?, metrics));
        let minutes = block.number("save_every_minutes", NOT_NEGATIVE).unwrap_or(15.0);
        Self {
            save_dir: block.path("save_dir"),
            save_period: block.steps("save_period", 1),
            save_interval: Duration::try_from_secs_f64(60.0 * minutes)
                .ok()
                .filter(|_| minutes > 0.0),
            save_every_updates: block.steps("save_every_updates", 1),
            keep_last: block.steps("keep_last", 1).unwrap_or(3) as usize,
            sharded_checkpoints: block.flag("sharded_checkpoints").unwrap_or(true),
            validate_every_updates: block.steps("validate_every_updates", 1),
            print_every_updates: None,
            example_every_updates: None,
            max_failed_share: 0.1,
            verbosity: block.count("verbosity", 0..=2).unwrap_or(1),
            monitor: monitor.flatten(),
            early_stop: block.steps("early_stop", 0),
            init_val: block.flag("init_val").unwrap_or(false),
            keeps_start: block.flag("keep_start").unwrap_or(false),
            wandb_project,
            logs_live,
        }
    }
}

impl Monitor {
    /// Returns `Some(None)` for "off", and `None` for text that is not valid.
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

/// Turns pytorch-template's `val_loss_0` and `val_0_GROUP_metrics_NAME` into `group@name`.
/// The groups of a further validation set end in its number.
fn metric_name(given: &str) -> String {
    let ending = |set: &str| {
        set.parse().ok().map(|set: u8| if set == 0 { String::new() } else { format!("_{set}") })
    };
    let loss = || Some(format!("validation{}@loss", ending(given.strip_prefix("val_loss_")?)?));
    let score = || {
        let (set, metric) = given.strip_prefix("val_")?.split_once('_')?;
        Some(metric.replacen("_metrics_", &format!("_metrics{}@", ending(set)?), 1))
    };
    loss().or_else(score).unwrap_or_else(|| given.to_owned())
}
