//! The end of the video tower: an embedding of each frame, and their mean.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use baton_torch_ext::kernels::Projections;
use tch::{Kind, Tensor};

use super::{Product, SMALL, frames};
use crate::frozen_in_time::{Config, Towers, VideoConfig};
use crate::nn::{FeedForward, LayerNorm, Linear, LinearInit, linear_cost, unit_rows};

/// This layer maps `[clips, frames, tokens, width]` to `[clips, projection]`, the mean of the frames'
/// unit embeddings.
pub struct Pooling {
    norm: LayerNorm,
    head: Head,
    config: VideoConfig,
}

enum Head {
    /// CLIP projects the class token, which is all that its last block gives.
    Projection(Product),
    Probe(Box<Probe>),
}

/// SigLIP's learned query attends to a frame's tokens.
struct Probe {
    query: Parameter,
    /// These are the weight and the bias of the queries, keys and values together.
    qkv: [Parameter; 2],
    output: Linear,
    norm: LayerNorm,
    feed_forward: FeedForward,
}

impl Pooling {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let Config { towers, video, projection_dim, .. } = config;
        let norm = LayerNorm::new(scope, "vision_model.post_layernorm", video.width, video.epsilon);
        let head = match towers {
            Towers::Siglip => Head::Probe(Probe::new(scope, video).into()),
            _ => {
                let shape = [*projection_dim, video.width];
                Head::Projection(Product::new(scope, *towers, "visual_projection", &shape))
            }
        };
        Self { norm, head, config: video.clone() }
    }
}

impl Probe {
    fn new(scope: &mut Scope, config: &VideoConfig) -> Self {
        let &VideoConfig { width, hidden, epsilon, .. } = config;
        let name = |part: &str| format!("vision_model.head.{part}");
        let ([up, down], init) = (["mlp.fc1", "mlp.fc2"].map(name), LinearInit::FanIn);
        let bound = Init::Uniform((width as f64).sqrt().recip());
        Self {
            query: scope.parameter(&name("probe"), &[1, 1, width], SMALL),
            qkv: [
                scope.parameter(&name("attention.in_proj_weight"), &[3 * width, width], bound),
                scope.parameter(&name("attention.in_proj_bias"), &[3 * width], Init::Constant(0.0)),
            ],
            output: Linear::new(scope, &name("attention.out_proj"), &[width, width], init),
            norm: LayerNorm::new(scope, &name("layernorm"), width, epsilon),
            feed_forward: FeedForward::new(scope, [&up, &down], width, hidden, [init; 2])
                .with(config.activation),
        }
    }

    /// Returns `[clips, frames, 1, width]`.
    fn apply(&self, context: &mut Context, tokens: &Tensor, heads: i64) -> Tensor {
        // The probe goes through the one product as each frame's first token.
        let (shape, [weight, bias]) = (tokens.size(), self.qkv);
        let probe = context.parameter(self.query).expand([shape[0], shape[1], 1, -1], false);
        let qkv =
            context.linear(&Tensor::cat(&[&probe, tokens], 2), weight, Some(bias)).chunk(3, 3);
        let [key, value] = [1, 2].map(|part| qkv[part].narrow(2, 1, shape[2]));
        let query = qkv[0].narrow(2, 0, 1);
        let projections = Projections::Apart([&query, &key, &value]);
        let pooled = self.output.apply(context, &frames::attend(projections, heads));
        let normed = self.norm.apply(context, &pooled);
        pooled.to_kind(Kind::Float) + self.feed_forward.apply(context, &normed)
    }
}

impl Layer for Pooling {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let tokens = self.norm.apply(context, &inputs[0]);
        let frames = match &self.head {
            Head::Projection(product) => product.apply(context, &tokens).to_kind(Kind::Float),
            Head::Probe(probe) => probe.apply(context, &tokens, self.config.heads),
        };
        Ok(vec![unit_rows(&frames.squeeze_dim(2)).mean_dim(1, false, Kind::Float)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let VideoConfig { width, planned_frames, .. } = self.config;
        match self.head {
            Head::Projection(_) => linear_cost(rows as u64 * planned_frames as u64, [width; 2]),
            Head::Probe(_) => {
                linear_cost(rows as u64 * self.config.planned_tokens(), [3 * width, width])
            }
        }
    }
}
