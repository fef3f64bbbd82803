//! Reads the blocks that describe FrozenInTime and its data.

mod batch;
mod dialect;
pub mod image_text;
mod loader;
mod optimizer;
mod source;
#[cfg(test)]
mod tests;
mod text;

use std::num::NonZeroU32;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::weights::Inflation;
use baton_stages::frozen_in_time::{LossKind, Negatives, Towers, VideoConfig};
use baton_stages::retrieval::{Metrics, Ties};
use baton_trainer::config::{POSITIVE, SHARE, Section, TrainerConfig, as_choice, as_list, as_text};
use baton_trainer::{ConfigInput, Job, ParsedConfig};
pub use dialect::Dialect;
use image_text::Padding;
pub use loader::LoaderConfig;
use loader::{MAX_FRAME_SIDE, MAX_FRAMES};
pub use optimizer::GROUP_RATES;
use optimizer::OptimizerConfig;
pub use source::{IMAGE_SETS, SOURCE_KEYS, of_shards};
use tch::Kind;
use text::TextParams;

pub const NAME: &str = "FrozenInTime";
pub const TEXT_MODEL: &str = "arch.args.text_params.model";
pub const IMAGE_TEXT_MODEL: &str = "arch.args.image_text_model";
/// `init` and `index` start from this.
pub const DEFAULT_MODEL: &str = "google/siglip-base-patch16-224";
pub const LOAD_CHECKPOINT: &str = "arch.args.load_checkpoint";
pub const FREEZE: &str = "arch.args.freeze";
pub const METRIC_GROUPS: [&str; 2] = ["t2v_metrics", "v2t_metrics"];
/// The validation loss has this group and name among the metrics.
pub const VALIDATION_LOSS: [&str; 2] = ["validation", "loss"];

/// A resume does not warn of changes to these keys. Data may move, since its fingerprint is compared
/// instead.
const SAFE_TO_CHANGE: [&str; 12] = [
    "arch.precision",
    LOAD_CHECKPOINT,
    "arch.args.load_temporal_fix",
    "arch.args.video_params.pretrained",
    "arch.args.video_params.weights",
    "arch.args.text_params.pretrained",
    TEXT_MODEL,
    IMAGE_TEXT_MODEL,
    "val_batch_size",
    "num_workers",
    "data_dir",
    "metadata_dir",
];

const MAX_WIDTH: usize = 65536;
pub const MAX_LAYERS: usize = 512;
const MAX_TOKENS: usize = 65536;
const MAX_VOCABULARY: usize = 1 << 24;

/// Each `arch_config` has a patch size, and a ViT that `pretrained` loads by default.
const BACKBONES: [(&str, (i64, &str)); 2] = [
    ("base_patch16_224", (16, "google/vit-base-patch16-224")),
    ("base_patch32_224", (32, "google/vit-base-patch32-224-in21k")),
];

/// These keys of `video_params` describe the published video tower alone.
const VIT_KEYS: [&str; 8] = [
    "arch_config",
    "patch_size",
    "img_size",
    "embed_dim",
    "num_heads",
    "num_layers",
    "time_init",
    "weights",
];

/// Each loss has its usual temperature.
const LOSSES: [(&str, (LossKind, f64)); 3] = [
    ("CrossEntropy", (LossKind::CrossEntropy, 0.07)),
    ("NormSoftmaxLoss", (LossKind::NormSoftmax, 0.05)),
    ("Sigmoid", (LossKind::Sigmoid, 0.1)),
];

#[derive(Debug, Clone)]
pub struct FrozenInTimeConfig {
    pub dialect: Dialect,
    /// A published text tower is not sized yet: see [`TextParams::size`].
    pub model: frozen_in_time::Config,
    pub text: TextParams,
    /// This is the hub name or the folder of the video tower to start from.
    pub vit: Option<String>,
    /// It is set if [`TextParams::model`] is a SigLIP or a CLIP, and so gives both towers.
    pub is_image_text: bool,
    pub padding: Option<Padding>,
    /// This has the config with what such a model's files say, once those have been read. Reading a
    /// config opens no other file, since a run may have its own copies.
    completed: OnceLock<Box<Self>>,
    /// These are the loss and the temperature, as far as the config names them.
    pub named_loss: (Option<LossKind>, Option<f64>),
    pub load_checkpoint: Option<PathBuf>,
    pub inflation: Inflation,
    pub freeze: Vec<String>,
    precision: Kind,
    /// There is at least one. Several take turns, an update at a time.
    pub training: Vec<LoaderConfig>,
    /// Validation scores each. The first is the one that `embed` and the report show.
    pub inference: Vec<LoaderConfig>,
    /// These are some of [`METRIC_GROUPS`].
    pub metrics: Vec<&'static str>,
    /// If validation has a loss, this has the pairs in a batch for each inference loader, or for none.
    pub validation_loss_pairs: Vec<usize>,
    pub ties: Ties,
    pub optimizer: OptimizerConfig,
    pub epochs: u64,
    pub max_samples_per_epoch: usize,
}

pub fn read(
    ConfigInput { document, root, pipeline, .. }: ConfigInput,
) -> Result<ParsedConfig, String> {
    let (dialect, block) = (Dialect::of(document), root.section("trainer"));
    let mut settings = FrozenInTimeConfig::read(root, &block, dialect);
    if let Some(devices) = dialect.read_devices(root) {
        pipeline.spread(devices, settings.cut_batches(devices));
    }
    settings.recut(root, pipeline);
    if let Negatives::RunInBatch(run) = settings.model.negatives
        && settings.training.iter().all(|loader| loader.has_whole_runs(run.get() as usize))
    {
        settings.model.negatives = Negatives::RunInMicroBatch(run);
    }
    block.without_effect(&["run_name", "neptune"]);
    let mut trainer = TrainerConfig::read(&block, &settings.metric_names());
    trainer.save_period.get_or_insert(1);
    trainer.init_val |= dialect == Dialect::Original && block.value("init_val").is_none();
    trainer.max_failed_share =
        block.number("max_failed_share", SHARE).unwrap_or(trainer.max_failed_share);
    let mut parsed = ParsedConfig::new(trainer);
    (parsed.precision, parsed.freeze_key) = (settings.precision, FREEZE);
    parsed
        .training_paths
        .extend(settings.training.iter().flat_map(|loader| loader.folders.clone()));
    parsed.shared_paths.extend(settings.inference.iter().flat_map(|loader| loader.folders.clone()));
    parsed.first_checkpoint =
        settings.load_checkpoint.clone().map(|path| (LOAD_CHECKPOINT.to_owned(), path));
    let epochs = (!settings.optimizer.schedule.spans_the_run()).then_some("trainer.epochs");
    let own_block = settings
        .inference
        .iter()
        .filter(|loader| settings.training.iter().all(|it| it.key != loader.key));
    let batch = own_block.map(|loader| format!("{}.batch_size", loader.key));
    parsed.keys_safe_to_change =
        SAFE_TO_CHANGE.into_iter().chain(epochs).map(String::from).chain(batch).collect();
    Ok(parsed.with_model(settings))
}

impl FrozenInTimeConfig {
    pub fn of(job: &Job) -> Result<&Self> {
        let written: &Self = job.model(NAME)?;
        if !written.is_image_text {
            return Ok(written);
        }
        if written.completed.get().is_none() {
            let fault = |error| job.fault(IMAGE_TEXT_MODEL, format!("{error:#}"));
            let _ = written.completed.set(written.with_model_files().map_err(fault)?.into());
        }
        Ok(written.completed.get().expect("it has just been set"))
    }

    /// Adds an image-text model's sizes and its preparation of frames.
    fn with_model_files(&self) -> Result<Self> {
        let (mut whole, source) = (self.clone(), &self.text.model);
        let model = &mut whole.model;
        whole.padding = image_text::size(source, model)?;
        model.text.dropout = self.text.dropout.unwrap_or(model.text.dropout);
        model.text.attention_dropout =
            self.text.attention_dropout.unwrap_or(model.text.attention_dropout);
        if model.towers == Towers::Siglip
            && self.dialect == Dialect::Graphcore
            && self.named_loss.0.is_none()
        {
            let (_, (kind, temperature)) = LOSSES[2];
            (model.loss, model.temperature) = (kind, self.named_loss.1.unwrap_or(temperature));
        }
        let own = image_text::transform(source, model)?;
        (model.video.norm_mean, model.video.norm_std) = (own.norm_mean, own.norm_std);
        for LoaderConfig { transform, .. } in whole.training.iter_mut().chain(&mut whole.inference)
        {
            (transform.resize, transform.input_res) = (own.resize, own.input_res);
            (transform.norm_mean, transform.norm_std) = (own.norm_mean, own.norm_std);
            transform.center_crop = own.center_crop;
        }
        Ok(whole)
    }

    /// Returns the key that names the text model.
    pub fn text_model_key(&self) -> &'static str {
        if self.is_image_text { IMAGE_TEXT_MODEL } else { TEXT_MODEL }
    }

    fn read(root: &Section, trainer: &Section, dialect: Dialect) -> Self {
        let original = dialect == Dialect::Original;
        let arch = root.section("arch");
        arch.choice("type", &[("FrozenInTime", ())]);
        let args = arch.section("args");
        let mut model = frozen_in_time::Config::default();
        let (video_params, text_params) =
            (args.section("video_params"), args.section("text_params"));
        let mut vit = read_video(&video_params, &mut model.video);
        let (mut text, source) =
            (TextParams::read(&text_params), args.expanded("image_text_model"));
        let is_image_text = source.is_some();
        model.video.attends_over_time = video_params.flag("time_attention").unwrap_or(true);
        if let Some(source) = source {
            args.without_effect(&["projection_dim", "projection"]);
            text_params.without_effect(&["model", "max_length", "num_layers"]);
            video_params.without_effect(&VIT_KEYS);
            (vit, text.model) = (vit.map(|_| source.clone()), source);
            // Its files say which of the two it is.
            model.towers = Towers::Siglip;
        } else if !model.video.attends_over_time {
            video_params.fault("time_attention", "can be false only with `image_text_model`");
        }
        model.projection_dim =
            args.size("projection_dim", MAX_WIDTH).unwrap_or(model.projection_dim);
        model.projects =
            args.choice("projection", &[("minimal", true), ("", false)]).unwrap_or(true);
        if !model.projects {
            args.without_effect(&["projection_dim"]);
            model.projection_dim = model.video.width;
        }
        if original {
            model.text.epsilon = 1e-12;
        }
        let named_loss = read_loss(&root.section("loss"), &mut model, original);

        let [training, inference] = LoaderConfig::read_all(root, dialect, &model);
        model.video.planned_frames = training.iter().map(|it| it.frames as i64).max().unwrap_or(1);
        // Only training sends bytes.
        let statistics = |it: &LoaderConfig| (it.transform.norm_mean, it.transform.norm_std);
        (model.video.norm_mean, model.video.norm_std) = statistics(&training[0]);
        for other in training.iter().filter(|it| statistics(it) != statistics(&training[0])) {
            let problem =
                format!("must have the `norm_mean` and `norm_std` of `{}`", training[0].key);
            root.fault(&format!("{}.tsfm_params", other.key), problem);
        }

        let inflations = [
            ("zeros", Inflation::Zeros),
            ("interp", Inflation::Nearest),
            ("bilinear", Inflation::Linear),
        ];
        let precisions = [
            ("32.32", Kind::Float),
            ("16.16", Kind::Half),
            ("16.32", Kind::Half),
            ("bf16", Kind::BFloat16),
        ];
        let metrics =
            root.parsed("metrics", "a list of \"t2v_metrics\", \"v2t_metrics\" or both", |list| {
                let group = |name: &_| as_choice(name, &METRIC_GROUPS.map(|group| (group, group)));
                as_list(list, group).filter(|groups| !groups.is_empty())
            });
        let has_loss = original && model.loss == LossKind::NormSoftmax;
        let loss_pairs = |set: usize| {
            let Some(loader) = inference.get(set) else { return training[0].batch_size };
            let beside = training.iter().find(|it| it.entry() == loader.entry());
            beside.filter(|it| it.key != loader.key).unwrap_or(loader).batch_size
        };
        let sets_with_loss = if has_loss { inference.len().max(1) } else { 0 };
        let precision = if original { Kind::Float } else { Kind::Half };
        let ties = [("averaged", Ties::Averaged), ("published", Ties::Published)];
        trainer.require(&["epochs"]);
        Self {
            dialect,
            validation_loss_pairs: (0..sets_with_loss).map(loss_pairs).collect(),
            model,
            text,
            vit,
            is_image_text,
            padding: None,
            completed: OnceLock::new(),
            named_loss,
            load_checkpoint: args.path("load_checkpoint"),
            inflation: args.choice("load_temporal_fix", &inflations).unwrap_or(Inflation::Zeros),
            freeze: args
                .parsed("freeze", "a list of groups or layers", |list| as_list(list, as_text))
                .unwrap_or_default(),
            precision: arch.choice("precision", &precisions).unwrap_or(precision),
            training,
            inference,
            metrics: metrics.unwrap_or(METRIC_GROUPS.into()),
            ties: trainer.choice("ties", &ties).unwrap_or(Ties::Averaged),
            optimizer: OptimizerConfig::read(root, dialect),
            epochs: trainer.steps("epochs", 1).unwrap_or(1),
            max_samples_per_epoch: trainer
                .count("max_samples_per_epoch", 1..=usize::MAX)
                .unwrap_or(usize::MAX),
        }
    }

    /// Cuts the loaders' batches into as many equal micro-batches as they can have, up to `most`.
    /// Returns how many a training batch has.
    fn cut_batches(&mut self, most: usize) -> usize {
        let cut = |loaders: &mut [LoaderConfig]| {
            let divides =
                |parts: &usize| loaders.iter().all(|it| it.batch_size.is_multiple_of(*parts));
            let parts = (1..=most).rfind(divides).unwrap_or(1);
            loaders.iter_mut().for_each(|loader| loader.batch_size /= parts);
            parts
        };
        self.inference.chunks_mut(1).for_each(|loader| _ = cut(loader));
        cut(&mut self.training)
    }

    /// Yields every loader, with a name such as `training` or `inference_1`.
    pub fn loaders(&self) -> impl Iterator<Item = (String, &LoaderConfig)> {
        [("training", &self.training), ("inference", &self.inference)].into_iter().flat_map(
            |(role, loaders)| {
                loaders
                    .iter()
                    .enumerate()
                    .map(move |(number, loader)| (numbered(role, number), loader))
            },
        )
    }

    /// Returns the loaders whose shapes inference has, which without any of its own are those of training.
    pub fn inference_or_training(&self) -> &[LoaderConfig] {
        if self.inference.is_empty() { &self.training } else { &self.inference }
    }

    /// Lists the figures that `trainer.monitor` may name.
    fn metric_names(&self) -> Vec<String> {
        let sets = 0..self.inference.len().max(1);
        let groups =
            sets.flat_map(|set| self.metrics.iter().map(move |group| numbered(group, set)));
        let names = groups.flat_map(|group| Metrics::NAMES.map(|name| format!("{group}@{name}")));
        let [group, loss] = VALIDATION_LOSS;
        let losses = (0..self.validation_loss_pairs.len())
            .map(|set| format!("{}@{loss}", numbered(group, set)));
        names.chain(losses).collect()
    }
}

/// Names what belongs to one of several loaders. The first has no number.
pub fn numbered(name: &str, loader: usize) -> String {
    if loader == 0 { name.to_owned() } else { format!("{name}_{loader}") }
}

/// Returns the ViT to start from, if any.
fn read_video(block: &Section, video: &mut VideoConfig) -> Option<String> {
    block.without_effect(&["model", "vit_init"]);
    block.choice("attention_style", &[("frozen-in-time", ())]);
    let (patch_size, vit) = block.choice("arch_config", &BACKBONES).unwrap_or(BACKBONES[0].1);
    video.patch_size = block.size("patch_size", MAX_FRAME_SIDE).unwrap_or(patch_size);
    video.image_size = block.size("img_size", MAX_FRAME_SIDE).unwrap_or(video.image_size);
    video.width = block.size("embed_dim", MAX_WIDTH).unwrap_or(video.width);
    video.heads = block.size("num_heads", MAX_WIDTH).unwrap_or(video.heads);
    video.layers = block.count("num_layers", 1..=MAX_LAYERS).unwrap_or(video.layers);
    video.max_frames = block.size("num_frames", MAX_FRAMES).unwrap_or(video.max_frames);
    let multiples = [
        ("embed_dim", video.width, "num_heads", video.heads),
        ("img_size", video.image_size, "patch_size", video.patch_size),
    ];
    for (whole_key, whole, part_key, part) in multiples {
        if whole % part != 0 {
            let problem = format!("is {whole}, and must be a multiple of `{part_key}` ({part})");
            block.fault(whole_key, problem);
        }
    }
    let time_inits = [("zeros", true), ("random", false), ("rand", false)];
    video.zero_time_attention = block.choice("time_init", &time_inits).unwrap_or(true);
    let weights = block.expanded("weights").unwrap_or_else(|| vit.to_owned());
    block.flag("pretrained").unwrap_or(true).then_some(weights)
}

/// Returns the loss and the temperature, as far as the block names them.
fn read_loss(
    block: &Section,
    model: &mut frozen_in_time::Config,
    original: bool,
) -> (Option<LossKind>, Option<f64>) {
    let (named, args) = (block.choice("type", &LOSSES), block.section("args"));
    let (kind, usual) = named.unwrap_or(LOSSES[usize::from(original)].1);
    let temperature = args.number("temperature", POSITIVE);
    (model.loss, model.temperature) = (kind, temperature.unwrap_or(usual));
    let negatives = [("micro_batch", Negatives::MicroBatch), ("batch", Negatives::Batch)];
    let run = |pairs: usize| NonZeroU32::new(pairs.try_into().ok()?).map(Negatives::RunInBatch);
    model.negatives = args
        .choice_or_count("negatives", &negatives, 2, run)
        .unwrap_or(negatives[usize::from(original || model.towers.are_image_text())].1);
    model.same_captions_match = args.flag("same_captions_match").unwrap_or(false);
    (named.map(|_| kind), temperature)
}
