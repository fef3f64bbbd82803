//! From a config file to a checked job, before any work is done.
//!
//! `pipeline`, `optimizer` and `trainer` read the blocks that every model has.

mod dialect;
mod document;
pub mod frozen;
mod learning_rate;
mod loader;
mod optimizer;
mod pipeline;
mod section;
#[cfg(test)]
mod tests;
mod trainer;

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use anyhow::Result;
pub use dialect::Dialect;
pub use document::{Override, read as read_document, read_with_faults};
pub use loader::LoaderConfig;
pub use optimizer::OptimizerConfig;
pub use pipeline::{PipelineConfig, SCHEDULES, parse_bytes};
use section::{Notes, Section};
use serde_json::Value;
pub use trainer::{Monitor, TrainerConfig};

use crate::fault::{OrBadInput, bad_input};

const FAULTS_SHOWN: usize = 100;

pub struct Config {
    /// The file it came from, for messages.
    pub file: PathBuf,
    /// The JSON with the overrides applied.
    pub document: Value,
    pub dialect: Dialect,
    pub name: String,
    pub seed: u64,
    pub frozen: frozen::FrozenConfig,
    pub optimizer: OptimizerConfig,
    pub trainer: TrainerConfig,
    pub pipeline: PipelineConfig,
    pub without_effect: Vec<String>,
}

impl Config {
    pub fn load(file: &Path, overrides: &[Override]) -> Result<Self> {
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
        if document.get("arch").is_none() {
            let file = file.display();
            return Err(bad_input!("{file}: it has no `arch`, so it is not a FrozenInTime config"));
        }
        if let Some(loaders) = document["data_loader"].as_array() {
            return Err(bad_input!(
                "{}: `data_loader` is a list of {}, and Baton takes one loader. Keep one of them, or list their files in one `Manifest`",
                file.display(),
                loaders.len()
            ));
        }
        let notes = RefCell::new(Notes { faults, ..Notes::default() });
        let root = Section::root(&document, &notes);
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let name = root.text("name").unwrap_or_else(|| stem.into_owned());
        let dialect = Dialect::of(&document);
        let mut pipeline = PipelineConfig::read(&root);
        let seed = root.count("seed", 0..=usize::MAX).or(pipeline.random_seed).unwrap_or(0) as u64;
        let mut frozen = frozen::FrozenConfig::read(&root, dialect);
        if let Some(devices) = dialect.read_devices(&root) {
            pipeline.spread(devices, frozen.cut_batches(devices));
        }
        let optimizer = OptimizerConfig::read(&root, dialect);
        let trainer = TrainerConfig::read(&root, &frozen.metric_names(), dialect);
        drop(root);
        let Notes { faults, without_effect } = notes.into_inner();
        refuse(file, &faults)?;
        let file = file.to_owned();
        Ok(Self {
            file,
            document,
            dialect,
            name,
            seed,
            frozen,
            optimizer,
            trainer,
            pipeline,
            without_effect,
        })
    }

    /// Names every path that does not exist. A resumed run no longer needs its first weights.
    pub fn check_paths(&self, resuming: bool) -> Result<()> {
        let mut paths: Vec<_> =
            self.frozen.loaders().flat_map(|loader| loader.folders.clone()).collect();
        if let (Some(path), false) = (&self.frozen.load_checkpoint, resuming) {
            paths.insert(0, (frozen::LOAD_CHECKPOINT.to_owned(), path.clone()));
        }
        // The original dialect's two loaders have the same keys.
        paths.sort_by(|a, b| a.0.cmp(&b.0));
        paths.dedup();
        self.refuse_absent(paths)
    }

    /// Names every one of these keys whose path does not exist.
    pub fn refuse_absent(&self, paths: Vec<(String, PathBuf)>) -> Result<()> {
        let fault = |(key, path): (String, PathBuf)| {
            let path = path.display().to_string();
            let what = if path.contains('<') && path.contains('>') {
                "is a placeholder"
            } else {
                "does not exist"
            };
            let or_none =
                if key == frozen::LOAD_CHECKPOINT { ", or leave PATH empty for none" } else { "" };
            format!("`{key}`: {path} {what}. Give yours with --set {key}=PATH{or_none}")
        };
        refuse(
            &self.file,
            &paths.into_iter().filter(|(_, path)| !path.exists()).map(fault).collect::<Vec<_>>(),
        )
    }

    /// An error about one key, found after the config was read.
    pub fn fault(&self, key: &str, what: impl std::fmt::Display) -> anyhow::Error {
        bad_input!("{}: `{key}`: {what}", self.file.display())
    }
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
