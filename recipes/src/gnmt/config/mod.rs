//! Reads OpenSeq2Seq's config as JSON. The keys of its `base_params` are at the top level, beside
//! `train_params`, `eval_params` and `infer_params`.

mod data;
mod model;
mod optimizer;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use baton_runtime::Optimizer;
use baton_stages::gnmt::{self, Beam};
use baton_trainer::config::{
    MAX_MICRO_BATCHES, NOT_NEGATIVE, RateSchedule, Section, TrainerConfig,
};
use baton_trainer::{ConfigInput, ParsedConfig};
pub use data::{DataLayer, Source, Vocabularies, kept_files};
use serde_json::{Value, json};
use tch::Kind;

use super::{BLEU, LOSS};

pub const MAX_BEAM_WIDTH: usize = 1024;
const MAX_ROWS: usize = 1 << 16;

/// Data may move; its fingerprint is compared instead.
const SAFE_TO_CHANGE: [&str; 14] = [
    "data_root",
    "source_file",
    "target_file",
    "src_vocab_file",
    "tgt_vocab_file",
    "logdir",
    "dtype",
    "num_epochs",
    "eval_steps",
    "save_checkpoint_steps",
    "print_loss_steps",
    "print_samples_steps",
    "eval_params.batch_size_per_gpu",
    "infer_params",
];

#[derive(Debug)]
pub struct GnmtConfig {
    /// The sizes of the model's vocabularies are not set yet.
    pub model: gnmt::Config,
    pub vocabularies: Vocabularies,
    pub training: Mode,
    pub validation: Option<Mode>,
    pub inference: Mode,
    pub optimizer: Optimizer,
    pub schedule: RateSchedule,
    /// This limit counts the updates that were applied.
    pub max_steps: Option<u64>,
    pub epochs: Option<u64>,
}

/// Holds one of `train_params`, `eval_params` and `infer_params`.
#[derive(Debug)]
pub struct Mode {
    /// A micro-batch has this many rows.
    pub rows: usize,
    pub data: DataLayer,
    pub beam: Beam,
}

pub fn specimens() -> Vec<Value> {
    let stack = json!({"initializer": "random_uniform_initializer"});
    let with_data = |layer| {
        let mode = json!({"data_layer": layer});
        json!({
            "lr_policy": "exp_decay",
            "encoder_params": stack,
            "decoder_params": stack,
            "train_params": mode,
            "eval_params": mode,
            "infer_params": {},
        })
    };
    ["StringReversal", "ParallelTextDataLayer"].map(with_data).into()
}

pub fn read(
    ConfigInput { document, root, pipeline, .. }: ConfigInput,
) -> Result<ParsedConfig, String> {
    if document.get("base_params").is_some() {
        let fix = "Move its keys to the top level, as configs/gnmt.json has them";
        return Err(format!("`base_params` is no key of the JSON config. {fix}"));
    }
    root.require(&["batch_size_per_gpu", "encoder_params", "decoder_params", "train_params"]);
    root.without_effect(&["use_horovod", "save_summaries_steps", "summaries"]);
    class(root, "base_model", &[("Text2Text", ())]);
    pipeline.micro_batches *= root.count("num_gpus", 1..=MAX_MICRO_BATCHES).unwrap_or(1);
    if pipeline.micro_batches > MAX_MICRO_BATCHES {
        let limit =
            format!("times the pipeline's micro-batches must be at most {MAX_MICRO_BATCHES}");
        root.fault("num_gpus", limit);
    }

    let rows = root.count("batch_size_per_gpu", 1..=MAX_ROWS).unwrap_or(1);
    let folder = data::location(root, "data_root");
    let mode = |block: &Section, data, beam| Mode {
        rows: block.count("batch_size_per_gpu", 1..=MAX_ROWS).unwrap_or(rows),
        data,
        beam,
    };
    let block = root.section("train_params");
    let (data, vocabularies, repeats) = DataLayer::for_training(&block, folder.as_deref());
    let training = mode(&block, data, Beam::GREEDY);
    let [validation, inference] = ["eval_params", "infer_params"].map(|name| {
        let block = root.section(name);
        let data =
            DataLayer::for_decoding(&block, name, document, folder.as_deref(), &training.data);
        mode(&block, data, read_beam(&block, &document["decoder_params"]))
    });
    let validation = root.value("eval_params").map(|_| validation);

    let (max_steps, epochs) = (root.steps("max_steps", 1), root.steps("num_epochs", 1));
    if repeats && root.value("max_steps").or(root.value("num_epochs")).is_none() {
        root.fault("max_steps", "is missing. Give it, or `num_epochs`");
    }
    if !repeats {
        root.without_effect(&["num_epochs"]);
    }
    let precisions = [
        ("float32", Kind::Float),
        ("mixed", Kind::Half),
        ("float16", Kind::Half),
        ("bfloat16", Kind::BFloat16),
    ];
    let precision = class(root, "dtype", &precisions).unwrap_or(Kind::Float);
    let (model, optimizer) =
        (model::read(root, training.data.max_length), optimizer::read(root, precision));
    let (schedule, spans_the_run) = optimizer::read_schedule(root, max_steps);
    let epochs = if repeats { epochs } else { Some(1) };
    let gnmt = GnmtConfig {
        model,
        vocabularies,
        training,
        validation,
        inference,
        optimizer,
        schedule,
        max_steps,
        epochs,
    };
    let mut parsed = ParsedConfig::new(read_trainer(root));
    (parsed.precision, parsed.run_dir) = (precision, data::location(root, "logdir"));
    parsed.training_paths = gnmt.training.data.files().into();
    let held_out = gnmt.validation.as_ref().map_or(&[][..], |mode| mode.data.files());
    parsed.shared_paths = [held_out, gnmt.vocabulary_files()].concat();
    let length = (!spans_the_run).then_some("max_steps");
    parsed.keys_safe_to_change =
        SAFE_TO_CHANGE.into_iter().chain(length).map(String::from).collect();
    Ok(parsed.with_model(gnmt))
}

impl GnmtConfig {
    /// Lists the keys of the vocabularies, with their files.
    pub fn vocabulary_files(&self) -> &[(String, PathBuf)] {
        if let Vocabularies::Files { files, .. } = &self.vocabularies { files } else { &[] }
    }
}

/// Reads the `trainer` block. Its keys win over the published ones that mean the same.
fn read_trainer(root: &Section) -> TrainerConfig {
    let metrics = [BLEU, LOSS].map(|metric| metric.join("@"));
    let mut trainer = TrainerConfig::read(&root.section("trainer"), &metrics);
    let every = |key| root.steps(key, 1);
    trainer.save_every_updates = trainer.save_every_updates.or(every("save_checkpoint_steps"));
    trainer.validate_every_updates = trainer.validate_every_updates.or(every("eval_steps"));
    trainer.print_every_updates = every("print_loss_steps");
    trainer.example_every_updates = every("print_samples_steps");
    trainer
}

/// Reads the settings of the search. As published, the block repeats the decoder's sizes, but those
/// of `trained` count.
fn read_beam(block: &Section, trained: &Value) -> Beam {
    let decoders =
        [("RNNDecoderWithAttention", false), ("BeamSearchRNNDecoderWithAttention", true)];
    let (searches, params) = (class(block, "decoder", &decoders), block.section("decoder_params"));
    params.count("PAD_SYMBOL", 0..=0);
    repeated(&params, &model::DECODER_KEYS, trained);
    if searches == Some(false) {
        params.without_effect(&["beam_width", "length_penalty"]);
        return Beam::GREEDY;
    }
    Beam {
        width: params.count("beam_width", 1..=MAX_BEAM_WIDTH).unwrap_or(1),
        length_penalty: params.number("length_penalty", NOT_NEGATIVE).unwrap_or(0.0),
    }
}

/// Accepts keys that only the `original` block decides. One with another value is reported to have no
/// effect.
fn repeated(block: &Section, keys: &[&'static str], original: &Value) {
    for key in keys {
        if block.value(key).is_some_and(|value| *value != original[key]) {
            block.without_effect(&[key]);
        }
    }
}

/// Reads the name of a Python class, with or without the modules before it, as one of the `options`.
fn class<T: Copy>(block: &Section, key: &'static str, options: &[(&str, T)]) -> Option<T> {
    let name = block.value(key)?.as_str().and_then(|name| name.trim().rsplit('.').next());
    let found =
        options.iter().find(|option| name.is_some_and(|name| name.eq_ignore_ascii_case(option.0)));
    // Where none fits, this notes the fault.
    found.map(|option| option.1).or_else(|| block.choice(key, options))
}
