//! Reads the video-text loaders of the `data_loader` block.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use baton_data::{ColourJitter, Columns, Dataset, Loading, Source, Split, Transform};
use baton_stages::frozen_in_time::Config;
use baton_trainer::config::{NOT_NEGATIVE, POSITIVE, SHARE, Section, as_count};

use super::{Dialect, source};

const MAX_BATCH_SIZE: usize = 65536;
pub const MAX_FRAME_SIDE: usize = 4096;
pub const MAX_FRAMES: usize = 1024;

const SPLITS: [(&str, Split); 5] = [
    ("training", Split::Training),
    ("inference", Split::Inference),
    ("train", Split::Training),
    ("val", Split::Inference),
    ("test", Split::Inference),
];

#[derive(Debug, Clone)]
pub struct LoaderConfig {
    /// This is the dotted path of the loader's block.
    pub key: String,
    pub source: Source,
    pub columns: Columns,
    /// This many items are set aside from training, and are those of inference.
    hold_out: Option<usize>,
    /// Among several training loaders, each gives updates in proportion to this.
    pub weight: f64,
    /// These are the keys that name folders, with their values.
    pub folders: Vec<(String, PathBuf)>,
    /// The loader reads this part of the dataset.
    pub split: Split,
    /// It decides how frames and captions are picked.
    pub sampling: Split,
    pub window_stride: Option<NonZeroUsize>,
    subsample: f64,
    pub shuffle: bool,
    pub workers: usize,
    /// A micro-batch has this many rows. `micro_batch_size` replaces the config's own number.
    pub batch_size: usize,
    pub(super) micro_batch_size: Option<usize>,
    /// An update ends after this many samples, even within a micro-batch.
    pub update_samples: usize,
    pub frames: usize,
    pub loading: Loading,
    pub transform: Transform,
}

impl LoaderConfig {
    /// Opens the items that this loader reads.
    pub fn dataset(&self, seed: u64) -> baton_data::Result<Dataset> {
        let mut dataset = Dataset::open_with(&self.source, self.split, &self.columns)?;
        if let Some(count) = self.hold_out {
            dataset = dataset.hold_out(count, self.split)?;
        }
        Ok(if self.subsample < 1.0 { dataset.subsample(self.subsample, seed) } else { dataset })
    }

    /// Picks the first of these with the most frames, which is how a model has seen videos.
    pub fn with_most_frames(loaders: &[Self]) -> &Self {
        loaders.iter().rev().max_by_key(|loader| loader.frames).expect("there is a loader")
    }

    /// Returns the place of the loader's block in the config, as a JSON pointer.
    pub fn pointer(&self) -> String {
        format!("/{}", self.key.replace('.', "/"))
    }

    /// Returns the dotted path of the entry of `data_loader` that has the loader's block.
    pub fn entry(&self) -> &str {
        self.key.rsplit_once('.').unwrap_or_default().0
    }

    /// Tells whether each micro-batch but an epoch's last holds a multiple of `run` rows.
    pub fn has_whole_runs(&self, run: usize) -> bool {
        let leaves_files_out = self.sampling == Split::Inference && self.loading == Loading::Lax;
        self.batch_size.is_multiple_of(run) && !leaves_files_out
    }

    /// Reads the training loaders, of which there is at least one, and the inference loaders.
    pub fn read_all(root: &Section, dialect: Dialect, model: &Config) -> [Vec<Self>; 2] {
        let entries = root.section_or_list("data_loader");
        let read = |entry| Self::read_both(root, entry, entries.len() > 1, dialect, model);
        let (training, inference): (Vec<_>, Vec<_>) = entries.iter().map(read).unzip();
        [training, inference.into_iter().flatten().collect()]
    }

    /// Reads one entry's training loader, and its inference loader if it has one.
    fn read_both(
        root: &Section,
        loaders: &Section,
        is_one_of_several: bool,
        dialect: Dialect,
        model: &Config,
    ) -> (Self, Option<Self>) {
        loaders.choice("type", &[("TextVideoDataLoader", ())]);
        let name = if dialect == Dialect::Original { "args" } else { "training" };
        let block = loaders.section(name);
        let mut training = Self::read(&block, &loaders.path_of(name), Split::Training, model);
        let validation_batch = block.count("val_batch_size", 1..=MAX_BATCH_SIZE);
        training.weight = block.number("weight", POSITIVE).unwrap_or(training.weight);
        if !is_one_of_several {
            block.without_effect(&["weight"]);
        }
        // The original validates on another split of its training set.
        let has_splits = source::has_splits(&training.source) || training.hold_out.is_some();
        let inference = match loaders.value("inference") {
            Some(_) => {
                let (block, key) = (loaders.section("inference"), loaders.path_of("inference"));
                Some(Self::read(&block, &key, Split::Inference, model))
            }
            None if dialect == Dialect::Original && has_splits => {
                let mut loader = training.clone();
                [loader.split, loader.sampling, loader.transform.split] = [Split::Inference; 3];
                loader.batch_size = validation_batch.unwrap_or(loader.batch_size);
                Some(loader)
            }
            None => None,
        };
        let validates_too = inference.as_ref().is_some_and(|it| it.key == training.key);
        if !validates_too {
            block.without_effect(&["val_batch_size"]);
        }
        if training.window_stride.take().is_some() && !validates_too {
            let key = format!("{}.sliding_window_stride", training.key);
            root.fault(&key, "must be -1: only inference has windows");
        }
        (training, inference)
    }

    /// Reads one loader. `role` is what it is used for, which is also its `split` unless it names
    /// another.
    fn read(block: &Section, key: &str, role: Split, model: &Config) -> Self {
        block.require(&["dataset_name", "batch_size"]);
        block.without_effect(&["reader", "prefetch_factor"]);
        block.section("text_params").without_effect(&["model", "input", "caption_sample"]);
        let expected = "a whole number from 1, or -1 for no windows";
        let window_stride =
            block.parsed("sliding_window_stride", expected, |value| match value.as_i64() {
                Some(-1) => Some(None),
                _ => NonZeroUsize::new(as_count(value)?).map(Some),
            });
        let subsample = block.number("subsample", POSITIVE).unwrap_or(1.0);
        if subsample > 1.0 {
            block.without_effect(&["subsample"]);
        }
        if role == Split::Inference {
            block.without_effect(&["shuffle"]);
        }
        let video = block.section("video_params");
        video.without_effect(&["stride", "extraction_fps", "extraction_res"]);
        let (source, columns, folders) = source::read(block);
        let mut frames =
            video.count("num_frames", 1..=MAX_FRAMES).unwrap_or(model.video.max_frames as usize);
        if source::has_only_images(&source) && std::mem::replace(&mut frames, 1) > 1 {
            video.without_effect(&["num_frames"]);
        }
        if frames as i64 > model.video.max_frames {
            let most =
                format!("`arch.args.video_params.num_frames`, which is {}", model.video.max_frames);
            video.fault("num_frames", format!("is {frames}, and must be at most {most}"));
        }
        let transforms = block.section("tsfm_params");
        for section in [&video, &transforms] {
            let size = section.count("input_res", 1..=MAX_FRAME_SIDE);
            if model.towers.are_image_text() {
                section.without_effect(&["input_res"]);
            } else if size.is_some_and(|size| size as i64 != model.video.image_size) {
                let wanted = format!(
                    "`arch.args.video_params.img_size`, which is {}",
                    model.video.image_size
                );
                section.fault("input_res", format!("must equal {wanted}"));
            }
        }
        let split = block.choice("split", &SPLITS).unwrap_or(role);
        let loadings = [("strict", Loading::Strict), ("lax", Loading::Lax)];
        let hold_out = block.count("hold_out", 1..=usize::MAX);
        if hold_out.is_some() && source::has_two_tables(&source) {
            block.fault("hold_out", "is for a set without a split, and this one has its own");
        }
        Self {
            key: key.to_owned(),
            source,
            columns,
            hold_out,
            weight: 1.0,
            folders,
            split,
            sampling: if role == Split::Inference { role } else { split },
            window_stride: window_stride.flatten(),
            subsample,
            shuffle: block.flag("shuffle").unwrap_or(true) && role == Split::Training,
            workers: block.count("num_workers", 0..=4096).unwrap_or(1),
            batch_size: block.count("batch_size", 1..=MAX_BATCH_SIZE).unwrap_or(1),
            micro_batch_size: (role == Split::Training)
                .then(|| block.count(super::batch::MICRO_BATCH_SIZE, 1..=MAX_BATCH_SIZE))
                .flatten(),
            update_samples: usize::MAX,
            frames,
            loading: video.choice("loading", &loadings).unwrap_or(Loading::Strict),
            transform: read_transform(
                &transforms,
                block.choice("tsfm_split", &SPLITS).unwrap_or(split),
                model,
            ),
        }
    }
}

fn read_transform(block: &Section, split: Split, model: &Config) -> Transform {
    let mut transform = Transform::new(split, model.video.image_size as usize);
    if let Some([least, most]) = block.numbers("randcrop_scale", SHARE) {
        if least > most {
            block.fault("randcrop_scale", "must give the smaller share first");
        }
        transform.randcrop_scale = (least, most);
    }
    transform.flip = block.flag("flip").unwrap_or(transform.flip);
    let channels = |key, range| Some(block.numbers(key, range)?.map(|value| value as f32));
    if let Some([brightness, saturation, hue]) = channels("color_jitter", NOT_NEGATIVE) {
        if hue > 0.5 {
            block
                .fault("color_jitter", "is brightness, saturation and hue, and hue is at most 0.5");
        }
        transform.jitter = ColourJitter { brightness, saturation, hue };
    }
    if model.towers.are_image_text() {
        block.without_effect(&["center_crop", "norm_mean", "norm_std"]);
        return transform;
    }
    transform.center_crop =
        block.count("center_crop", 1..=MAX_FRAME_SIDE).unwrap_or(transform.center_crop);
    transform.norm_mean = channels("norm_mean", f64::MIN..=f64::MAX).unwrap_or(transform.norm_mean);
    transform.norm_std = channels("norm_std", POSITIVE).unwrap_or(transform.norm_std);
    transform
}
