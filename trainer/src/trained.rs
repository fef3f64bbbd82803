//! Finds a trained model's weights and config, and puts the model on the devices.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Skipped;
use baton_runtime::{Model, Pipeline, TensorFile};
use baton_stages::weights::Unread;
use serde_json::{Value, json};
use tracing::{info, warn};

use crate::config::{Override, StorageConfig};
use crate::error::OrBadInput;
use crate::job::{Job, JobLoader};
use crate::model_folder::{self, Description};
use crate::run_folder::{self, Pick};
use crate::setup::{Purpose, Setup};
use crate::task::{Task, TaskSpec, Workload};
use crate::text::printable;
use crate::{bad_input, files, fingerprints};

/// These keys of `pipeline` were chosen for training's devices.
const PLACEMENT_KEYS: [&str; 6] = [
    "pipelined_layers",
    "replicas",
    "num_devices",
    "num_IPUs",
    "available_memory_proportion",
    "device_memory",
];

/// Says where a command finds its trained model.
pub struct ModelSource {
    /// This is a config, a run's folder, or an exported one.
    pub config: PathBuf,
    pub checkpoint: Option<PathBuf>,
}

/// Changes a training config for another use. It may drop the places of data that this does not read,
/// since they may name a variable that is not set here.
pub type Adapt<'a> = &'a dyn Fn(&mut Value);

pub struct Trained {
    pub job: Job,
    /// It is `None` if nothing has been trained yet.
    pub weights: Option<TensorFile>,
}

impl Trained {
    /// Loads a model for the config's inference set. Without a checkpoint, the weights are those of the
    /// run that holds the config, else of the run that the config names, else its first checkpoint.
    /// The ranks meet here.
    pub fn for_dataset(
        loader: &JobLoader,
        source: &ModelSource,
        command: &str,
        adapt: Adapt,
    ) -> Result<Self> {
        let (file, mut document, faults) = read_config(loader, &source.config)?;
        adapt(&mut document);
        let load = |document| loader.checked(document, faults.clone(), &file);
        let if_saved = |run: PathBuf| anyhow::Ok(run_folder::newest(&run)?.map(|_| run));
        let given = match &source.checkpoint {
            Some(checkpoint) => Some(checkpoint.clone()),
            None if file.ends_with(model_folder::DESCRIPTION) => file.parent().map(Path::to_owned),
            None => run_folder::of_config(&file).map_or(Ok(None), if_saved)?,
        };
        let weights = match given {
            Some(checkpoint) => Some(open_weights(&checkpoint)?),
            None => {
                let job = load(document.clone())?;
                let named_run = if_saved(job.run_dir.clone())?;
                match (named_run, &job.parsed.first_checkpoint) {
                    (Some(run), _) => Some(open_weights(&run)?),
                    (None, Some(first)) => {
                        job.refuse_absent(std::slice::from_ref(first))?;
                        Some(open_weights(&first.1)?)
                    }
                    (None, None) => None,
                }
            }
        };
        let mut with_files = document.clone();
        if let Some(home) = weights.as_ref().map_or(Ok(None), home_of)? {
            take_files_of(loader, &home, &mut with_files)?;
        }
        let mut trained = Self { job: load(with_files)?, weights };
        // The ranks compare this, and each may have its copy of those files in another place.
        for change in &loader.overrides {
            change.apply(&mut document).or_bad_input()?;
        }
        trained.job.document = document;
        let asked = json!({"the command": command, "the checkpoint": trained.checkpoint()});
        trained.job.join_ranks(asked)?;
        Ok(trained)
    }

    /// Loads a model for files that no dataset lists, with the layers balanced over the devices. The
    /// config is the one given, else that of the checkpoint's run or export, else what `describe` makes
    /// of the weights.
    pub fn for_files(
        loader: &JobLoader,
        checkpoint: &Path,
        config: Option<&Path>,
        adapt: Adapt,
        describe: fn(&TensorFile) -> Result<Value>,
    ) -> Result<(Job, TensorFile)> {
        StorageConfig::apply_early(&Value::Null, checkpoint, &loader.overrides)?;
        let given = config.map(|config| read_config(loader, config)).transpose()?;
        let weights = open_weights(checkpoint)?;
        let (file, mut document, faults) = match (given, own_config(loader, &weights)?) {
            (Some(config), _) | (None, Some(config)) => config,
            (None, None) => (weights.path().to_owned(), describe(&weights)?, Vec::new()),
        };
        adapt(&mut document);
        forget_placement(&mut document)?;
        if let Some(home) = home_of(&weights)? {
            take_files_of(loader, &home, &mut document)?;
        }
        Ok((loader.checked(document, faults, &file)?, weights))
    }

    /// Returns the task's model with these weights, ready to run its inference set.
    pub fn pipeline(&self, task: &dyn Task) -> Result<Pipeline> {
        let ranks = &self.job.session.ranks;
        (!ranks.is_alone()).then(|| fingerprints::agreed(ranks, task)).transpose()?;
        let TaskSpec { mut model, inference, .. } = task.spec()?;
        match self.weights {
            Some(_) => model.skip_initialisation(),
            None => warn!(
                "{} has no checkpoint, so this is the untrained model that a run starts from. \
                 Give a trained one with --checkpoint",
                self.job.run_dir.display()
            ),
        }
        let weights = task.find_weights(&model, self.weights.as_ref())?;
        on_devices(&self.job, model, inference, weights)
    }

    /// Returns the path of the weights, for a command's JSON.
    pub fn checkpoint(&self) -> Option<String> {
        self.weights.as_ref().map(|file| file.path().display().to_string())
    }
}

pub fn on_devices(
    job: &Job,
    model: Model,
    workloads: Vec<Workload>,
    weights: Unread,
) -> Result<Pipeline> {
    let mut setup = Setup::new(job, model, workloads, None, Purpose::Run)?;
    info!("{}", setup.describe());
    setup.checked_plans()?;
    setup.pipeline_with(weights)
}

/// Warns of each file, and returns the list for a command's JSON.
pub fn list_skipped(skipped: &[Skipped]) -> Value {
    let entry = |Skipped { path, reason }: &Skipped| {
        warn!("left out {}: {reason}", printable(path.display()));
        json!({"path": path.to_string_lossy(), "reason": reason})
    };
    skipped.iter().map(entry).collect()
}

/// Opens a run's best weights, or those of a checkpoint or a file.
pub fn open_weights(checkpoint: &Path) -> Result<TensorFile> {
    let file = run_folder::weights(checkpoint, Pick::BestElseNewest)?;
    info!("Loading {}", file.path().display());
    Ok(file)
}

/// Returns the run or the model's folder that holds these weights.
pub fn home_of(weights: &TensorFile) -> Result<Option<PathBuf>> {
    Ok(run_folder::of_weights(weights.path())?.or_else(|| model_folder::of_weights(weights.path())))
}

/// This is a config's file, its contents, and the faults found so far.
type ReadConfig = (PathBuf, Value, Vec<String>);

/// Reads the config of the run or the export that holds these weights.
pub fn own_config(loader: &JobLoader, weights: &TensorFile) -> Result<Option<ReadConfig>> {
    let is_export = |folder: &PathBuf| folder.join(model_folder::DESCRIPTION).is_file();
    let export = model_folder::of_weights(weights.path()).filter(is_export);
    let home = run_folder::of_weights(weights.path())?.or(export);
    home.map(|home| read_config(loader, &home)).transpose()
}

pub fn forget_placement(document: &mut Value) -> Result<()> {
    let forget = |key| Override::new(&format!("pipeline.{key}"), Value::Null).apply(document);
    PLACEMENT_KEYS.into_iter().try_for_each(forget).or_bad_input()
}

/// Reads the config at `path`, which may be a run's folder or an export. Buckets are then reached as the
/// config says.
fn read_config(loader: &JobLoader, path: &Path) -> Result<ReadConfig> {
    StorageConfig::apply_early(&Value::Null, path, &loader.overrides)?;
    let fetched = model_folder::is_on_the_hub(path).then(|| open_weights(path)).transpose()?;
    let folder = fetched.as_ref().and_then(|weights| weights.path().parent()).unwrap_or(path);
    if let Some(Description { config, .. }) = Description::of(folder)? {
        return Ok((folder.join(model_folder::DESCRIPTION), config, Vec::new()));
    }
    if fetched.is_some() {
        let path = path.display();
        return Err(bad_input!(
            "{path} has no config of Baton's. Give yours, and --checkpoint {path}"
        ));
    }
    let file =
        if files::is_folder(path)? { path.join(run_folder::CONFIG) } else { path.to_owned() };
    let (document, faults) = loader.read(&file)?;
    StorageConfig::apply_early(&document, &file, &loader.overrides)?;
    Ok((file, document, faults))
}

fn take_files_of(loader: &JobLoader, run: &Path, document: &mut Value) -> Result<()> {
    let changes =
        loader.recipe_of(document).map(|recipe| recipe.files_of(document, run)).transpose()?;
    changes.iter().flatten().try_for_each(|change| change.apply(document)).or_bad_input()
}
