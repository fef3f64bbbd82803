//! `baton embed` hands a trained model to the code of its own kind.

use anyhow::Result;
use baton_recipes::{EmbedRequest, MODELS, model_of};
use baton_trainer::trained::{ModelSource, Trained};
use baton_trainer::{JobLoader, Outcome};
use serde_json::Value;

pub fn run(loader: &JobLoader, source: &ModelSource, request: &EmbedRequest) -> Result<Outcome> {
    let embed_of = |document: &Value| model_of(document)?.embed.as_ref();
    let adapt =
        |document: &mut Value| embed_of(document).iter().for_each(|embed| (embed.adapt)(document));
    let trained = Trained::for_dataset(loader, source, "embed", &adapt)?;
    let Some(embed) = embed_of(&trained.job.document) else {
        let able =
            MODELS.iter().filter(|model| model.embed.is_some()).map(|model| model.recipe.name);
        return Err(trained.job.is_not_for(&Vec::from_iter(able).join(" and ")));
    };
    (embed.run)(&trained, request)
}
