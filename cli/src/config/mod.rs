//! From a config file to a checked job, before any work is done.
//!
//! `pipeline`, `storage` and `trainer` read the blocks that every model has, and `family` hands the
//! rest to the model's own reader.

mod dialect;
mod document;
mod family;
pub mod frozen;
mod learning_rate;
mod loader;
mod optimizer;
mod pipeline;
#[cfg(test)]
mod reference_tests;
mod schema;
pub mod section;
mod storage;
#[cfg(test)]
mod tests;
mod trainer;

use std::any::Any;
use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::storage::{exists, is_remote};
pub use dialect::Dialect;
pub use document::{Override, read as read_document, read_with_faults, remove_key};
use family::READERS;
pub use family::{Blocks, Family, Inference, Outline, Reader, Reading, Tokens, Use};
pub use loader::LoaderConfig;
pub use optimizer::{OptimizerConfig, read_loss_scaling};
pub use pipeline::{MAX_MICRO_BATCHES, PipelineConfig, SCHEDULES, parse_bytes};
pub use schema::schema;
use section::{Notes, Section};
use serde_json::Value;
pub use storage::StorageConfig;
use tch::Kind;
pub use trainer::{Monitor, TrainerConfig};

use crate::fault::{OrBadInput, bad_input};
use crate::run_folder;

const FAULTS_SHOWN: usize = 100;

pub struct Config {
    /// The file it came from, for messages.
    pub file: PathBuf,
    /// The JSON with the overrides applied.
    pub document: Value,
    pub name: String,
    pub seed: u64,
    pub family: Box<dyn Family>,
    family_name: &'static str,
    /// Of matrix products, on a device that is fast at it.
    pub precision: Kind,
    /// Unless `--out` names another.
    pub run_dir: PathBuf,
    pub trainer: TrainerConfig,
    pub pipeline: PipelineConfig,
    pub without_effect: Vec<String>,
}

impl Config {
    pub fn load(file: &Path, overrides: &[Override]) -> Result<Self> {
        if is_remote(file) {
            StorageConfig::apply_early(&Value::Null, file, overrides)?;
        }
        let (document, faults) = read_with_faults(file).or_bad_input()?;
        Self::checked(document, faults, file, overrides)
    }

    /// Fails with all of the config's faults at once.
    pub fn from_document(document: Value, file: &Path, overrides: &[Override]) -> Result<Self> {
        Self::checked(document, Vec::new(), file, overrides)
    }

    /// `faults` are those found so far.
    pub fn checked(
        mut document: Value,
        mut faults: Vec<String>,
        file: &Path,
        overrides: &[Override],
    ) -> Result<Self> {
        for change in overrides {
            faults.extend(change.apply(&mut document).err().map(|fault| fault.to_string()));
        }
        let Some(reader) = reader_of(&document) else {
            let marks = READERS.map(|reader| format!("`{}` ({})", reader.marks[0], reader.name));
            return Err(bad_input!(
                "{}: it describes no model that Baton knows, since it has none of {}",
                file.display(),
                marks.join(", ")
            ));
        };
        let notes = RefCell::new(Notes { faults, ..Notes::default() });
        let Parts { name, seed, pipeline, storage, reading } =
            Parts::read(&reader, &document, &notes)
                .map_err(|fault| bad_input!("{}: {fault}", file.display()))?;
        let Reading { family, trainer, precision, run_dir } = reading;
        let Notes { faults, without_effect, .. } = notes.into_inner();
        refuse(file, &faults)?;
        storage.apply();
        let name =
            name.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().into());
        let in_save_dir = trainer.save_dir.as_ref().map(|folder| folder.join(&name));
        Ok(Self {
            file: file.to_owned(),
            document,
            run_dir: in_save_dir.or(run_dir).unwrap_or_else(|| Path::new("exps").join(&name)),
            name,
            seed,
            family,
            family_name: reader.name,
            precision,
            trainer,
            pipeline,
            without_effect,
        })
    }

    /// The same, but reading the run's own tokenizer or vocabulary. The document stays as it is.
    pub fn with_files_of(self, run: &Path) -> Result<Self> {
        let config = Self::from_document(
            self.document.clone(),
            &self.file,
            &run_files(&self.document, run)?,
        )?;
        Ok(Self { document: self.document, ..config })
    }

    /// The config's model as that which a command is for, which `name` names.
    pub fn family_as<F: Family>(&self, name: &str) -> Result<&F> {
        (&*self.family as &dyn Any).downcast_ref().ok_or_else(|| {
            let (file, found) = (self.file.display(), self.family_name);
            bad_input!("this command is for {name}, and {file} describes {found}")
        })
    }

    pub fn frozen(&self) -> Result<&frozen::FrozenConfig> {
        self.family_as(frozen::READER.name)
    }

    /// Opens the task, after naming every path that does not exist.
    pub fn open(&self, purpose: Use) -> Result<Box<dyn crate::train::Task + '_>> {
        self.check_paths(purpose)?;
        self.family.open(self, purpose)
    }

    pub fn check_paths(&self, purpose: Use) -> Result<()> {
        let mut paths = self.family.paths(purpose);
        let first = self.family.first_checkpoint().filter(|_| purpose == Use::NewRun);
        paths.extend(first.map(|(key, path)| (key.to_owned(), path.to_owned())));
        // Two sets may have the same keys.
        paths.sort();
        paths.dedup();
        self.refuse_absent(paths)
    }

    /// Names every one of these keys whose path does not exist.
    pub fn refuse_absent(&self, paths: Vec<(String, PathBuf)>) -> Result<()> {
        let fault = |(key, path): (String, PathBuf)| {
            let (found, path) = (exists(&path), path.display().to_string());
            let what = match found {
                Ok(true) => return None,
                _ if path.contains('<') && path.contains('>') => "is a placeholder",
                Ok(false) => "does not exist",
                Err(error) => return Some(format!("`{key}`: {path}: {error}")),
            };
            let is_optional = self.family.first_checkpoint().is_some_and(|(first, _)| first == key);
            let or_none = if is_optional { ", or leave PATH empty for none" } else { "" };
            Some(format!("`{key}`: {path} {what}. Give yours with --set {key}=PATH{or_none}"))
        };
        refuse(&self.file, &paths.into_iter().filter_map(fault).collect::<Vec<_>>())
    }

    /// An error about one key, found after the config was read.
    pub fn fault(&self, key: &str, what: impl std::fmt::Display) -> anyhow::Error {
        bad_input!("{}: `{key}`: {what}", self.file.display())
    }
}

/// All that a document says. It may be used only if the notes have no fault.
#[derive(Debug)]
struct Parts {
    name: Option<String>,
    seed: u64,
    pipeline: PipelineConfig,
    storage: StorageConfig,
    reading: Reading,
}

impl Parts {
    fn read(reader: &Reader, document: &Value, notes: &RefCell<Notes>) -> Result<Self, String> {
        let root = Section::root(document, notes);
        // For editors.
        root.text("$schema");
        let name = root.text("name");
        let (mut pipeline, storage) = (PipelineConfig::read(&root), StorageConfig::read(&root));
        let seed = root.count("seed", 0..=usize::MAX).or(pipeline.random_seed).unwrap_or(0) as u64;
        let blocks = Blocks { document, root: &root, pipeline: &mut pipeline, storage: &storage };
        let reading = (reader.read)(blocks)?;
        Ok(Self { name, seed, pipeline, storage, reading })
    }
}

fn reader_of(document: &Value) -> Option<Reader> {
    READERS.into_iter().find(|reader| reader.marks.iter().any(|key| document.get(key).is_some()))
}

/// The changes with which a config reads the tokenizer or vocabulary that a run's weights learned.
/// That needs no hub and no other folder.
pub fn run_files(document: &Value, run: &Path) -> Result<Vec<Override>> {
    let run = run_folder::with_text(run)?;
    let files = reader_of(document).map(|reader| (reader.run_files)(document, &run));
    let change = |(key, path): (String, PathBuf)| {
        Some(Override::new(&key, literal_path(&path).ok()?.into()))
    };
    Ok(files.into_iter().flatten().filter_map(change).collect())
}

/// See [`Reader::fit_for`].
pub fn fit_for(document: &mut Value, inference: Inference) {
    if let Some(reader) = reader_of(document) {
        (reader.fit_for)(document, inference);
    }
}

/// A path as a config must spell it, where one dollar sign would start a variable.
pub fn literal_path(path: &Path) -> Result<String> {
    let text = path.to_str().ok_or_else(|| bad_input!("{} must have a UTF-8 path", path.display()));
    Ok(text?.replace('$', "$$"))
}

fn refuse(file: &Path, faults: &[String]) -> Result<()> {
    match faults {
        [] => Ok(()),
        [fault] => Err(bad_input!("{}: {fault}", file.display())),
        _ => Err(bad_input!(
            "{} has {} faults:\n  {}{}",
            file.display(),
            faults.len(),
            faults[..faults.len().min(FAULTS_SHOWN)].join("\n  "),
            if faults.len() > FAULTS_SHOWN { "\n  ..." } else { "" }
        )),
    }
}
