//! FrozenInTime (Bain et al., 2021): a text tower and a video tower under a contrastive loss.
//!
//! The groups are `txt_embeddings`, `txt_transformer`, `txt_proj`, `vid_patch_embed`, `vid_blocks`
//! and `vid_proj`. Parameters have the names of the published checkpoints, or of the [`Towers`]' own.

mod config;
mod divided_attention;
mod image_text;
mod likelihood;
mod loss;
mod patches;
mod text;
mod unprojected;
mod video;
pub mod weights;

use std::hash::{DefaultHasher, Hash, Hasher};

use baton_runtime::{Batch, Error, Graph, LayerId, Model, Result};
pub use config::{Config, LossKind, Negatives, TextConfig, Towers, VideoConfig};
use tch::Tensor;

use crate::tokens::{self, GRID_FIELDS, ID_FIELDS};

/// This names the graph that ends in the loss.
pub const TRAIN: &str = "train";
/// This names the graph whose outputs are `text` and `video`: projected embeddings, not normalised.
pub const EMBED: &str = "embed";

/// This names the field of a micro-batch that has the pixels.
pub const CLIPS: &str = "clips";
/// This field has a hash of each caption's tokens.
const CAPTION_KEYS: &str = "caption_keys";

/// Describes the model, with the graphs [`TRAIN`] and [`EMBED`].
pub fn model(config: &Config) -> Result<Model> {
    check(config)?;
    let mut model = Model::default();
    let (text, video) = (Chain::text(&mut model, config), Chain::video(&mut model, config));
    let loss = model.loss(|scope| loss::Contrastive::new(scope, config));
    let towers = |name| {
        let fields = [&ID_FIELDS[..], &GRID_FIELDS, &[CLIPS, CAPTION_KEYS]].concat();
        let graph = Graph::new(name, &fields).padded_by(tokens::pad);
        let graph = text.wire(graph, &ID_FIELDS, "text", &GRID_FIELDS);
        video.wire(graph, &[CLIPS], "video", &[])
    };
    let both = ["text", "video"];
    let keys = config.same_captions_match.then_some(CAPTION_KEYS);
    let compared = Vec::from_iter(both.into_iter().chain(keys));
    model.graph(match config.negatives.span_micro_batches() {
        true => towers(TRAIN).whole_batch_loss(loss, &compared),
        false => towers(TRAIN).summed_loss(loss, &compared, &[|batch| batch.rows() as f64]),
    })?;
    model.graph(towers(EMBED).outputs(&both))?;
    Ok(model)
}

/// A tower is one half of the model.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tower {
    /// The text tower goes from captions to the output `text`.
    Text,
    /// The video tower goes from clips to the output `video`.
    Video,
}

/// Describes one tower alone, under the same names, with the graph [`EMBED`].
pub fn tower(config: &Config, tower: Tower) -> Result<Model> {
    check(config)?;
    let mut model = Model::default();
    let graph = match tower {
        Tower::Text => {
            let graph =
                Graph::new(EMBED, &[&ID_FIELDS[..], &GRID_FIELDS].concat()).padded_by(tokens::pad);
            let chain = Chain::text(&mut model, config);
            chain.wire(graph, &ID_FIELDS, "text", &GRID_FIELDS).outputs(&["text"])
        }
        Tower::Video => {
            let chain = Chain::video(&mut model, config);
            chain.wire(Graph::new(EMBED, &[CLIPS]), &[CLIPS], "video", &[]).outputs(&["video"])
        }
    };
    model.graph(graph)?;
    Ok(model)
}

/// Builds a micro-batch of `clips` `[rows, frames, 3, size, size]`, and of captions as token ids
/// without padding. Training takes one caption per clip; [`EMBED`] takes any number.
///
/// The clips are normalised f32, or bytes that the model normalises as its [`VideoConfig`] says.
pub fn batch(captions: &[Vec<u32>], clips: Tensor) -> Result<Batch> {
    let &[rows, _, 3, _, _] = clips.size().as_slice() else {
        let shape = clips.size();
        return Err(Error::Invalid(format!(
            "clips are [rows, frames, 3, size, size], not {shape:?}"
        )));
    };
    with_captions(Batch::new(rows as usize).with(CLIPS, clips), captions)
}

/// Builds a micro-batch for the text [`tower`].
pub fn caption_batch(captions: &[Vec<u32>]) -> Result<Batch> {
    with_captions(Batch::new(captions.len()), captions)
}

fn with_captions(batch: Batch, captions: &[Vec<u32>]) -> Result<Batch> {
    if captions.is_empty() || captions.iter().any(Vec::is_empty) {
        return Err(Error::Invalid(
            "a micro-batch needs captions of at least one token".to_owned(),
        ));
    }
    let key = |caption: &Vec<u32>| {
        let mut hasher = DefaultHasher::new();
        caption.hash(&mut hasher);
        hasher.finish() as i64
    };
    let keys = Tensor::f_from_slice(&Vec::from_iter(captions.iter().map(key)))?;
    Ok(tokens::pack(batch.with(CAPTION_KEYS, keys), captions))
}

struct Chain {
    embedding: LayerId,
    layers: Vec<LayerId>,
    projection: LayerId,
}

impl Chain {
    fn text(model: &mut Model, config: &Config) -> Self {
        let (embeddings, blocks, end) = ("txt_embeddings", "txt_transformer", "txt_proj");
        let indices = 0..config.text.layers;
        if config.towers.are_image_text() {
            use image_text::text;
            let embedding = model.layer(embeddings, |scope| text::Embeddings::new(scope, config));
            let layer = |index| model.layer(blocks, |scope| text::block(scope, config, index));
            let layers = indices.map(layer).collect();
            let projection = model.layer(end, |scope| text::Projection::new(scope, config));
            return Self { embedding, layers, projection };
        }
        let embedding = model.layer(embeddings, |scope| text::Embeddings::new(scope, config));
        let layer = |index| model.layer(blocks, |scope| text::block(scope, config, index));
        let layers = indices.map(layer).collect();
        let projection = model.layer(end, |scope| text::Projection::new(scope, config));
        Self { embedding, layers, projection }
    }

    fn video(model: &mut Model, config: &Config) -> Self {
        let (embeddings, blocks, end) = ("vid_patch_embed", "vid_blocks", "vid_proj");
        let (sizes, indices) = (&config.video, 0..config.video.layers);
        if config.towers.are_image_text() {
            use image_text::{pooling, video};
            let embedding = model.layer(embeddings, |scope| video::Embeddings::new(scope, config));
            let layer =
                |index| model.layer(blocks, |scope| video::Block::new(scope, config, index));
            let layers = indices.map(layer).collect();
            let projection = model.layer(end, |scope| pooling::Pooling::new(scope, config));
            return Self { embedding, layers, projection };
        }
        let embedding = model.layer(embeddings, |scope| video::Embeddings::new(scope, sizes));
        let layer = |index| model.layer(blocks, |scope| video::Block::new(scope, sizes, index));
        let layers = indices.map(layer).collect();
        let projection = match config.projects {
            true => model.layer(end, |scope| video::Projection::new(scope, config)),
            false => model.layer(end, |scope| unprojected::Features::new(scope, sizes)),
        };
        Self { embedding, layers, projection }
    }

    /// Wires a chain from `fields` to `value`, whose middle layers also read `side_fields`.
    fn wire(&self, graph: Graph, fields: &[&str], value: &str, side_fields: &[&str]) -> Graph {
        let inputs = [&[value], side_fields].concat();
        let graph = graph.then(self.embedding, fields, &[value]);
        let graph =
            self.layers.iter().fold(graph, |graph, &layer| graph.then(layer, &inputs, &[value]));
        graph.then(self.projection, &[value], &[value])
    }
}

fn check(Config { towers, text, video, projects, projection_dim, .. }: &Config) -> Result<()> {
    if *towers == Towers::Siglip && *projection_dim != video.width {
        return Err(Error::Invalid(format!(
            "SigLIP's projection ({projection_dim}) must be as wide as its video tower ({})",
            video.width
        )));
    }
    // An image-text model drops the pixels that fill no patch.
    let may_drop = towers.are_image_text() && video.patch_size < video.image_size;
    let spare = video.image_size.checked_rem(video.patch_size).filter(|_| may_drop);
    if !projects && text.width != video.width {
        return Err(Error::Invalid(format!(
            "without a projection, the text width ({}) must equal the video width ({})",
            text.width, video.width
        )));
    }
    let multiples = [
        ("the text width", text.width, "its heads", text.heads),
        ("the video width", video.width, "its heads", video.heads),
        (
            "the image size",
            video.image_size - spare.unwrap_or(0),
            "the patch size",
            video.patch_size,
        ),
    ];
    for (whole_name, whole, part_name, part) in multiples {
        if part < 1 || whole < 1 || whole % part != 0 {
            let fault =
                format!("{whole_name} ({whole}) must be a multiple of {part_name} ({part})");
            return Err(Error::Invalid(fault));
        }
    }
    if text.layers == 0 || video.layers == 0 {
        return Err(Error::Invalid("each tower needs at least one layer".to_owned()));
    }
    Ok(())
}
