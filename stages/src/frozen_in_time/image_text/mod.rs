//! The towers of SigLIP and CLIP, under Hugging Face's names, with attention over time added.

mod frames;
pub mod pooling;
pub mod text;
pub mod time;
pub mod video;

use baton_runtime::{Context, Init, Parameter, Scope};
use tch::Tensor;

use super::Towers;
use crate::encoder::Names;

const NAMES: Names = Names {
    attention: ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"],
    attention_norm: "layer_norm1",
    feed_forward: ["mlp.fc1", "mlp.fc2"],
    feed_forward_norm: "layer_norm2",
};

const SMALL: Init = Init::Normal(0.02);

/// This linear layer has a bias in SigLIP, and none in CLIP.
struct Product {
    weight: Parameter,
    bias: Option<Parameter>,
}

impl Product {
    fn new(scope: &mut Scope, towers: Towers, name: &str, shape: &[i64]) -> Self {
        let deviation = (shape[1..].iter().product::<i64>() as f64).sqrt().recip();
        let weight = scope.parameter(&format!("{name}.weight"), shape, Init::Normal(deviation));
        let bias = || scope.parameter(&format!("{name}.bias"), &shape[..1], Init::Constant(0.0));
        Self { weight, bias: (towers == Towers::Siglip).then(bias) }
    }

    fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        context.linear(input, self.weight, self.bias)
    }
}
