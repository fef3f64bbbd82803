//! The video tower: a ViT on each frame, with attention over time before each of its blocks.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::Tensor;

use super::frames::Frames;
use super::time::TimeAttention;
use super::{NAMES, Product, SMALL};
use crate::encoder::{self, Design};
use crate::frozen_in_time::video::patch_embed_cost;
use crate::frozen_in_time::{Config, Towers, VideoConfig, patches};
use crate::nn::LayerNorm;
use crate::tokens::Queries;

/// Returns the tokens of one frame. CLIP has a class token before the patches.
pub fn frame_tokens(config: &Config) -> i64 {
    config.video.patches() + i64::from(config.towers == Towers::Clip)
}

/// This layer maps clips `[clips, frames, 3, size, size]` to `[clips, frames, tokens, width]`.
pub struct Embeddings {
    patch: Product,
    positions: Parameter,
    /// Only CLIP has a class token, and a norm before its blocks.
    class_and_norm: Option<(Parameter, LayerNorm)>,
    config: VideoConfig,
}

impl Embeddings {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let VideoConfig { width, patch_size, epsilon, .. } = config.video;
        let name = |part: &str| format!("vision_model.embeddings.{part}");
        let (kernel, table) = ([width, 3, patch_size, patch_size], [frame_tokens(config), width]);
        Self {
            patch: Product::new(scope, config.towers, &name("patch_embedding"), &kernel),
            positions: scope.parameter(&name("position_embedding.weight"), &table, SMALL),
            class_and_norm: (config.towers == Towers::Clip).then(|| {
                let class = scope.parameter(&name("class_embedding"), &[width], SMALL);
                // Hugging Face spells it so.
                (class, LayerNorm::new(scope, "vision_model.pre_layrnorm", width, epsilon))
            }),
            config: config.video.clone(),
        }
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let pixels = patches::cut(context, &self.config, &inputs[0])?;
        let patches = self.patch.apply(context, &pixels);
        let positions = context.parameter(self.positions);
        let Some((class, norm)) = &self.class_and_norm else {
            return Ok(vec![patches + positions]);
        };
        let (clips, frames, ..) = pixels.size4()?;
        let class = context.parameter(*class).expand([clips, frames, 1, -1], false);
        let tokens = Tensor::cat(&[class, patches], 2) + positions;
        Ok(vec![norm.apply(context, &tokens)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        patch_embed_cost(&self.config, rows)
    }
}

/// A block maps `[clips, frames, tokens, width]` to the same shape. CLIP's last computes only the class
/// tokens, since nothing reads the others.
pub struct Block {
    time: Option<TimeAttention>,
    space: encoder::Block,
    planned_frames: usize,
}

impl Block {
    pub fn new(scope: &mut Scope, config: &Config, index: usize) -> Self {
        let video @ &VideoConfig { width, heads, hidden, epsilon, activation, .. } = &config.video;
        let design = Design {
            hidden,
            epsilon,
            activation,
            normalises_first: true,
            ..Design::new(width, heads, frame_tokens(config))
        };
        let is_class_only = config.towers == Towers::Clip && index + 1 == video.layers;
        let queries = if is_class_only { Queries::First } else { Queries::All };
        let prefix = format!("vision_model.encoder.layers.{index}");
        let has_time = video.attends_over_time && video.max_frames > 1;
        Self {
            time: has_time.then(|| TimeAttention::new(scope, &prefix, video)),
            space: encoder::Block::new(scope, &prefix, &NAMES, design, queries),
            planned_frames: video.planned_frames as usize,
        }
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let timed = self.time.as_ref().map(|time| &inputs[0] + time.apply(context, &inputs[0]));
        Ok(vec![self.space.apply(context, timed.as_ref().unwrap_or(&inputs[0]), &Frames)])
    }

    fn cost_key(&self) -> Option<String> {
        self.space.cost_key()
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        self.space.estimate(rows * self.planned_frames)
    }
}
