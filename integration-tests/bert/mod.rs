//! Tests BERT pre-training.

mod full_size;
mod numbers;
mod runs;

use crate::support::{Scratch, repository};

/// Makes a scratch folder in which `bert.json` is the project's tiny config.
fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.link("bert.json", &repository("configs/bert-tiny.json"));
    scratch
}

/// Returns the options that give both phases of the tiny config this corpus.
fn on_corpus(path: &str) -> String {
    [24, 48]
        .map(|length| format!("--set data.mixed_seq_datasets.{length}.animals={path}"))
        .join(" ")
}
