//! The contrastive loss.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::Tensor;

use super::likelihood::{Likelihood, Pairs, TILE};
use super::{Config, LossKind, Towers};
use crate::nn::{FLOAT, unit_rows};

pub const LOGIT_SCALE: &str = "logit_scale";
pub const LOGIT_BIAS: &str = "logit_bias";

/// SigLIP starts its offset here, since nearly all pairings are negatives.
const FIRST_BIAS: f64 = -10.0;

/// This loss takes text and video embeddings, each `[pairs, projection]`, and perhaps the captions' keys.
/// It gives a scalar: the mean over the pairs for the whole batch, or their sum for one micro-batch of a
/// summed loss.
pub struct Contrastive {
    /// This is the log of one over the temperature, if that is learned.
    logit_scale: Option<Parameter>,
    logit_bias: Option<Parameter>,
    config: Config,
}

impl Contrastive {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape: &[i64] = if config.towers == Towers::Siglip { &[1] } else { &[] };
        let mut learned = |name, start| scope.parameter(name, shape, Init::Constant(start));
        Self {
            logit_scale: (config.loss != LossKind::NormSoftmax)
                .then(|| learned(LOGIT_SCALE, -config.temperature.ln())),
            logit_bias: (config.loss == LossKind::Sigmoid).then(|| learned(LOGIT_BIAS, FIRST_BIAS)),
            config: config.clone(),
        }
    }
}

impl Layer for Contrastive {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (captions, clips) = (inputs[0].size()[0], inputs[1].size()[0]);
        if captions != clips {
            return Err(format!("{captions} captions do not pair with {clips} clips").into());
        }
        // As one tensor, the two sides take half the kernels.
        let mut sides = unit_rows(&Tensor::stack(&inputs[..2], 0)).unbind(0);
        let left = match self.logit_scale {
            Some(logit_scale) => &sides[0] * context.parameter(logit_scale).exp(),
            None => &sides[0] / self.config.temperature,
        };
        let keys = inputs.get(2).map(Tensor::shallow_clone);
        let bias = self.logit_bias.map(|bias| context.parameter(bias).squeeze());
        let kind = bias.as_ref().map_or(Likelihood::Softmax, Likelihood::Sigmoid);
        let negatives = self.config.negatives;
        let sum = Pairs { left, right: sides.remove(1), keys }.log_likelihood(
            kind,
            negatives.run_length(clips),
            TILE,
        );
        let directions = if self.config.loss == LossKind::CrossEntropy { 2 } else { 1 };
        let pairs = if negatives.span_micro_batches() { clips } else { 1 };
        Ok(vec![sum / -(directions * pairs) as f64])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config.negatives))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let run = self.config.negatives.run_length(rows as i64) as u64;
        let (rows, width) = (rows as u64, self.config.projection_dim as u64);
        let mut cost = LayerCost::from_flops(8.0 * rows as f64 * (run * width) as f64);
        (cost.input_backward, cost.weight_backward) = (0.0, 0.0);
        let (kept_logits, logits) =
            if run <= TILE as u64 { (2 * rows * run, rows * run) } else { (0, TILE.pow(2) as u64) };
        cost.saved_bytes = FLOAT * (7 * rows * width + kept_logits);
        cost.forward_scratch_bytes = cost.saved_bytes + FLOAT * 4 * (rows * width + logits);
        cost
    }
}
