//! Says what a model adds to the command line.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_trainer::config::{ANY_KEY, BLOCK_NAMES, Notes, remove_key};
use baton_trainer::run_folder::report_files::Findings;
use baton_trainer::trained::{ModelSource, Trained};
use baton_trainer::{Job, JobLoader, Outcome, Recipe, Session, TrainOptions};
use clap::{Arg, ArgMatches, Command};
use serde_json::{Value, json};

/// This is how long captions or sentences usually are. `None` is the most that the config allows.
pub type Tokens = Option<RangeInclusive<usize>>;

/// Makes an option that every command with a config takes. Its values are overrides.
pub type ConfigOption = fn() -> Arg;
/// Runs a model's own `check`. The number is that of `--workers`.
type Check = fn(&Job, Option<NonZeroU16>) -> Result<Outcome>;
/// Maps each name in an export to the stored one, or gives `None` for the file of another model.
type ExportNames = fn(&TensorFile) -> Option<baton_runtime::Result<BTreeMap<String, String>>>;

/// Describes one model behind the commands. The shared commands work from [`Self::new`]'s fields alone.
pub struct Model {
    /// It reads the configs, and opens the task.
    pub recipe: Recipe,
    /// Reading these bare configs asks for every key of the dialect. They give the schema.
    pub specimens: fn() -> Vec<Value>,
    /// Counts the samples that each phase of a whole run trains on at most, for `budget`.
    pub run_samples: fn(&Job) -> Result<Vec<f64>>,
    /// Only this model has these commands.
    pub commands: &'static [OwnCommand],
    /// These options change its configs.
    pub options: &'static [ConfigOption],
    /// Drops from a config the places of data that `eval` does not read.
    pub adapt_for_eval: fn(&mut Value),
    /// Drops from a config what it says of the user's files, besides the paths that a run checks.
    pub adapt_for_export: fn(&mut Value),
    /// It does the work of `embed`.
    pub embed: Option<Embed>,
    /// It replaces the `check` that stops at the first fault.
    pub check: Option<Check>,
    /// It gives `export` the published names of the weights.
    pub export_names: ExportNames,
    /// Tells whether a file is an export of this model at any size, which another may replace.
    pub is_export: fn(&TensorFile) -> bool,
    /// Draws the details of its validation as a section of the report.
    pub draw_findings: fn(&Findings) -> Option<String>,
}

impl Model {
    /// Describes a model that adds nothing to the command line.
    pub const fn new(
        recipe: Recipe,
        specimens: fn() -> Vec<Value>,
        run_samples: fn(&Job) -> Result<Vec<f64>>,
    ) -> Self {
        Self {
            recipe,
            specimens,
            run_samples,
            commands: &[],
            options: &[],
            adapt_for_eval: |_| (),
            adapt_for_export: |_| (),
            embed: None,
            check: None,
            export_names: |_| None,
            is_export: |_| false,
            draw_findings: |_| None,
        }
    }

    /// Lists every key of the dialect by its path, once for each fact that a JSON Schema can say of it.
    pub fn keys(&self) -> Vec<(String, Value)> {
        let notes = RefCell::new(Notes { known: Some(Vec::new()), ..Notes::default() });
        for mut specimen in (self.specimens)() {
            for block in BLOCK_NAMES {
                specimen[block] = json!({"pipelined_layers": {ANY_KEY: 0}, "available_memory_proportion": {ANY_KEY: 1}, "executable_cache_dir": ""});
                // A specimen lacks most of what a config needs, and its faults are of no interest.
                drop(self.recipe.parse(&specimen, &notes));
                remove_key(&mut specimen, block);
            }
        }
        notes.into_inner().known.unwrap_or_default()
    }
}

/// Holds a model's part in `baton embed`.
pub struct Embed {
    /// Fits a training config to the command.
    pub adapt: fn(&mut Value),
    /// It does the work.
    pub run: fn(&Trained, &EmbedRequest) -> Result<Outcome>,
}

/// Holds the options of `baton embed`.
pub struct EmbedRequest<'a> {
    /// This is `--videos`.
    pub videos: Option<&'a Path>,
    /// This is `--all-captions`.
    pub all_captions: bool,
    /// This is `--out`.
    pub out: &'a Path,
}

/// Describes a command that only one model has.
pub struct OwnCommand {
    /// The user types this.
    pub name: &'static str,
    /// `--help` lists the commands by this. The shared ones have 10, 20 and so on.
    pub place: usize,
    /// Each line is an example, without the program's name.
    pub examples: &'static str,
    /// Adds the command's description and its own arguments.
    pub arguments: fn(Command) -> Command,
    /// It does the work.
    pub action: Action,
}

/// Runs a command. The kind decides which shared arguments the command has besides its own.
pub enum Action {
    /// It has none.
    Plain(fn(&ArgMatches, &Session) -> Result<Outcome>),
    /// It has `--set`.
    WithChanges(fn(&ArgMatches, &JobLoader) -> Result<Outcome>),
    /// It has `--set` and those that choose the devices.
    OnDevices(fn(&ArgMatches, &JobLoader) -> Result<Outcome>),
    /// It has those of a new run.
    Train(fn(&JobLoader, TrainOptions) -> Result<Outcome>),
    /// It has those of `eval`, and may run as several processes.
    Inference(fn(&ArgMatches, &JobLoader, &ModelSource) -> Result<Outcome>),
}
