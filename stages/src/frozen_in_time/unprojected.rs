//! The end of the SpaceTimeTransformer in a model without projections.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Scope};
use tch::Tensor;

use super::{VideoConfig, video};
use crate::nn::{LayerNorm, linear_cost};

/// This layer gives each clip's normalised class token, as f32 `[clips, width]`.
pub struct Features {
    norm: LayerNorm,
    width: i64,
}

impl Features {
    pub fn new(scope: &mut Scope, config: &VideoConfig) -> Self {
        let norm = LayerNorm::new(scope, "video_model.norm", config.width, video::EPSILON);
        Self { norm, width: config.width }
    }
}

impl Layer for Features {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![self.norm.apply(context, &inputs[0].reshape([-1, self.width]))])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, [self.width, 1])
    }
}
