//! The text tower. A caption's embedding is that of its last token: CLIP's end mark, or SigLIP's padding.

use baton_runtime::{Context, Layer, LayerCost, LayerError, Parameter, Scope};
use tch::{Kind, Tensor};

use super::{NAMES, Product, SMALL};
use crate::encoder::{Block, Design};
use crate::frozen_in_time::{Config, TextConfig, Towers, text};
use crate::nn::{LayerNorm, linear_cost};
use crate::tokens::Queries;

/// This layer maps the ids and the positions, each `[tokens]`, to `[tokens, width]`.
pub struct Embeddings {
    tables: [Parameter; 2],
    sizes: TextConfig,
}

impl Embeddings {
    pub fn new(scope: &mut Scope, Config { text, .. }: &Config) -> Self {
        let table = |(name, rows)| {
            let name = format!("text_model.embeddings.{name}_embedding.weight");
            scope.parameter(&name, &[rows, text.width], SMALL)
        };
        let tables = [("token", text.vocabulary), ("position", text.positions)].map(table);
        Self { tables, sizes: text.clone() }
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let [tokens, positions] = [0, 1].map(|at| context.embedding(self.tables[at], &inputs[at]));
        Ok(vec![tokens + positions])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64 * self.sizes.max_tokens as u64, [self.sizes.width, 1])
    }
}

/// Builds one block. The last computes only each caption's last token, and gives `[captions, width]`.
pub fn block(scope: &mut Scope, config: &Config, index: usize) -> Block {
    let queries = if index + 1 == config.text.layers { Queries::Last } else { Queries::All };
    let (shared, is_clip) = (text::design(config), config.towers == Towers::Clip);
    let design = Design {
        normalises_first: true,
        is_causal: is_clip,
        typical_tokens: if is_clip { shared.typical_tokens } else { shared.max_tokens },
        ..shared
    };
    Block::new(scope, &format!("text_model.encoder.layers.{index}"), &NAMES, design, queries)
}

/// This layer is the final norm and the projection, from `[captions, width]` to `[captions, projection]`.
pub struct Projection {
    norm: LayerNorm,
    product: Product,
    shape: [i64; 2],
}

impl Projection {
    pub fn new(scope: &mut Scope, Config { towers, text, projection_dim, .. }: &Config) -> Self {
        let name = if *towers == Towers::Clip { "text_projection" } else { "text_model.head" };
        let shape = [*projection_dim, text.width];
        Self {
            norm: LayerNorm::new(scope, "text_model.final_layer_norm", text.width, text.epsilon),
            product: Product::new(scope, *towers, name, &shape),
            shape,
        }
    }
}

impl Layer for Projection {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let normed = self.norm.apply(context, &inputs[0]);
        Ok(vec![self.product.apply(context, &normed).to_kind(Kind::Float)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        linear_cost(rows as u64, self.shape)
    }
}
