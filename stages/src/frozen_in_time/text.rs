//! DistilBERT or BERT on packed tokens, and the text projection.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Scope};
use tch::{Kind, Tensor};

use super::{Config, TextConfig, Towers};
use crate::encoder::{self, Block, Design, Names};
use crate::nn::{Linear, LinearInit, linear_cost};
use crate::tokens::Queries;

/// Estimates of time assume a caption of this many tokens.
const TYPICAL_TOKENS: i64 = 20;

const NAMES: Names = Names {
    attention: ["attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"],
    attention_norm: "sa_layer_norm",
    feed_forward: ["ffn.lin1", "ffn.lin2"],
    feed_forward_norm: "output_layer_norm",
};

pub struct Embeddings(encoder::Embeddings);

impl Embeddings {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let text = &config.text;
        let mut tables = vec![("word", text.vocabulary), ("position", text.positions)];
        tables.extend((config.towers == Towers::Bert).then_some(("token_type", 2)));
        Self(encoder::Embeddings::new(scope, "text_model.embeddings", &tables, design(config)))
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        // A caption is all of BERT's first segment.
        let segments = (self.0.table_count() > inputs.len()).then(|| inputs[0].zeros_like());
        let indices = Vec::from_iter(inputs.iter().map(Tensor::shallow_clone).chain(segments));
        self.0.forward(context, &indices)
    }

    fn cost_key(&self) -> Option<String> {
        self.0.cost_key()
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        self.0.estimate(rows)
    }
}

/// Builds one block. Only each caption's first token is read after the last block, so that one computes
/// just those, and gives `[captions, width]`.
pub fn block(scope: &mut Scope, config: &Config, index: usize) -> Block {
    let queries = if index + 1 == config.text.layers { Queries::First } else { Queries::All };
    let (stack, names) = match config.towers {
        Towers::Bert => ("encoder", Names::default()),
        _ => ("transformer", NAMES),
    };
    let prefix = format!("text_model.{stack}.layer.{index}");
    Block::new(scope, &prefix, &names, design(config), queries)
}

pub fn design(config: &Config) -> Design {
    let TextConfig { width, hidden, heads, epsilon, dropout, max_tokens, .. } = config.text;
    Design {
        hidden,
        epsilon,
        dropout,
        attention_probability_dropout: config.text.attention_dropout,
        attention_result_dropout: if config.towers == Towers::Bert { dropout } else { 0.0 },
        typical_tokens: max_tokens.min(TYPICAL_TOKENS),
        activation: config.text.activation,
        ..Design::new(width, heads, max_tokens)
    }
}

/// This layer maps `[captions, width]` to f32 `[captions, projection]`.
pub struct Projection {
    /// Only BERT has a pooler.
    pooler: Option<Linear>,
    /// A model without projections has none.
    linear: Option<Linear>,
    shape: [i64; 2],
}

impl Projection {
    pub fn new(scope: &mut Scope, config: &Config) -> Self {
        let width = config.text.width;
        let shape = [if config.projects { config.projection_dim } else { 1 }, width];
        let mut linear =
            |name, shape: [i64; 2]| Linear::new(scope, name, &shape, LinearInit::FanIn);
        Self {
            pooler: (config.towers == Towers::Bert)
                .then(|| linear("text_model.pooler.dense", [width; 2])),
            linear: config.projects.then(|| linear("txt_proj.1", shape)),
            shape,
        }
    }
}

impl Layer for Projection {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let pooled = self.pooler.as_ref().map(|pooler| pooler.apply(context, &inputs[0]).tanh());
        let features = pooled.as_ref().unwrap_or(&inputs[0]);
        let projected = match &self.linear {
            Some(linear) => linear.apply(context, &features.relu()),
            None => features.copy(),
        };
        Ok(vec![projected.to_kind(Kind::Float)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, self.shape)
    }
}
