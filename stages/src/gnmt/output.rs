//! The logits, and what each graph makes of them. Those three belong to no group, so they stay on
//! the projection's device and the logits never travel.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Reduction, Tensor};

use super::Config;
use crate::nn::{FLOAT, linear_cost};

/// This layer maps `[tokens, width]` to logits `[tokens, vocabulary]`.
pub struct Projection {
    weight: Parameter,
    config: Config,
}

impl Projection {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape = [config.decoder.vocabulary, config.decoder.width];
        let weight = scope.parameter("projection.weight", &shape, config.decoder.init(shape));
        Self { weight, config: config.clone() }
    }
}

impl Layer for Projection {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![context.linear(&inputs[0], self.weight, None)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let decoder = &self.config.decoder;
        linear_cost(self.config.planned_tokens(rows), [decoder.vocabulary, decoder.width])
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Reading {
    /// The readout takes the labels too, and gives the sum of the tokens' losses.
    Loss,
    /// The readout takes the labels too, and gives each token's loss and the likeliest id in its place.
    Scores,
    /// The readout takes a `[count]` tensor on the host too, and gives the log-probabilities and ids of
    /// that many likeliest tokens.
    Candidates,
}

/// This layer reads the logits, in f32.
pub struct Readout {
    pub reading: Reading,
    pub config: Config,
}

impl Layer for Readout {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let log_probabilities = inputs[0].log_softmax(1, Kind::Float);
        let losses = |reduction| {
            const NO_LABEL_IS_IGNORED: i64 = -1;
            log_probabilities.g_nll_loss::<Tensor>(&inputs[1], None, reduction, NO_LABEL_IS_IGNORED)
        };
        Ok(match self.reading {
            Reading::Loss => vec![losses(Reduction::Sum)],
            Reading::Scores => vec![losses(Reduction::None), log_probabilities.argmax(1, false)],
            Reading::Candidates => {
                <[_; 2]>::from(log_probabilities.topk(inputs[1].size()[0], 1, true, true)).into()
            }
        })
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.reading))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let logits = self.config.planned_tokens(rows) * self.config.decoder.vocabulary as u64;
        let mut cost = LayerCost::from_flops(30.0 * logits as f64);
        cost.saved_bytes = FLOAT * logits;
        cost.input_backward_scratch_bytes = 2 * cost.saved_bytes;
        cost
    }
}
