//! Attention over time, in which each token sees those at its place in all frames of its clip.
//!
//! It starts as no change, since its last product starts at zero. Nothing else in the tower knows the
//! frames' order. It has a quarter of the tower's heads, which keeps its cost under a tenth of a block's.

use baton_runtime::{Context, Init, Parameter, Scope};
use baton_torch_ext::kernels::{AttentionGroup, Projections, Rows, grouped_attention};
use tch::{Kind, Tensor};

use crate::frozen_in_time::VideoConfig;
use crate::nn::{LayerNorm, Linear, LinearInit};

/// The names of its parameters have this part.
pub const NAME: &str = "time_attn";

pub struct TimeAttention {
    norm: LayerNorm,
    /// This `[1, frames, width]` is added to the normalised tokens, whose size it starts at.
    times: Parameter,
    qkv: Linear,
    output: Linear,
    heads: i64,
}

impl TimeAttention {
    pub fn new(scope: &mut Scope, block: &str, config: &VideoConfig) -> Self {
        let &VideoConfig { width, max_frames, epsilon, .. } = config;
        let heads = (config.heads / 4).max(config.heads.min(2));
        let inner = heads * width / config.heads;
        let name = |part: &str| format!("{block}.{NAME}.{part}");
        let (times, zero) = ([1, max_frames, width], LinearInit::Constant(0.0));
        Self {
            norm: LayerNorm::new(scope, &name("layer_norm"), width, epsilon),
            times: scope.parameter(&name("temporal_embed"), &times, Init::Normal(1.0)),
            qkv: Linear::new(scope, &name("qkv"), &[3 * inner, width], LinearInit::FanIn),
            output: Linear::new(scope, &name("out_proj"), &[width, inner], zero),
            heads,
        }
    }

    /// Returns what to add to `[clips, frames, tokens, width]`.
    pub fn apply(&self, context: &mut Context, tokens: &Tensor) -> Tensor {
        let times = context.parameter(self.times).narrow(1, 0, tokens.size()[1]).unsqueeze(2);
        let timed = self.norm.apply(context, tokens) + times;
        let qkv = self.qkv.apply(context, &timed);
        let mixed = by_kernel(&qkv, self.heads).unwrap_or_else(|| by_products(&qkv, self.heads));
        self.output.apply(context, &mixed)
    }
}

fn by_kernel(qkv: &Tensor, heads: i64) -> Option<Tensor> {
    let [clips, frames, tokens] = [0, 1, 2].map(|axis| qkv.size()[axis] as usize);
    let place = |place: usize| {
        let rows = Rows::spaced(place / tokens * frames * tokens + place % tokens, tokens, frames);
        AttentionGroup { queries: rows, keys: rows }
    };
    let groups = || (0..clips * tokens).map(place).collect();
    grouped_attention(Projections::Joined(qkv), heads, None, groups)
}

/// A GPU's fused attention would take the time and memory of a whole tile for these few frames.
fn by_products(qkv: &Tensor, heads: i64) -> Tensor {
    // Each is [clips, tokens, heads, frames, head].
    let parts = qkv.unflatten(3, [3, heads, -1]).permute([3, 0, 2, 4, 1, 5]).contiguous().unbind(0);
    let scores = parts[0].matmul(&parts[1].transpose(3, 4)) / (parts[0].size()[4] as f64).sqrt();
    let weights = scores.softmax(-1, Kind::Float).to_kind(qkv.kind());
    weights.matmul(&parts[2]).permute([0, 3, 1, 2, 4]).flatten(3, 4)
}
