//! Finds a trained model's weights and config, and puts the model on the devices.

use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_runtime::{Model, Pipeline, TensorFile};
use serde_json::{Value, json};
use tch::Tensor;
use tracing::{info, warn};

use crate::args::{InferenceArguments, MachineArguments};
use crate::config::{
    Config, Inference, Override, StorageConfig, fit_for, read_with_faults, run_files,
};
use crate::fault::OrBadInput;
use crate::frozen::published_sizes;
use crate::run_folder::{self, Pick};
use crate::setup::{Purpose, Setup, Workload};
use crate::train::Task;
use crate::{files, fingerprints, ranks};

/// Those of `pipeline` that were chosen for training's devices.
const PLACEMENT_KEYS: [&str; 5] =
    ["pipelined_layers", "num_devices", "num_IPUs", "available_memory_proportion", "device_memory"];

pub struct Trained {
    pub config: Config,
    /// `None` if nothing has been trained yet.
    pub weights: Option<TensorFile>,
}

impl Trained {
    /// For the config's inference set. Without `--checkpoint`, the weights are those of the run that
    /// holds the config, else of the run that the config names, else its `load_checkpoint`.
    /// The ranks meet here.
    pub fn for_dataset(arguments: &InferenceArguments, inference: Inference) -> Result<Self> {
        let overrides = &arguments.machine.changes.all();
        let (file, mut document, faults) = read_config(&arguments.config, overrides)?;
        fit_for(&mut document, inference);
        let load = |document| Config::checked(document, faults.clone(), &file, overrides);
        let if_saved = |run: PathBuf| anyhow::Ok(run_folder::newest(&run)?.map(|_| run));
        let given = match &arguments.checkpoint {
            Some(checkpoint) => Some(checkpoint.clone()),
            None => run_folder::of_config(&file).map_or(Ok(None), if_saved)?,
        };
        let weights = match given {
            Some(checkpoint) => Some(open_weights(&checkpoint)?),
            None => {
                let config = load(document.clone())?;
                let named_run = if_saved(config.run_dir.clone())?;
                match (named_run, config.family.first_checkpoint()) {
                    (Some(run), _) => Some(open_weights(&run)?),
                    (None, Some((key, path))) => {
                        config.refuse_absent(vec![(key.to_owned(), path.to_owned())])?;
                        Some(open_weights(path)?)
                    }
                    (None, None) => None,
                }
            }
        };
        let mut with_files = document.clone();
        if let Some(run) =
            weights.as_ref().map_or(Ok(None), |it| run_folder::of_weights(it.path()))?
        {
            take_files_of(&run, &mut with_files)?;
        }
        let mut trained = Self { config: load(with_files)?, weights };
        // The ranks compare this, and each may have its copy of those files in another place.
        overrides.iter().try_for_each(|change| change.apply(&mut document)).or_bad_input()?;
        trained.config.document = document;
        let command = format!("{inference:?}").to_lowercase();
        let asked = json!({"the command": command, "the checkpoint": trained.checkpoint()});
        ranks::join(&trained.config, &arguments.machine, asked)?;
        Ok(trained)
    }

    /// For files that no dataset lists, with the layers balanced over the devices. The config is
    /// the one given, else that of the checkpoint's run, else the published one.
    pub fn for_files(
        checkpoint: &Path,
        config: Option<&Path>,
        overrides: &[Override],
    ) -> Result<(Config, TensorFile)> {
        StorageConfig::apply_early(&Value::Null, checkpoint, overrides)?;
        let given = config.map(|config| read_config(config, overrides)).transpose()?;
        let weights = open_weights(checkpoint)?;
        let run = run_folder::of_weights(weights.path())?;
        let (file, mut document, faults) = match (given, &run) {
            (Some(given), _) => given,
            (None, Some(run)) => read_config(run, overrides)?,
            (None, None) => {
                let document = published_sizes::document(&weights)?;
                warn!(
                    "a weights file does not say how its frames were prepared, so the published \
                     tokenizer, crop and normalisation (ImageNet's) are assumed. If it was trained with \
                     others, as with configs/finetune.json, searches will be worse: give that --config"
                );
                (weights.path().to_owned(), document, Vec::new())
            }
        };
        fit_for(&mut document, Inference::Files);
        for key in PLACEMENT_KEYS {
            let forget = Override::new(&format!("pipeline.{key}"), Value::Null);
            forget.apply(&mut document).or_bad_input()?;
        }
        if let Some(run) = run {
            take_files_of(&run, &mut document)?;
        }
        Ok((Config::checked(document, faults, &file, overrides)?, weights))
    }

    /// The task's model with these weights, ready to run its inference set.
    pub fn pipeline(&self, task: &dyn Task, machine: &MachineArguments) -> Result<Pipeline> {
        fingerprints::compare_between_ranks(task)?;
        let mut model = task.model()?;
        let weights = match &self.weights {
            Some(file) => {
                model.skip_initialisation();
                task.weights_in(&model, file)?
            }
            None => {
                warn!(
                    "{} has no checkpoint, so this is the untrained model that a run starts from. \
                     Give a trained one with --checkpoint",
                    self.config.run_dir.display()
                );
                task.first_weights(&model)?
            }
        };
        on_devices(&self.config, machine, model, task.workloads()?, weights)
    }

    /// For a command's JSON.
    pub fn checkpoint(&self) -> Option<String> {
        self.weights.as_ref().map(|file| file.path().display().to_string())
    }
}

pub fn on_devices(
    config: &Config,
    machine: &MachineArguments,
    model: Model,
    workloads: Vec<Workload>,
    weights: impl IntoIterator<Item = (String, Tensor)>,
) -> Result<Pipeline> {
    let setup =
        Setup::new(config, machine, model, workloads, machine.threads_or_default(), Purpose::Run)?;
    info!("{}", setup.describe());
    setup.checked_plans()?;
    let mut pipeline = setup.pipeline(&setup.split)?;
    for (name, weight) in weights {
        pipeline.set_weight(&name, &weight)?;
    }
    Ok(pipeline)
}

fn open_weights(checkpoint: &Path) -> Result<TensorFile> {
    let file = run_folder::weights(checkpoint, Pick::BestElseNewest)?;
    info!("Loading {}", file.path().display());
    Ok(file)
}

/// `path` may be a run's folder. Returns the file, its contents, and the faults found so far.
/// Buckets are then reached as it says.
fn read_config(path: &Path, overrides: &[Override]) -> Result<(PathBuf, Value, Vec<String>)> {
    StorageConfig::apply_early(&Value::Null, path, overrides)?;
    let file =
        if files::is_folder(path)? { path.join(run_folder::CONFIG) } else { path.to_owned() };
    let (document, faults) = read_with_faults(&file).or_bad_input()?;
    StorageConfig::apply_early(&document, &file, overrides)?;
    Ok((file, document, faults))
}

fn take_files_of(run: &Path, document: &mut Value) -> Result<()> {
    run_files(document, run)?.iter().try_for_each(|change| change.apply(document)).or_bad_input()
}
