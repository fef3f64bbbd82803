//! Pre-trains BERT from the configs of DeepSpeed's `bing_bert`.

mod config;
pub mod corpus;
mod deepspeed;
mod sequences;
mod task;
#[cfg(test)]
mod tests;
mod validation;

use anyhow::Result;
use baton_trainer::config::ANY_KEY;
use baton_trainer::{Job, Recipe};
use config::{BertConfig, KEPT_TOKENIZER, PhaseConfig, TOKEN_FILE};
use serde_json::{Value, json};

use crate::model::Model;

const NAME: &str = "BERT";

pub const MODEL: Model = {
    let mut recipe =
        Recipe::new(NAME, &["bert_model_config", "mixed_seq_training"], config::read, task::open);
    recipe.manual = "docs/bert.md";
    recipe.kept_files = |_, run| {
        let file = Some(run.join(KEPT_TOKENIZER)).filter(|file| file.is_file());
        Vec::from_iter(file.map(|file| (TOKEN_FILE.to_owned(), file)))
    };
    Model { options: &[deepspeed::option], ..Model::new(recipe, specimens, run_samples) }
};

fn specimens() -> Vec<Value> {
    let phases = json!({ANY_KEY: {"deepspeed": {}}});
    vec![
        json!({"mixed_seq_training": phases, "data": {"mixed_seq_datasets": {ANY_KEY: {ANY_KEY: ""}}}}),
    ]
}

fn run_samples(job: &Job) -> Result<Vec<f64>> {
    let samples = |phase: &PhaseConfig| phase.steps as f64 * phase.engine.batch as f64;
    Ok(job.model::<BertConfig>(NAME)?.phases.iter().map(samples).collect())
}
