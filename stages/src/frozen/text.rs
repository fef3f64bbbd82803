//! DistilBERT on packed tokens, and the text projection.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::{Config, TextConfig};
use crate::nn::{FLOAT, FeedForward, LayerNorm, Linear, LinearInit, linear_cost};
use crate::tokens::{Asking, Grid};

/// Time is planned for captions of about this length, and memory for the longest allowed.
const TYPICAL_TOKENS: i64 = 20;

/// Ids and positions, each `[tokens]`, to `[tokens, width]`.
pub struct Embeddings {
    words: Parameter,
    positions: Parameter,
    norm: LayerNorm,
    config: TextConfig,
}

impl Embeddings {
    pub fn new(scope: &mut Scope, config: &TextConfig) -> Self {
        let mut table = |name: &str, rows| {
            let name = format!("text_model.embeddings.{name}_embeddings.weight");
            scope.parameter(&name, &[rows, config.width], Init::Normal(0.02))
        };
        Self {
            words: table("word", config.vocabulary),
            positions: table("position", config.positions),
            norm: LayerNorm::new(
                scope,
                "text_model.embeddings.LayerNorm",
                config.width,
                config.epsilon,
            ),
            config: config.clone(),
        }
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let sum = context.embedding(self.words, &inputs[0])
            + context.embedding(self.positions, &inputs[1]);
        let normed = self.norm.apply(context, &sum);
        Ok(vec![context.dropout(&normed, self.config.dropout)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.config))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let tokens = rows as u64 * (self.config.max_tokens * self.config.width) as u64;
        let mut cost = LayerCost::from_flops(100.0 * tokens as f64);
        cost.output_bytes = FLOAT * tokens;
        cost.saved_bytes = 4 * cost.output_bytes;
        cost.deferred_bytes = cost.output_bytes;
        cost.input_backward_scratch_bytes = 2 * cost.output_bytes;
        cost
    }
}

/// `[tokens, width]` to the same. Only each caption's first token is read after the last block,
/// so that one computes just those, and gives `[captions, width]`.
pub struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    attention_norm: LayerNorm,
    feed_forward: FeedForward,
    output_norm: LayerNorm,
    is_last: bool,
    config: TextConfig,
}

impl Block {
    pub fn new(scope: &mut Scope, config: &TextConfig, index: usize) -> Self {
        let &TextConfig { width, hidden, epsilon, .. } = config;
        let name = |part: &str| format!("text_model.transformer.layer.{index}.{part}");
        let [query, key, value, output] = ["q", "k", "v", "out"].map(|part| {
            Linear::new(
                scope,
                &name(&format!("attention.{part}_lin")),
                &[width, width],
                LinearInit::Small,
            )
        });
        let linears = [name("ffn.lin1"), name("ffn.lin2")];
        Self {
            query,
            key,
            value,
            output,
            attention_norm: LayerNorm::new(scope, &name("sa_layer_norm"), width, epsilon),
            feed_forward: FeedForward::new(
                scope,
                [&linears[0], &linears[1]],
                width,
                hidden,
                LinearInit::Small,
            ),
            output_norm: LayerNorm::new(scope, &name("output_layer_norm"), width, epsilon),
            is_last: index + 1 == config.layers,
            config: config.clone(),
        }
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (tokens, grid) = (&inputs[0], Grid::new(&inputs[1..]));
        let TextConfig { heads, dropout, attention_dropout, .. } = self.config;
        let asking = if self.is_last { Asking::First } else { Asking::All };
        let askers = grid.select(tokens, asking);
        let query = self.query.apply(context, &askers);
        let (key, value) = (self.key.apply(context, tokens), self.value.apply(context, tokens));
        let mixed = grid.attend(context, [&query, &key, &value], asking, heads, attention_dropout);

        let attended = askers + self.output.apply(context, &mixed);
        let attended = self.attention_norm.apply(context, &attended);
        let change = self.feed_forward.apply(context, &attended);
        let sum = attended + context.dropout(&change, dropout);
        Ok(vec![self.output_norm.apply(context, &sum)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.config, self.is_last))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let TextConfig { width, hidden, heads, max_tokens, .. } = self.config;
        let asking = |tokens: i64| if self.is_last { 1 } else { tokens };
        let typical = max_tokens.min(TYPICAL_TOKENS);
        let products = typical * 2 * width * width + asking(typical) * 2 * width * (width + hidden);
        let bytes = |floats: i64| FLOAT * rows as u64 * floats as u64;
        let (all, asking) = (max_tokens, asking(max_tokens));
        let mut cost = LayerCost::from_flops(2.0 * rows as f64 * products as f64);
        cost.output_bytes = bytes(asking * width);
        cost.saved_bytes =
            bytes(all * 2 * width + asking * (7 * width + 2 * hidden + 3 * heads * all));
        cost.deferred_bytes = bytes(all * 3 * width + asking * (5 * width + 2 * hidden));
        cost.input_backward_scratch_bytes =
            bytes(all * 3 * width + asking * (4 * width + 2 * hidden));
        cost
    }
}

/// `[captions, width]` to `[captions, projection]`.
pub struct Projection {
    linear: Linear,
    shape: [i64; 2],
}

impl Projection {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let shape = [config.projection_dim, config.text.width];
        Self { linear: Linear::new(scope, "txt_proj.1", &shape, LinearInit::FanIn), shape }
    }
}

impl Layer for Projection {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![self.linear.apply(context, &inputs[0].relu()).to_kind(Kind::Float)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, self.shape)
    }
}
