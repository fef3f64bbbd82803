//! Reads the config of DeepSpeed's `bing_bert`.

use std::path::PathBuf;

use baton_stages::bert;
use baton_trainer::config::{
    BELOW_ONE, Curve, MAX_MICRO_BATCHES, NOT_NEGATIVE, POSITIVE, Ramp, RateSchedule, SHARE,
    Section, TrainerConfig,
};
use baton_trainer::{ConfigInput, ParsedConfig};

use super::deepspeed::{self, DeepSpeed, MAX_BATCH};
use super::validation;
use crate::bert::corpus::Sampling;

pub const TOKEN_FILE: &str = "bert_token_file";
pub const MODEL_FILE: &str = "bert_model_file";
pub const LOAD_CHECKPOINT: &str = "load_checkpoint";
/// A run keeps its tokenizer at this path in its folder.
pub const KEPT_TOKENIZER: &str = "text/tokenizer.json";
/// This name asks for generated data in place of a vocabulary or a corpus.
pub const GENERATED: &str = "synthetic";

const SAFE_TO_CHANGE: [&str; 10] = [
    TOKEN_FILE,
    MODEL_FILE,
    LOAD_CHECKPOINT,
    "mixed_seq_datasets",
    "data_path_prefix",
    "validation_data_path_prefix",
    "validation.path",
    "num_workers",
    "async_worker",
    "steps_per_print",
];

const MAX_WIDTH: usize = 65536;
const MAX_LAYERS: usize = 512;
const MAX_TOKENS: usize = 65536;

#[derive(Debug)]
pub struct BertConfig {
    /// The model's vocabulary size is not set yet.
    pub model: bert::Config,
    pub vocabulary: String,
    /// This names a Hugging Face model to start from.
    pub pretrained: Option<String>,
    pub load_checkpoint: Option<PathBuf>,
    /// The phases go from the shortest sequences to the longest. There is at least one.
    pub phases: Vec<PhaseConfig>,
    pub validation: Option<Source>,
    pub validation_samples: usize,
}

#[derive(Debug)]
pub struct PhaseConfig {
    pub length: usize,
    pub most_masks: usize,
    pub corpora: Vec<Source>,
    pub epochs: u64,
    pub steps: u64,
    pub schedule: RateSchedule,
    pub engine: DeepSpeed,
    pub workers: usize,
}

/// Names a corpus, with its key in the config.
#[derive(Debug)]
pub struct Source {
    pub key: String,
    /// It is `None` for generated text.
    pub path: Option<PathBuf>,
}

impl Source {
    fn read<'a>(block: &Section<'a>, key: &'a str, prefix: &Option<PathBuf>) -> Option<Self> {
        let given =
            Some(block.path(key)?).filter(|path| !path.as_os_str().eq_ignore_ascii_case(GENERATED));
        let path = given.map(|path| prefix.clone().unwrap_or_default().join(path));
        Some(Self { key: block.path_of(key), path })
    }
}

pub fn read(ConfigInput { root, pipeline, .. }: ConfigInput) -> Result<ParsedConfig, String> {
    root.require(&[TOKEN_FILE, "bert_model_config"]);
    let use_pretrain = root.flag("use_pretrain").unwrap_or(false);
    match use_pretrain {
        true => root.require(&[MODEL_FILE]),
        false => root.without_effect(&[MODEL_FILE]),
    }
    let mut model = read_model(&root.section("bert_model_config"), use_pretrain);
    let mut phases = read_phases(root, model.positions as usize);
    let Some(first) = phases.first() else {
        return Err("`mixed_seq_training` has no phase. Give one under its sequence length, such as \"128\"".to_owned());
    };
    let (precision, print_every) = (first.engine.precision, first.engine.print_every);
    if phases.iter().any(|phase| phase.engine.precision != precision) {
        let problem = "has phases of different precisions; give all the same `fp16` and `bf16`";
        root.fault("mixed_seq_training", problem);
    }
    for PhaseConfig { engine, .. } in &mut phases {
        engine.batch *= pipeline.micro_batches;
        if pipeline.micro_batches > 1 && engine.batch.div_ceil(engine.rows) > MAX_MICRO_BATCHES {
            let problem =
                format!("multiplies the micro-batches past the limit of {MAX_MICRO_BATCHES}");
            root.fault(pipeline.block, problem);
        }
    }
    model.lengths = phases.iter().map(|phase| phase.length).collect();

    let mut trainer =
        TrainerConfig::read(&root.section("trainer"), &validation::metric_names(&model.lengths));
    trainer.save_period.get_or_insert(1);
    trainer.print_every_updates = print_every;
    let held_out = root.section("validation");
    if held_out.is_present() {
        held_out.require(&["path"]);
    }
    let bert = BertConfig {
        model,
        vocabulary: root.expanded(TOKEN_FILE).unwrap_or_default(),
        pretrained: root.expanded(MODEL_FILE).filter(|_| use_pretrain),
        load_checkpoint: root.path(LOAD_CHECKPOINT),
        phases,
        validation: Source::read(&held_out, "path", &root.path("validation_data_path_prefix")),
        validation_samples: held_out.count("max_samples", 1..=1 << 20).unwrap_or(8192),
    };
    let (mut parsed, last) = (ParsedConfig::new(trainer), &bert.phases[bert.phases.len() - 1]);
    let path = |source: &Source| Some((source.key.clone(), source.path.clone()?));
    parsed.precision = precision;
    parsed.training_paths =
        bert.phases.iter().flat_map(|phase| &phase.corpora).filter_map(path).collect();
    parsed.shared_paths = bert.validation.iter().filter_map(path).collect();
    parsed.first_checkpoint =
        bert.load_checkpoint.clone().map(|path| (LOAD_CHECKPOINT.to_owned(), path));
    // An earlier phase's length decides where the next begins.
    let length = format!("mixed_seq_training.{}.num_epochs", last.length);
    parsed.keys_safe_to_change =
        SAFE_TO_CHANGE.map(String::from).into_iter().chain([length]).collect();
    Ok(parsed.with_model(bert))
}

fn read_model(block: &Section, is_pretrained: bool) -> bert::Config {
    block.without_effect(&["vocab_size_or_config_json_file"]);
    block.choice("hidden_act", &[("gelu", ())]);
    let mut model = bert::Config::default();
    model.width = block.size("hidden_size", MAX_WIDTH).unwrap_or(model.width);
    model.heads = block.size("num_attention_heads", MAX_WIDTH).unwrap_or(model.heads);
    model.hidden = block.size("intermediate_size", 4 * MAX_WIDTH).unwrap_or(4 * model.width);
    model.layers = block.count("num_hidden_layers", 1..=MAX_LAYERS).unwrap_or(model.layers);
    model.positions = block.size("max_position_embeddings", MAX_TOKENS).unwrap_or(model.positions);
    model.segments =
        block.count("type_vocab_size", 2..=MAX_TOKENS).map_or(model.segments, |rows| rows as i64);
    model.dropout = block.number("hidden_dropout_prob", BELOW_ONE).unwrap_or(model.dropout);
    model.attention_dropout =
        block.number("attention_probs_dropout_prob", BELOW_ONE).unwrap_or(model.attention_dropout);
    model.deviation = block.number("initializer_range", POSITIVE).unwrap_or(model.deviation);
    model.epsilon = block.number("layer_norm_eps", POSITIVE).unwrap_or(model.epsilon);
    model.normalises_first =
        block.choice("layer_norm", &[("pre", true), ("post", false)]).unwrap_or(!is_pretrained);
    if model.width % model.heads != 0 {
        let (width, heads) = (model.width, model.heads);
        let problem =
            format!("is {width}, and must be a multiple of `num_attention_heads` ({heads})");
        block.fault("hidden_size", problem);
    }
    model
}

fn read_phases(root: &Section, positions: usize) -> Vec<PhaseConfig> {
    let (data, all) = (root.section("data"), root.section("mixed_seq_training"));
    data.without_effect(&["flags"]);
    let (datasets, prefix) = (data.section("mixed_seq_datasets"), root.path("data_path_prefix"));
    let (shared, mut shared_is_used) = (DeepSpeed::read(&root.section(deepspeed::BLOCK)), false);
    let mut phases = Vec::new();
    for key in all.names().into_iter().filter(|key| all.value(key).is_some()) {
        let (block, sources) = (all.section(key), datasets.section(key));
        let is_length = |length: &usize| {
            (Sampling::SHORTEST..=positions).contains(length) && length.to_string() == key
        };
        let length = key.parse().ok().filter(is_length).unwrap_or_else(|| {
            let (least, most) =
                (Sampling::SHORTEST, format!("`max_position_embeddings` ({positions})"));
            all.fault(key, format!("must be named by a sequence length from {least} to {most}"));
            positions
        });
        let names = sources.names().into_iter();
        let mut corpora =
            Vec::from_iter(names.filter_map(|name| Source::read(&sources, name, &prefix)));
        corpora.sort_by(|a, b| a.key.cmp(&b.key));
        if corpora.is_empty() {
            datasets.fault(key, "names no corpus. Give one as \"NAME\": \"FOLDER\"");
        }
        let own = block.section(deepspeed::BLOCK);
        shared_is_used |= !own.is_present();
        let mut engine = if own.is_present() { DeepSpeed::read(&own) } else { shared.clone() };
        if let Some(rows) = block.count("micro_batch_size", 1..=MAX_BATCH) {
            engine.rows = rows.min(engine.batch);
            if engine.batch.div_ceil(rows) > MAX_MICRO_BATCHES {
                block.fault(
                    "micro_batch_size",
                    format!("makes more than the limit of {MAX_MICRO_BATCHES} micro-batches"),
                );
            }
        }
        let optimizer = &mut engine.optimizer;
        optimizer.weight_decay =
            block.number("weight_decay", NOT_NEGATIVE).unwrap_or(optimizer.weight_decay);
        let workers = block.count("num_workers", 0..=1024).unwrap_or(0);
        let most_masks = block.count("max_predictions_per_seq", 1..=MAX_TOKENS).unwrap_or(80);
        let epochs = block.steps("num_epochs", 1).unwrap_or(u64::MAX);
        let (schedule, steps) = read_schedule(&block);
        let workers = workers.max(block.flag("async_worker").unwrap_or(true).into());
        let phase =
            PhaseConfig { length, most_masks, corpora, epochs, steps, schedule, engine, workers };
        phases.push(phase);
    }
    if !shared_is_used {
        root.without_effect(&[deepspeed::BLOCK]);
    }
    let mut unused = datasets.names();
    unused.retain(|key| !all.keys().contains(key) || all.value(key).is_none());
    datasets.without_effect(&unused);
    phases.sort_by_key(|phase| phase.length);
    phases
}

/// Reads a phase's learning-rate schedule and its number of steps.
fn read_schedule(phase: &Section) -> (RateSchedule, u64) {
    let ramps = [
        ("LE", Ramp::LinearExponential),
        ("EE", Ramp::SquareExponential),
        ("EP", Ramp::Polynomial),
    ];
    let ramp = phase.choice("lr_schedule", &ramps).unwrap_or(Ramp::LinearExponential);
    phase.require(&["learning_rate", "total_training_steps", "warmup_proportion"]);
    match ramp {
        Ramp::Polynomial => phase.without_effect(&["decay_rate", "decay_step"]),
        _ => phase.require(&["decay_rate", "decay_step"]),
    }
    let peak = phase.number("learning_rate", NOT_NEGATIVE).unwrap_or_default();
    let offset = phase.number("lr_offset", NOT_NEGATIVE).unwrap_or(0.0);
    let steps = phase.steps("total_training_steps", 1).unwrap_or(1);
    let share = phase.number("warmup_proportion", 0.0..=1.0).unwrap_or_default();
    let gamma = phase.number("decay_rate", SHARE).unwrap_or(1.0);
    let period = phase.number("decay_step", POSITIVE).unwrap_or(1.0);
    let curve = Curve::Ramp { ramp, share, length: steps as f64, gamma, period, offset };
    (RateSchedule::new(peak, curve), steps)
}
