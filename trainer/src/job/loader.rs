//! Turns a config file into a checked job, before any work is done.

use std::cell::RefCell;
use std::path::Path;

use anyhow::Result;
use baton_data::storage::is_remote;
use baton_data::text::Lines;
use serde_json::Value;

use super::Job;
use super::recipe::{Parts, Recipe};
use crate::bad_input;
use crate::config::{Notes, Override, StorageConfig, read_with_faults, refuse};
use crate::error::OrBadInput;
use crate::session::Session;

/// Loads the configs of some recipes, as jobs of one session.
#[derive(Clone)]
#[non_exhaustive]
pub struct JobLoader {
    /// The jobs run here.
    pub session: Session,
    /// These change every config that is loaded, in order.
    pub overrides: Vec<Override>,
    recipes: Vec<Recipe>,
}

impl JobLoader {
    /// Makes a loader. A config goes to the first of the `recipes` that finds one of its marks in it.
    pub fn new(session: &Session, recipes: &[Recipe]) -> Self {
        Self { session: session.clone(), overrides: Vec::new(), recipes: recipes.into() }
    }

    /// Reads a file in a folder or a bucket. It fails with all of the config's faults at once.
    pub fn load(&self, file: &Path) -> Result<Job> {
        if is_remote(file) {
            StorageConfig::apply_early(&Value::Null, file, &self.overrides)?;
        }
        if file.join(crate::model_folder::DESCRIPTION).is_file() {
            return Err(bad_input!(
                "{0} is an exported model, and this needs a config with data. Name the folder there as \
                 the first weights, as `baton init DATA --from {0}` does",
                file.display()
            ));
        }
        let (document, faults) = self.read(file)?;
        self.checked(document, faults, file)
    }

    /// Takes a config that is in memory. Messages call it `file`.
    pub fn load_document(&self, document: Value, file: &Path) -> Result<Job> {
        self.checked(document, Vec::new(), file)
    }

    /// Reads a config's JSON. It also returns the faults in single keys, to be shown with the
    /// config's others.
    pub(crate) fn read(&self, file: &Path) -> Result<(Value, Vec<String>)> {
        read_with_faults(file).or_bad_input().map_err(|error| match self.recipe_in_python(file) {
            Some(Recipe { name, manual, .. }) => bad_input!(
                "{}: it is a config for {name} in Python, and Baton reads JSON. {manual} says how to convert it",
                file.display()
            ),
            None => error,
        })
    }

    fn recipe_in_python(&self, file: &Path) -> Option<&Recipe> {
        let mut lines = Lines::open(file).ok()?;
        let mut assigned =
            || Some(lines.next_line().ok()??.split_once(" =").map(|it| it.0.to_owned()));
        let names = std::iter::from_fn(&mut assigned).take(1000).flatten();
        names.into_iter().find_map(|name| self.recipes.iter().find(|it| it.marks.contains(&&*name)))
    }

    pub(crate) fn recipe_of(&self, document: &Value) -> Option<&Recipe> {
        self.recipes.iter().find(|recipe| recipe.reads(document))
    }

    /// Applies the overrides and makes the job. `faults` are those found so far.
    pub(crate) fn checked(
        &self,
        mut document: Value,
        mut faults: Vec<String>,
        file: &Path,
    ) -> Result<Job> {
        for change in &self.overrides {
            faults.extend(change.apply(&mut document).err().map(|fault| fault.to_string()));
        }
        let Some(&recipe) = self.recipe_of(&document) else {
            let recipes = self.recipes.iter();
            let marks =
                recipes.map(|it| format!("`{}` ({})", it.marks.first().unwrap_or(&""), it.name));
            return Err(bad_input!(
                "{}: it describes no model that Baton knows, since it has none of {}",
                file.display(),
                Vec::from_iter(marks).join(", ")
            ));
        };
        let notes = RefCell::new(Notes { faults, ..Notes::default() });
        let Parts { name, seed, pipeline, storage, parsed } = recipe
            .parse(&document, &notes)
            .map_err(|fault| bad_input!("{}: {fault}", file.display()))?;
        let Notes { faults, without_effect, .. } = notes.into_inner();
        refuse(file, &faults)?;
        storage.apply();
        let name =
            name.unwrap_or_else(|| file.file_stem().unwrap_or_default().to_string_lossy().into());
        let in_save_dir = parsed.trainer.save_dir.as_ref().map(|folder| folder.join(&name));
        let run_dir = in_save_dir.or(parsed.run_dir.clone());
        Ok(Job {
            session: self.session.clone(),
            file: file.to_owned(),
            document,
            run_dir: run_dir.unwrap_or_else(|| Path::new("exps").join(&name)),
            name,
            seed,
            pipeline,
            usual_tokens: None,
            without_effect,
            parsed,
            recipe,
        })
    }
}
