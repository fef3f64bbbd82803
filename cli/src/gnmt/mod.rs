//! GNMT: its config, its task and `baton translate`.

mod blueprint;
mod config;
mod family;
mod output;
mod task;
pub mod translate;
mod translator;

use baton_data::parallel::Vocabulary;
use baton_stages::gnmt;

use crate::config::Reader;

pub const READER: Reader = Reader {
    name: "GNMT",
    marks: &["base_model", "base_params", "encoder_params"],
    specimens: config::specimens,
    read: config::read,
    run_files: config::run_files,
    fit_for: |_, _| (),
};

/// Where a run keeps the source's and the target's vocabulary.
const RUN_VOCABULARIES: [&str; 2] = ["text/source.vocab", "text/target.vocab"];

/// Each as its group and its name.
const BLEU: [&str; 2] = ["translation", "BLEU"];
const LOSS: [&str; 2] = ["validation", "loss"];

const _: () = assert!(Vocabulary::START == gnmt::START && Vocabulary::END == gnmt::END);
