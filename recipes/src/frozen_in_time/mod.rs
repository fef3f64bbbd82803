//! Trains FrozenInTime for video-text retrieval, and searches clips with it.

mod architecture;
mod check;
mod clips;
mod config;
mod crews;
mod demo;
mod embed;
mod embedding;
mod feed;
mod first_weights;
mod gallery;
mod init;
mod loading;
mod matches;
mod mix;
mod parts;
mod prepare;
mod published_sizes;
mod search;
mod task;
mod trained;
mod validation;

use baton_stages::frozen_in_time::weights::published_names;
use baton_trainer::Recipe;
use baton_trainer::config::RateSchedule;
use serde_json::{Value, json};

use crate::model::{Embed, Model};

pub const MODEL: Model = {
    let mut recipe = Recipe::new(config::NAME, &["arch"], config::read, task::open);
    recipe.manual = "docs/published.md";
    recipe.kept_files = |_, home| Vec::from_iter(trained::kept_files(home));
    Model {
        commands: &[
            demo::COMMAND,
            init::COMMAND,
            prepare::COMMAND,
            search::index::COMMAND,
            search::COMMAND,
            search::answer::COMMAND,
        ],
        adapt_for_eval: trained::drop_training_set,
        adapt_for_export: trained::forget_sets,
        embed: Some(Embed { adapt: trained::drop_training_set, run: embed::run }),
        check: Some(check::run),
        draw_findings: gallery::draw,
        // An index's lone text tower is none, and neither is an optimizer's state.
        is_export: |file| {
            let has = |tower| file.shapes().keys().any(|name| name.starts_with(tower));
            has("text_model.") && (has("video_model.") || has("vision_model."))
        },
        // Its trainers wrap the names in prefixes.
        export_names: |file| {
            let is_own = file.shapes().keys().any(|name| name.contains("video_model."));
            is_own.then(|| published_names(file))
        },
        ..Model::new(recipe, specimens, task::run_samples)
    }
};

fn specimens() -> Vec<Value> {
    let with_schedule =
        |name| json!({"lr_scheduler": {"type": name}, "data_loader": {"inference": {}}});
    RateSchedule::names().map(with_schedule).chain([json!({"n_gpu": 1})]).collect()
}
