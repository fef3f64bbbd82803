//! OpenSeq2Seq's config as JSON. The keys of its `base_params` are at the top level, beside
//! `train_params`, `eval_params` and `infer_params`.

mod data;
mod model;
mod optimizer;
#[cfg(test)]
mod tests;

use baton_runtime::Optimizer;
use baton_stages::gnmt::{self, Beam};
pub use data::{DataLayer, Source, Vocabularies, run_files};
pub use optimizer::Schedule;
use serde_json::{Value, json};
use tch::Kind;

use super::{BLEU, LOSS};
use crate::config::section::{NOT_NEGATIVE, Section};
use crate::config::{Blocks, MAX_MICRO_BATCHES, Reading, TrainerConfig};

pub const MAX_BEAM_WIDTH: usize = 1024;
const MAX_ROWS: usize = 1 << 16;

#[derive(Debug)]
pub struct GnmtConfig {
    /// But for the sizes of the vocabularies.
    pub model: gnmt::Config,
    pub vocabularies: Vocabularies,
    pub training: Mode,
    pub validation: Option<Mode>,
    pub inference: Mode,
    pub optimizer: Optimizer,
    pub schedule: Schedule,
    /// In updates that were applied.
    pub max_steps: Option<u64>,
    pub epochs: Option<u64>,
}

/// One of `train_params`, `eval_params` and `infer_params`.
#[derive(Debug)]
pub struct Mode {
    /// Of a micro-batch.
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

pub fn read(Blocks { document, root, pipeline, .. }: Blocks) -> Result<Reading, String> {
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
    let family = GnmtConfig {
        model: model::read(root, training.data.max_length),
        vocabularies,
        training,
        validation,
        inference,
        optimizer: optimizer::read(root, precision),
        schedule: Schedule::read(root, max_steps),
        max_steps,
        epochs: if repeats { epochs } else { Some(1) },
    };
    let (trainer, run_dir) = (read_trainer(root), data::location(root, "logdir"));
    Ok(Reading { family: Box::new(family), trainer, precision, run_dir })
}

/// A key of the `trainer` block wins over the published one.
fn read_trainer(root: &Section) -> TrainerConfig {
    let metrics = [BLEU, LOSS].map(|metric| metric.join("@"));
    let trainer = TrainerConfig::read(&root.section("trainer"), &metrics);
    let every = |key| root.steps(key, 1);
    TrainerConfig {
        save_every_updates: trainer.save_every_updates.or(every("save_checkpoint_steps")),
        validate_every_updates: trainer.validate_every_updates.or(every("eval_steps")),
        print_every_updates: every("print_loss_steps"),
        example_every_updates: every("print_samples_steps"),
        ..trainer
    }
}

/// As published, the block repeats the decoder's sizes, which are those of `trained` all the same.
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

/// For keys that only the `original` block decides. One with another value is said to have no effect.
fn repeated(block: &Section, keys: &[&'static str], original: &Value) {
    for key in keys {
        if block.value(key).is_some_and(|value| *value != original[key]) {
            block.without_effect(&[key]);
        }
    }
}

/// A Python name as text, with or without the modules before it.
fn class<T: Copy>(block: &Section, key: &'static str, options: &[(&str, T)]) -> Option<T> {
    let name = block.value(key)?.as_str().and_then(|name| name.trim().rsplit('.').next());
    let found =
        options.iter().find(|option| name.is_some_and(|name| name.eq_ignore_ascii_case(option.0)));
    // Where none fits, this notes the fault.
    found.map(|option| option.1).or_else(|| block.choice(key, options))
}
