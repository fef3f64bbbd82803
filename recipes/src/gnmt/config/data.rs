//! Reads `data_layer` and `data_layer_params`, in each of the three blocks that have them.

use std::path::{Path, PathBuf};

use baton_trainer::config::Section;
use serde_json::Value;

use super::{class, repeated};
use crate::gnmt::RUN_VOCABULARIES;
use crate::gnmt::parallel::{MARKS, Reversal};

const PARAMS: &str = "data_layer_params";
const TEXT_KEYS: [&str; 2] = ["source_file", "target_file"];
const VOCABULARY_KEYS: [&str; 2] = ["src_vocab_file", "tgt_vocab_file"];
const PADDING_KEY: &str = "pad_vocab_to_eight";
const LOADING_KEYS: [&str; 3] =
    ["map_parallel_calls", "prefetch_buffer_size", "shuffle_buffer_size"];

const MAX_LENGTH: usize = 4096;
/// This is the `max_length` of the published `infer_params`.
const DEFAULT_LENGTH: usize = 512;

/// Holds a config key, and the file that it names.
pub type Named = (String, PathBuf);

#[derive(Debug)]
pub struct DataLayer {
    /// It is `None` only for translation, which can read standard input.
    pub source: Option<Source>,
    pub delimiter: String,
    /// This length counts both marks, `<S>` and `</S>`.
    pub max_length: usize,
    pub shuffles: bool,
}

#[derive(Debug)]
pub enum Source {
    /// These are the source's file and the target's. Translation has only the first.
    Files(Vec<Named>),
    Reversal(Reversal),
}

/// These are the vocabularies of `train_params`, which the weights belong to.
#[derive(Debug)]
pub enum Vocabularies {
    Files { files: [Named; 2], pads_to_eight: bool },
    Reversal(Reversal),
}

impl DataLayer {
    /// Reads the layer of `train_params`. It also returns the vocabularies, and whether the data
    /// repeats.
    pub fn for_training(block: &Section, folder: Option<&Path>) -> (Self, Vocabularies, bool) {
        let params = block.section(PARAMS);
        let mut layer = Self::read(block, &params, folder, &TEXT_KEYS);
        layer.shuffles = params.flag("shuffle").unwrap_or(true);
        let vocabularies = match &layer.source {
            Some(Source::Reversal(reversal)) => Vocabularies::Reversal(reversal.clone()),
            _ => Vocabularies::Files {
                files: VOCABULARY_KEYS.map(|key| file(&params, key, folder)),
                pads_to_eight: params.flag(PADDING_KEY).unwrap_or(false),
            },
        };
        (layer, vocabularies, params.flag("repeat").unwrap_or(true))
    }

    /// Reads the layer of `eval_params` or `infer_params`, whichever `name` says.
    pub fn for_decoding(
        block: &Section,
        name: &str,
        document: &Value,
        folder: Option<&Path>,
        training: &Self,
    ) -> Self {
        let params = block.section(PARAMS);
        let texts = match name {
            "eval_params" if block.is_present() => &TEXT_KEYS[..],
            _ if params.value(TEXT_KEYS[0]).is_some() => &TEXT_KEYS[..1],
            _ => &[],
        };
        let mut layer = Self::read(block, &params, folder, texts);
        if params.value("delimiter").is_none() {
            layer.delimiter.clone_from(&training.delimiter);
        }
        params.without_effect(&["shuffle", "repeat"]);
        params.without_effect(&TEXT_KEYS[texts.len().max(1)..]);
        let of_training = &document["train_params"][PARAMS];
        repeated(&params, &[VOCABULARY_KEYS[0], VOCABULARY_KEYS[1], PADDING_KEY], of_training);
        match (&layer.source, &training.source) {
            (Some(Source::Reversal(_)), _) if name == "infer_params" => {
                block.fault("data_layer", "must be \"ParallelTextDataLayer\", or be left out");
            }
            (Some(Source::Reversal(own)), Some(Source::Reversal(other)))
                if own.symbols != other.symbols =>
            {
                params.fault("symbols", format!("must be {}, as in training", other.symbols));
            }
            (Some(Source::Reversal(_)), Some(Source::Reversal(_))) => {}
            (Some(Source::Reversal(_)), _) => {
                let problem = "is \"StringReversal\", so that of `train_params` must be too";
                block.fault("data_layer", problem);
            }
            _ => {}
        }
        layer
    }

    /// Lists the layer's files, each with its key.
    pub fn files(&self) -> &[Named] {
        match &self.source {
            Some(Source::Files(files)) => files,
            _ => &[],
        }
    }

    /// Reads what all three blocks share. `texts` are the keys of the files that the layer needs,
    /// unless its data is generated.
    fn read(
        block: &Section,
        params: &Section,
        folder: Option<&Path>,
        texts: &[&'static str],
    ) -> Self {
        let layers = [("ParallelTextDataLayer", false), ("StringReversal", true)];
        if class(block, "data_layer", &layers) == Some(true) {
            let reversal = read_reversal(params);
            let (delimiter, max_length) = (" ".to_owned(), reversal.lengths.end() + MARKS);
            let source = Some(Source::Reversal(reversal));
            return Self { source, delimiter, max_length, shuffles: false };
        }
        params.without_effect(&LOADING_KEYS);
        let delimiter =
            params.parsed("delimiter", "text that is not empty, such as \" \"", |value| {
                value.as_str().filter(|text| !text.is_empty())
            });
        let files: Vec<_> = texts.iter().map(|key| file(params, key, folder)).collect();
        let source = (!files.is_empty()).then_some(Source::Files(files));
        let delimiter = delimiter.unwrap_or(" ").to_owned();
        let given = params.count("max_length", MARKS + 1..=MAX_LENGTH);
        Self { source, delimiter, max_length: given.unwrap_or(DEFAULT_LENGTH), shuffles: false }
    }
}

fn read_reversal(params: &Section) -> Reversal {
    params.require(&["pairs", "shortest", "longest"]);
    let shortest = params.count("shortest", 1..=DEFAULT_LENGTH - MARKS).unwrap_or(1);
    let longest = params.count("longest", shortest..=DEFAULT_LENGTH - MARKS).unwrap_or(shortest);
    Reversal {
        pairs: params.count("pairs", 1..=1_000_000).unwrap_or(1),
        symbols: params.count("symbols", 2..=65_536).unwrap_or(10),
        lengths: shortest..=longest,
    }
}

/// Reads the path under a key that must be there. A relative path is taken from the `folder`.
fn file(params: &Section, key: &'static str, folder: Option<&Path>) -> Named {
    if params.value(key).is_none_or(|value| value == "") {
        params.fault(key, "is missing");
    }
    let path = location(params, key).unwrap_or_default();
    let folder = folder.filter(|_| !path.to_string_lossy().contains("://"));
    (params.path_of(key), folder.map_or_else(|| path.clone(), |folder| folder.join(&path)))
}

/// Reads the path under `key`. A path with a variable that is not set stays as it is written. So it
/// fails only the commands that need it, and a run translates on a machine that has none of its data.
pub fn location(block: &Section, key: &'static str) -> Option<PathBuf> {
    match block.value(key)?.as_str() {
        Some(text) if shellexpand::full(text).is_err() => Some(text.into()),
        _ => block.path(key),
    }
}

/// Lists the run's own copy of a vocabulary for each key of the config that names one.
pub fn kept_files(document: &Value, run: &Path) -> Vec<(String, PathBuf)> {
    let mut files = Vec::new();
    for block in ["train_params", "eval_params", "infer_params"] {
        for (key, name) in VOCABULARY_KEYS.into_iter().zip(RUN_VOCABULARIES) {
            // The path is made absolute, so that `data_root` does not go before it.
            let own = std::path::absolute(run.join(name)).ok().filter(|path| path.is_file());
            let own = own.filter(|_| !document[block][PARAMS][key].is_null());
            files.extend(own.map(|path| (format!("{block}.{PARAMS}.{key}"), path)));
        }
    }
    files
}
