//! The end of a tower in a model without projections.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Scope};
use tch::{Kind, Tensor};

use super::{TextConfig, VideoConfig, video};
use crate::nn::{LayerNorm, linear_cost};

/// This layer gives each sample's first token, as f32 `[samples, width]`.
pub struct Features {
    /// Only the video tower ends in a norm.
    norm: Option<LayerNorm>,
    width: i64,
}

impl Features {
    pub fn of_text(config: &TextConfig) -> Self {
        Self { norm: None, width: config.width }
    }

    pub fn of_video(scope: &mut Scope, config: &VideoConfig) -> Self {
        let norm = LayerNorm::new(scope, "video_model.norm", config.width, video::EPSILON);
        Self { norm: Some(norm), width: config.width }
    }
}

impl Layer for Features {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let features = inputs[0].reshape([-1, self.width]).to_kind(Kind::Float);
        Ok(vec![match &self.norm {
            Some(norm) => norm.apply(context, &features),
            None => features.copy(),
        }])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, [self.width, 1])
    }
}
