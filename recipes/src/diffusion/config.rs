//! Reads one model's section of the config. The other model's is not read.

use std::path::PathBuf;

use baton_stages::diffusion::{auto_encoder, transformer};
use baton_trainer::config::{
    Curve, MAX_MICRO_BATCHES, NOT_NEGATIVE, RateSchedule, Section, StorageConfig, TrainerConfig,
    as_count, as_list, as_text,
};
use baton_trainer::{ConfigInput, ParsedConfig};
use serde_json::Value;
use tch::Kind;

use super::data::{Prefetch, tokens};
use super::network::Network;

pub const AUTO_ENCODER: &str = "diffusion_auto_encoder";
pub const TRANSFORMER: &str = "transformer_ardm";
/// `--model` sets this top-level key.
pub const CHOICE: &str = "model";

pub const METRIC_GROUP: &str = "held_out";
pub const METRICS: [&str; 3] = ["loss", "shuffled_loss", "baseline_loss"];

/// Data may move; its fingerprint is compared instead. The number of micro-batches is compared too.
const SAFE_TO_CHANGE: [&str; 12] = [
    "fs_type",
    "data_root_directory",
    "held_out_directory",
    "workers_per_node",
    "queue_depth",
    "dist_manager",
    "checkpoints",
    "ckpt_freq",
    "log_freq",
    "precision",
    "sample",
    "embed",
];

const MAX_WIDTH: usize = 65536;
const MAX_LAYERS: usize = 512;
const MAX_SIDE: usize = 4096;
const MAX_MESH_SIDE: usize = 4096;
const MAX_EXAMPLES: usize = 1 << 24;
pub const MAX_LENGTH: usize = 1 << 20;
pub const MAX_STEPS: usize = 10_000;

#[derive(Debug)]
pub struct DiffusionConfig {
    /// This is the name of the chosen model's section.
    pub section: &'static str,
    pub network: Network,
    pub loader: Loader,
    pub steps: u64,
    pub schedule: RateSchedule,
    pub sampling: Sampling,
    /// `baton embed` takes up to this many frames of a video.
    pub embedded_frames: usize,
    pub asks_for_a_tpu: bool,
}

#[derive(Debug)]
pub struct Loader {
    pub source: Source,
    pub held_out: Option<HeldOut>,
    pub shuffle: bool,
    /// A whole update has this many examples.
    pub batch_size: usize,
    pub prefetch: Prefetch,
}

#[derive(Debug)]
pub enum Source {
    Folder(PathBuf),
    /// This many clips are generated.
    Generated(usize),
}

#[derive(Debug)]
pub enum HeldOut {
    Folder(PathBuf),
    /// This many of the source's examples are held out.
    Examples(usize),
}

#[derive(Debug, Default)]
pub struct Sampling {
    /// The sampler takes this many steps.
    pub steps: usize,
    pub length: Option<usize>,
    pub prompt: Option<Vec<u32>>,
}

pub fn read(
    ConfigInput { root, pipeline, storage, .. }: ConfigInput,
) -> Result<ParsedConfig, String> {
    let name = chosen_model(root)?;
    let block = root.section(name);
    let (data, train) = (block.section("data_loader"), block.section("train"));
    let loader = Loader::read(&data, storage);

    let [data_parallel, depth, sharded] = read_mesh(&block.section("dist_manager"));
    if let Some(depth) = depth {
        pipeline.spread(depth, 1);
    }
    let parts = pipeline.micro_batches * data_parallel.unwrap_or(1) * sharded.unwrap_or(1);
    pipeline.micro_batches = parts.min(loader.batch_size).min(MAX_MICRO_BATCHES);

    let metrics = METRICS.map(|metric| format!("{METRIC_GROUP}@{metric}"));
    let mut trainer = TrainerConfig::read(&root.section("trainer"), &metrics);
    trainer.save_every_updates = trainer.save_every_updates.or(train.steps("ckpt_freq", 1));
    trainer.print_every_updates = train.steps("log_freq", 1);
    let precision = train.choice("precision", &[("32.32", Kind::Float), ("bf16", Kind::BFloat16)]);
    // The published configs give both models the same folder.
    let runs = storage.locate(&block.section("checkpoints"), "ckpt_root_directory", Some("exps"));

    let backends = [("tpu", true), ("cpu", false), ("gpu", false)];
    let asks_for_a_tpu = root.choice("backend", &backends) == Some(true);
    root.without_effect(&["backend", "tpu", "cpu", "gpu"]);

    let sample = block.section("sample");
    let mut sampling = Sampling {
        steps: sample.count("n_steps", 1..=MAX_STEPS).unwrap_or(20),
        ..Sampling::default()
    };
    let (network, embedded_frames) = if name == AUTO_ENCODER {
        let frames = block.section("embed").count("frames", 1..=1024);
        (Network::AutoEncoder(read_auto_encoder(&block)), frames.unwrap_or(8))
    } else {
        sampling.length = sample.count("latent_length", 1..=MAX_LENGTH);
        sampling.prompt = sample.parsed("prompt", "text, or a list of token ids", as_prompt);
        (Network::Transformer(read_transformer(&block.section("model"), &data)), 0)
    };
    train.require(&["lr", "total_steps"]);
    let peak = train.number("lr", NOT_NEGATIVE).unwrap_or_default();
    let [warm_up, cool_down] =
        ["warmup_steps", "decay_steps"].map(|key| train.steps(key, 0).unwrap_or(0) as f64);
    let steps = train.steps("total_steps", 1).unwrap_or(1);
    let schedule =
        RateSchedule::new(peak, Curve::Trapezoid { warm_up, cool_down, length: steps as f64 });

    let mut parsed = ParsedConfig::new(trainer);
    (parsed.precision, parsed.run_dir) =
        (precision.unwrap_or(Kind::Float), runs.map(|runs| runs.join(name)));
    if let Some(HeldOut::Folder(folder)) = &loader.held_out {
        parsed.shared_paths.push((data.path_of("held_out_directory"), folder.clone()));
    }
    if let Source::Folder(folder) = &loader.source {
        let takes_held_out = matches!(loader.held_out, Some(HeldOut::Examples(_)));
        let paths =
            if takes_held_out { &mut parsed.shared_paths } else { &mut parsed.training_paths };
        paths.push((data.path_of("data_root_directory"), folder.clone()));
    }
    let other = if name == AUTO_ENCODER { TRANSFORMER } else { AUTO_ENCODER };
    let total_steps = (cool_down == 0.0).then_some("total_steps");
    let keys = SAFE_TO_CHANGE.into_iter().chain([other]).chain(total_steps);
    parsed.keys_safe_to_change = keys.map(String::from).collect();
    Ok(parsed.with_model(DiffusionConfig {
        section: name,
        network,
        loader,
        steps,
        schedule,
        sampling,
        embedded_frames,
        asks_for_a_tpu,
    }))
}

fn chosen_model(root: &Section) -> Result<&'static str, String> {
    let present = [AUTO_ENCODER, TRANSFORMER].into_iter().filter(|name| root.value(name).is_some());
    let present: Vec<_> = present.collect();
    let options =
        present.iter().map(|name| format!("--model {name}")).collect::<Vec<_>>().join(" or ");
    match (root.text(CHOICE), &present[..]) {
        (_, []) => Err(format!("it needs the section `{AUTO_ENCODER}` or `{TRANSFORMER}`")),
        (None, &[only]) => Ok(only),
        (None, _) => Err(format!("it describes two models. Choose one with {options}")),
        (Some(given), _) => {
            let found = present.iter().find(|name| name.eq_ignore_ascii_case(given.trim()));
            found.copied().ok_or_else(|| format!("it has no model `{given:.80}`. Give {options}"))
        }
    }
}

fn read_mesh(block: &Section) -> [Option<usize>; 3] {
    let mesh = counts(block, "mesh_shape", "[dp, mp, fsdp]", MAX_MESH_SIDE);
    mesh.map_or([None; 3], |sides| sides.map(Some))
}

fn counts<'a, const N: usize>(
    block: &Section<'a>,
    key: &'a str,
    form: &str,
    most: usize,
) -> Option<[usize; N]> {
    let count = |value: &Value| as_count(value).filter(|count| (1..=most).contains(count));
    let expected = format!("{form}, each a whole number from 1 to {most}");
    block.parsed(key, &expected, |list| as_list(list, count)?.try_into().ok())
}

fn as_prompt(value: &Value) -> Option<Vec<u32>> {
    let ids = || as_list(value, |id| as_count(id)?.try_into().ok());
    as_text(value).map(|text| tokens(&text)).or_else(ids)
}

impl Loader {
    fn read(block: &Section, storage: &StorageConfig) -> Self {
        block.require(&["batch_size"]);
        let folder = storage.locate(block, "data_root_directory", None);
        let generated = block.count("generated_examples", 1..=MAX_EXAMPLES);
        if block.value("data_root_directory").is_some_and(|path| path != "") {
            block.without_effect(&["generated_examples"]);
        } else if block.value("generated_examples").is_none() {
            block
                .fault("data_root_directory", "is missing. Give a folder, or `generated_examples`");
        }
        // Asking twice would note a fault of `fs_type` twice.
        let held_out_folder = block
            .value("held_out_directory")
            .and_then(|_| storage.locate(block, "held_out_directory", None));
        // With one, no example would have another's latent or prompt to be scored with.
        let held_out_examples = block.count("held_out_examples", 2..=MAX_EXAMPLES);
        if held_out_folder.is_some() {
            block.without_effect(&["held_out_examples"]);
        }
        let held_out_folder = held_out_folder.map(HeldOut::Folder);
        Self {
            source: folder.map_or(Source::Generated(generated.unwrap_or(1)), Source::Folder),
            held_out: held_out_folder.or(held_out_examples.map(HeldOut::Examples)),
            shuffle: block.flag("shuffle").unwrap_or(false),
            batch_size: block.count("batch_size", 1..=1 << 20).unwrap_or(1),
            prefetch: Prefetch {
                workers: block.count("workers_per_node", 0..=256).unwrap_or(1),
                depth: block.count("queue_depth", 1..=4096).unwrap_or(10),
            },
        }
    }
}

fn read_auto_encoder(block: &Section) -> auto_encoder::Config {
    let (mut sizes, model) = (auto_encoder::Config::default(), block.section("model"));
    let sides = |block: &Section, key| {
        counts(block, key, "[width, height]", MAX_SIDE)
            .map(|sides: [_; 2]| sides.map(|side| side as i64))
    };
    sizes.resolution = sides(block, "resolution").unwrap_or(sizes.resolution);
    sizes.patch = sides(&model, "patch_size").unwrap_or(sizes.patch);
    if (0..2).any(|axis| sizes.resolution[axis] % sizes.patch[axis] != 0) {
        let auto_encoder::Config { resolution, patch, .. } = sizes;
        let fault =
            format!("is {resolution:?}, and must be a multiple of `model.patch_size` {patch:?}");
        block.fault("resolution", fault);
    }
    sizes.latent_channels =
        model.size("latent_channels", MAX_WIDTH).unwrap_or(sizes.latent_channels);
    let norms = [("row", auto_encoder::Norm::Row), ("channels", auto_encoder::Norm::Channels)];
    sizes.norm = model.choice("norm", &norms).unwrap_or(sizes.norm);
    for (key, half) in [("encoder", &mut sizes.encoder), ("decoder", &mut sizes.decoder)] {
        let block = model.section(key);
        let (width, by_k) = (block.size("width", MAX_WIDTH), block.size("k", MAX_WIDTH / 128));
        if width.is_some() && by_k.is_some() {
            block.fault("k", "and `width` both give the number of channels; keep one");
        }
        half.width = width.or(by_k.map(|k| 128 * k)).unwrap_or(half.width);
        half.layers = block.count("n_layers", 1..=MAX_LAYERS).unwrap_or(half.layers);
    }
    sizes
}

fn read_transformer(model: &Section, data: &Section) -> transformer::Config {
    let mut sizes = transformer::Config::default();
    sizes.width = model.count("res_dim", 3..=MAX_WIDTH).map_or(sizes.width, |width| width as i64);
    sizes.latent_width = model.size("io_dim", MAX_WIDTH).unwrap_or(sizes.latent_width);
    sizes.vocabulary = model.size("vocab", 1 << 24).unwrap_or(sizes.vocabulary);
    sizes.layers = model.count("n_layers", 1..=MAX_LAYERS).unwrap_or(sizes.layers);
    sizes.heads = model.size("n_head", 1024).unwrap_or(sizes.heads);
    sizes.hidden = model.size("mlp_dim", 4 * MAX_WIDTH).unwrap_or(sizes.hidden);
    sizes.key_width = model.size("qk_dim", 4096).unwrap_or(sizes.key_width);
    sizes.value_width = model.size("v_dim", 4096).unwrap_or(sizes.value_width);
    if sizes.key_width % 2 != 0 {
        let problem = format!("is {}, and rotary positions need an even number", sizes.key_width);
        model.fault("qk_dim", problem);
    }
    sizes.planned_tokens = data.count("max_tokens", 1..=MAX_LENGTH).unwrap_or(64) as u64;
    sizes.planned_latents = data.count("max_latents", 1..=MAX_LENGTH).unwrap_or(128) as u64;
    sizes
}
