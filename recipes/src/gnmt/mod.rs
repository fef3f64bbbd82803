//! Implements GNMT's config, its task and `baton translate`.

mod architecture;
mod config;
mod output;
mod parallel;
mod task;
mod translate;
mod translator;

use baton_stages::gnmt;
use baton_trainer::Recipe;
use parallel::Vocabulary;

use crate::model::Model;

const NAME: &str = "GNMT";

pub const MODEL: Model = {
    let marks = &["base_model", "base_params", "encoder_params"];
    let mut recipe = Recipe::new(NAME, marks, config::read, task::open);
    (recipe.manual, recipe.kept_files) = ("docs/gnmt.md", config::kept_files);
    Model {
        commands: &[translate::COMMAND],
        ..Model::new(recipe, config::specimens, task::run_samples)
    }
};

/// A run keeps the source's and the target's vocabulary at these paths.
const RUN_VOCABULARIES: [&str; 2] = ["text/source.vocab", "text/target.vocab"];

/// A metric is given as its group and its name.
const BLEU: [&str; 2] = ["translation", "BLEU"];
const LOSS: [&str; 2] = ["validation", "loss"];

const _: () = assert!(Vocabulary::START == gnmt::START && Vocabulary::END == gnmt::END);
