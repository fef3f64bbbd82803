//! The embeddings, and the LSTM layers that need no attention inside their loop.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::Tensor;

use super::lstm::Lstm;
use super::{Config, Stack};
use crate::nn::FLOAT;

/// This layer maps ids `[tokens]` to `[tokens, width]`.
pub struct Embedding {
    table: Parameter,
    width: i64,
    config: Config,
}

impl Embedding {
    pub fn new(scope: &mut Scope, name: &str, stack: &Stack, config: &Config) -> Self {
        let shape = [stack.vocabulary, stack.embedding_width];
        let table = scope.parameter(&format!("{name}.weight"), &shape, stack.init(shape));
        Self { table, width: stack.embedding_width, config: config.clone() }
    }
}

impl Layer for Embedding {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![context.embedding(self.table, &inputs[0])])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let elements = self.config.planned_tokens(rows) * self.width as u64;
        let mut cost = LayerCost::from_flops(20.0 * elements as f64);
        (cost.output_bytes, cost.deferred_bytes) = (FLOAT * elements, FLOAT * elements);
        cost
    }
}

/// This is the encoder's first layer. It reads embeddings, steps and mirror, and gives
/// `[tokens, 2 * width]`.
pub struct Bidirectional {
    forward: Lstm,
    backward: Lstm,
    config: Config,
}

impl Bidirectional {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let [forward, backward] = ["encoder.0.forward", "encoder.0.backward"]
            .map(|name| Lstm::new(scope, name, &config.encoder, config.encoder.embedding_width));
        Self { forward, backward, config: config.clone() }
    }
}

impl Layer for Bidirectional {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (embedded, steps, mirror) = (&inputs[0], Vec::try_from(&inputs[1])?, &inputs[2]);
        let (ahead, _) = self.forward.run(context, embedded, &steps, None);
        let (back, _) = self.backward.run(context, &embedded.index_select(0, mirror), &steps, None);
        Ok(vec![Tensor::cat(&[ahead, back.index_select(0, mirror)], 1)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{}", self.config.encoder.forget_bias))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        self.forward.estimate(2 * self.config.planned_tokens(rows), 0)
    }
}

/// This is any layer of the encoder or the decoder but their first. It gives `[tokens, width]`.
///
/// It reads the layer below and the steps. In the decoder the attention's context follows, and in
/// a decoding step the rows' parents, whose state it then goes on from.
pub struct Recurrent {
    lstm: Lstm,
    is_residual: bool,
    stack: Stack,
    config: Config,
}

impl Recurrent {
    /// Builds a layer of the encoder. `index` counts from the bidirectional layer, which is 0.
    pub fn of_encoder(scope: &mut Scope, config: &Config, index: usize) -> Self {
        let stack = config.encoder.clone();
        let inputs = if index == 1 { 2 * stack.width } else { stack.width };
        let lstm = Lstm::new(scope, &format!("encoder.{index}"), &stack, inputs);
        Self { lstm, is_residual: index > 1, stack, config: config.clone() }
    }

    /// Builds a layer of the decoder. `index` counts from the layer above the attention, which is 0.
    pub fn of_decoder(scope: &mut Scope, config: &Config, index: usize) -> Self {
        let stack = config.decoder.clone();
        let inputs = stack.width + config.encoder.width;
        let lstm = Lstm::new(scope, &format!("decoder.{index}"), &stack, inputs);
        let is_residual = config.decoder_residuals && index > 0;
        Self { lstm, is_residual, stack, config: config.clone() }
    }
}

impl Layer for Recurrent {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (below, steps, parents) = (&inputs[0], Vec::try_from(&inputs[1])?, inputs.get(3));
        let joined = match inputs.get(2) {
            Some(attended) => Tensor::cat(&[below, attended], 1),
            None => below.shallow_clone(),
        };
        let joined = context.dropout(&joined, self.stack.input_dropout);
        let before = parents.map(|parents| self.lstm.resumed(context, parents));
        let (output, after) = self.lstm.run(context, &joined, &steps, before);
        if parents.is_some() {
            after.keep(context);
        }
        let output = context.dropout(&output, self.stack.output_dropout);
        Ok(vec![if self.is_residual { output + below } else { output }])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.stack, self.is_residual))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        self.lstm.estimate(self.config.planned_tokens(rows), 0)
    }
}
