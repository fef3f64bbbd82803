//! Describes a model as an index stores it, so that a search needs neither a config nor the hub.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use baton_data::{LoaderOptions, Resize, Split, Transform};
use baton_stages::frozen_in_time::{Config, Towers};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::frozen_in_time::config::MAX_LAYERS;
use crate::frozen_in_time::config::image_text::ACTIVATIONS;

const TOWERS: [(&str, Towers); 4] = [
    ("distilbert", Towers::DistilBert),
    ("bert", Towers::Bert),
    ("siglip", Towers::Siglip),
    ("clip", Towers::Clip),
];

/// Describes the model that an index was made with.
#[derive(Serialize, Deserialize)]
pub struct IndexModel {
    /// The model was here when the index was made. Nothing is read from there.
    pub checkpoint: String,
    /// This hashes the weights of both towers.
    pub fingerprint: String,
    /// These settings also decide an embedding.
    pub settings: Map<String, Value>,
    pub text: TextSizes,
    /// Format 1 has no video tower.
    pub video: Option<VideoSizes>,
}

#[derive(Serialize, Deserialize)]
pub struct TextSizes {
    vocabulary: i64,
    positions: i64,
    width: i64,
    hidden: i64,
    heads: i64,
    layers: usize,
    epsilon: f64,
    pub max_tokens: usize,
    projects: bool,
    pub embedding_width: usize,
    /// Format 1 lacks these three, and is a DistilBERT's.
    towers: Option<String>,
    activation: Option<String>,
    pub pad_id: Option<u32>,
}

#[derive(Serialize, Deserialize)]
pub struct VideoSizes {
    image_size: i64,
    patch_size: i64,
    width: i64,
    hidden: i64,
    heads: i64,
    layers: usize,
    epsilon: f64,
    activation: Option<String>,
    max_frames: i64,
    attends_over_time: bool,
}

/// These are the settings that say how a file's frames are picked and prepared.
#[derive(Deserialize)]
struct Sampling {
    num_frames: usize,
    sliding_window_stride: Option<NonZeroUsize>,
    center_crop: usize,
    norm_mean: [f32; 3],
    norm_std: [f32; 3],
    resize: Option<Resize>,
}

fn name_of<T: PartialEq>(names: &[(&str, T)], value: T) -> Option<String> {
    names.iter().find(|(_, known)| *known == value).map(|(name, _)| (*name).to_owned())
}

/// Without a name, it returns the first.
fn named<T: Copy>(names: &[(&str, T)], name: &Option<String>) -> Result<T> {
    let name = name.as_deref().unwrap_or(names[0].0);
    Ok(names.iter().find(|it| it.0 == name).with_context(|| format!("{name:?} is not known"))?.1)
}

impl TextSizes {
    pub fn of(
        Config { towers, text, projects, projection_dim, .. }: &Config,
        pad_id: Option<u32>,
    ) -> Self {
        Self {
            vocabulary: text.vocabulary,
            positions: text.positions,
            width: text.width,
            hidden: text.hidden,
            heads: text.heads,
            layers: text.layers,
            epsilon: text.epsilon,
            max_tokens: text.max_tokens as usize,
            projects: *projects,
            embedding_width: *projection_dim as usize,
            towers: name_of(&TOWERS, *towers),
            activation: name_of(&ACTIVATIONS, text.activation),
            pad_id,
        }
    }
}

impl VideoSizes {
    pub fn of(Config { video, .. }: &Config) -> Self {
        Self {
            image_size: video.image_size,
            patch_size: video.patch_size,
            width: video.width,
            hidden: video.hidden,
            heads: video.heads,
            layers: video.layers,
            epsilon: video.epsilon,
            activation: name_of(&ACTIVATIONS, video.activation),
            max_frames: video.max_frames,
            attends_over_time: video.attends_over_time,
        }
    }
}

impl IndexModel {
    pub fn sizes(&self) -> Result<Config> {
        let (stored, mut sizes) = (&self.text, Config::default());
        let Config { text, video, .. } = &mut sizes;
        (text.vocabulary, text.positions, text.layers) =
            (stored.vocabulary, stored.positions, stored.layers);
        (text.width, text.hidden, text.heads) = (stored.width, stored.hidden, stored.heads);
        (text.epsilon, text.activation) =
            (stored.epsilon, named(&ACTIVATIONS, &stored.activation)?);
        // Without projections, the widths have to agree.
        (video.width, video.heads) = (stored.width, stored.heads);
        if let Some(stored) = &self.video {
            (video.image_size, video.patch_size) = (stored.image_size, stored.patch_size);
            (video.width, video.hidden, video.heads) = (stored.width, stored.hidden, stored.heads);
            (video.epsilon, video.activation) =
                (stored.epsilon, named(&ACTIVATIONS, &stored.activation)?);
            (video.layers, video.max_frames) = (stored.layers, stored.max_frames);
            video.attends_over_time = stored.attends_over_time;
        }
        for (tower, layers) in [("text", text.layers), ("video", video.layers)] {
            ensure!(layers <= MAX_LAYERS, "`{tower}.layers` is over {MAX_LAYERS}");
        }
        (sizes.projects, sizes.projection_dim) = (stored.projects, stored.embedding_width as i64);
        sizes.towers = named(&TOWERS, &stored.towers)?;
        Ok(sizes)
    }

    /// Returns the options with which `index` loaded its files.
    pub fn loader_options(&self) -> Result<LoaderOptions> {
        let sampling: Sampling = serde_json::from_value(self.settings.clone().into())?;
        let mut transform =
            Transform::new(Split::Inference, self.sizes()?.video.image_size as usize);
        (transform.norm_mean, transform.norm_std) = (sampling.norm_mean, sampling.norm_std);
        transform.center_crop = sampling.center_crop;
        transform.resize = sampling.resize.unwrap_or(Resize::Published);
        let mut options = LoaderOptions::new(Split::Inference, sampling.num_frames, transform);
        options.window_stride = sampling.sliding_window_stride;
        Ok(options)
    }
}
