//! The SpaceTimeTransformer, and the video projection.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::divided_attention::{Axis, DividedAttention};
use super::{Config, VideoConfig, patches};
use crate::nn::{FLOAT, FeedForward, LayerNorm, Linear, LinearInit, linear_cost};

pub const EPSILON: f64 = 1e-6;

/// This layer maps clips `[clips, frames, 3, size, size]` to tokens
/// `[clips, 1 + frames * patches, width]`. Clips of bytes are normalised here.
pub struct Embeddings {
    patch: Linear,
    class: Parameter,
    positions: Parameter,
    times: Parameter,
    config: VideoConfig,
}

impl Embeddings {
    pub fn new(scope: &mut Scope, config: &VideoConfig) -> Self {
        let &VideoConfig { width, patch_size, max_frames, .. } = config;
        let (positions, times) = ([1, 1 + config.patches(), width], [1, max_frames, width]);
        let (kernel, small) = ([width, 3, patch_size, patch_size], Init::Normal(0.02));
        Self {
            patch: Linear::new(scope, "video_model.patch_embed.proj", &kernel, LinearInit::FanIn),
            class: scope.parameter("video_model.cls_token", &[1, 1, width], small),
            positions: scope.parameter("video_model.pos_embed", &positions, small),
            times: scope.parameter("video_model.temporal_embed", &times, Init::Constant(0.0)),
            config: config.clone(),
        }
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let pixels = patches::cut(context, &self.config, &inputs[0])?;
        let (clips, frames, ..) = pixels.size4()?;
        let positions = context.parameter(self.positions);
        let times = context.parameter(self.times).narrow(1, 0, frames).unsqueeze(2);
        let patches = self.patch.apply(context, &pixels) + (positions.slice(1, 1, None, 1) + times);
        let class = context.parameter(self.class) + positions.narrow(1, 0, 1);
        Ok(vec![Tensor::cat(&[class.expand([clips, -1, -1], false), patches.flatten(1, 2)], 1)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        patch_embed_cost(&self.config, rows)
    }
}

/// Estimates the projection of the patches of that many clips.
pub(super) fn patch_embed_cost(config: &VideoConfig, rows: usize) -> LayerCost {
    let VideoConfig { width, patch_size, .. } = *config;
    let tokens = rows as u64 * config.planned_tokens();
    let mut cost = linear_cost(tokens, [width, 3 * patch_size * patch_size]);
    // Pixels need no gradient.
    cost.input_backward = 0.0;
    cost
}

/// A block maps `[clips, tokens, width]` to the same shape. Only the class token is read after the last
/// block, so that one computes little else, and gives `[clips, 1, width]`.
pub struct Block {
    time_norm: LayerNorm,
    time: DividedAttention,
    space_norm: LayerNorm,
    space: DividedAttention,
    feed_forward_norm: LayerNorm,
    feed_forward: FeedForward,
    is_last: bool,
    config: VideoConfig,
}

impl Block {
    pub fn new(scope: &mut Scope, config: &VideoConfig, index: usize) -> Self {
        let name = |part: &str| format!("video_model.blocks.{index}.{part}");
        let width = config.width;
        // As published: a model for single frames redraws every linear layer, time attention too.
        let init =
            if config.max_frames == 1 { LinearInit::Normal(0.02) } else { LinearInit::FanIn };
        let time_init = match config.zero_time_attention && config.max_frames > 1 {
            true => [LinearInit::Constant(0.0), LinearInit::Constant(1.0)],
            false => [init; 2],
        };
        let [up, down] = [name("mlp.fc1"), name("mlp.fc2")];
        Self {
            time_norm: LayerNorm::new(scope, &name("norm3"), width, EPSILON),
            time: DividedAttention::new(scope, &name("timeattn"), config, Axis::Time, time_init),
            space_norm: LayerNorm::new(scope, &name("norm1"), width, EPSILON),
            space: DividedAttention::new(scope, &name("attn"), config, Axis::Space, [init; 2]),
            feed_forward_norm: LayerNorm::new(scope, &name("norm2"), width, EPSILON),
            feed_forward: FeedForward::new(scope, [&up, &down], width, 4 * width, [init; 2]),
            is_last: index + 1 == config.layers,
            config: config.clone(),
        }
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let tokens = &inputs[0];
        let normed = self.time_norm.apply(context, tokens);
        let timed = tokens + self.time.apply(context, &normed, false);
        let normed = self.space_norm.apply(context, &timed);
        // The residual is the block's input, not `timed`: time reaches the output only through
        // space attention.
        let residual = if self.is_last { tokens.narrow(1, 0, 1) } else { tokens.shallow_clone() };
        let spaced = residual + self.space.apply(context, &normed, self.is_last);
        let normed = self.feed_forward_norm.apply(context, &spaced);
        Ok(vec![spaced + self.feed_forward.apply(context, &normed)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.config, self.is_last))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let (width, all) = (self.config.width as u64, self.config.planned_tokens());
        let queries = if self.is_last { 1 } else { all };
        // Counted in vectors of one token's width: over all tokens, and over those that are output.
        let floats = |of_all: u64, of_queries: u64| {
            rows as u64 * width * (of_all * all + of_queries * queries)
        };
        let mut cost = LayerCost::from_flops(2.0 * width as f64 * floats(7, 9) as f64);
        cost.output_bytes = FLOAT * floats(0, 1);
        cost.saved_bytes = FLOAT * floats(10, 11);
        cost.deferred_bytes = FLOAT * floats(10, 12);
        cost.input_backward_scratch_bytes = FLOAT * floats(7, 9);
        cost
    }
}

/// This layer is the final norm and the projection, from `[clips, 1, width]` to `[clips, projection]`.
pub struct Projection {
    norm: LayerNorm,
    linear: Linear,
    shape: [i64; 2],
}

impl Projection {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape = [config.projection_dim, config.video.width];
        Self {
            norm: LayerNorm::new(scope, "video_model.norm", config.video.width, EPSILON),
            linear: Linear::new(scope, "vid_proj.0", &shape, LinearInit::FanIn),
            shape,
        }
    }
}

impl Layer for Projection {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let class = self.norm.apply(context, &inputs[0].squeeze_dim(1));
        Ok(vec![self.linear.apply(context, &class).to_kind(Kind::Float)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, self.shape)
    }
}
