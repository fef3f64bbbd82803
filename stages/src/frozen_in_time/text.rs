//! DistilBERT on packed tokens, and the text projection.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Scope};
use tch::{Kind, Tensor};

use super::{Config, TextConfig};
use crate::encoder::{Block, Design, Embeddings, Names};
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

pub fn embeddings(scope: &mut Scope, config: &TextConfig) -> Embeddings {
    let tables = [("word", config.vocabulary), ("position", config.positions)];
    Embeddings::new(scope, "text_model.embeddings", &tables, design(config))
}

/// Builds one block. Only each caption's first token is read after the last block, so that one computes
/// just those, and gives `[captions, width]`.
pub fn block(scope: &mut Scope, config: &TextConfig, index: usize) -> Block {
    let queries = if index + 1 == config.layers { Queries::First } else { Queries::All };
    let prefix = format!("text_model.transformer.layer.{index}");
    Block::new(scope, &prefix, &NAMES, design(config), queries)
}

fn design(config: &TextConfig) -> Design {
    let &TextConfig { width, hidden, heads, epsilon, dropout, max_tokens, .. } = config;
    Design {
        hidden,
        epsilon,
        dropout,
        attention_probability_dropout: config.attention_dropout,
        typical_tokens: max_tokens.min(TYPICAL_TOKENS),
        ..Design::new(width, heads, max_tokens)
    }
}

/// This layer maps `[captions, width]` to `[captions, projection]`.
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
