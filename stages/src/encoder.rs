//! A transformer encoder on packed tokens: BERT's layers, and DistilBERT's in the text tower.

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use baton_torch_ext::kernels::{self, Projections};
use tch::Tensor;

use crate::nn::{FLOAT, FeedForward, LayerNorm, Linear, LinearInit};
use crate::tokens::{Asking, Grid};

#[derive(Debug, Clone, Copy)]
pub struct Design {
    pub width: i64,
    pub hidden: i64,
    pub heads: i64,
    pub epsilon: f64,
    /// Whether LayerNorm comes before each sublayer, and not after its residual.
    pub normalises_first: bool,
    /// Of the embeddings and of the feed-forward result.
    pub dropout: f64,
    pub attention_probability_dropout: f64,
    pub attention_result_dropout: f64,
    /// Of the first weights.
    pub deviation: f64,
    /// The same for the two products that add to the residual.
    pub residual_deviation: f64,
    /// Time is estimated for sequences of this length, and memory for `max_tokens`.
    pub typical_tokens: i64,
    pub max_tokens: i64,
}

/// One list of indices `[tokens]` for each table, to `[tokens, width]`.
pub struct Embeddings {
    tables: Vec<Parameter>,
    norm: LayerNorm,
    design: Design,
}

impl Embeddings {
    /// Each table is its name's start and its number of rows.
    pub fn new(scope: &mut Scope, prefix: &str, tables: &[(&str, i64)], design: Design) -> Self {
        let table = |&(name, rows): &(&str, i64)| Self::table(scope, prefix, name, rows, &design);
        let tables = tables.iter().map(table).collect();
        let norm =
            LayerNorm::new(scope, &format!("{prefix}.LayerNorm"), design.width, design.epsilon);
        Self { tables, norm, design }
    }

    /// Also for a layer that ties its weight to one.
    pub fn table(
        scope: &mut Scope,
        prefix: &str,
        name: &str,
        rows: i64,
        design: &Design,
    ) -> Parameter {
        let name = format!("{prefix}.{name}_embeddings.weight");
        scope.parameter(&name, &[rows, design.width], Init::Normal(design.deviation))
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let rows = self
            .tables
            .iter()
            .zip(inputs)
            .map(|(&table, indices)| context.embedding(table, indices));
        let sum = rows.reduce(|sum, rows| sum + rows).ok_or("there is no table")?;
        let normed = self.norm.apply(context, &sum);
        Ok(vec![context.dropout(&normed, self.design.dropout)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?}", self.design))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let tokens = rows as u64 * (self.design.max_tokens * self.design.width) as u64;
        let mut cost = LayerCost::from_flops(100.0 * tokens as f64);
        cost.output_bytes = FLOAT * tokens;
        cost.saved_bytes = 4 * cost.output_bytes;
        cost.deferred_bytes = cost.output_bytes;
        cost.input_backward_scratch_bytes = 2 * cost.output_bytes;
        cost
    }
}

/// What a block's parts are called, after the block's own prefix.
pub struct Names {
    /// Query, key, value and output.
    pub attention: [&'static str; 4],
    pub attention_norm: &'static str,
    pub feed_forward: [&'static str; 2],
    pub feed_forward_norm: &'static str,
}

/// `[tokens, width]` and the grid's fields, to the rows that are `asking`.
pub struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    attention_norm: LayerNorm,
    feed_forward: FeedForward,
    feed_forward_norm: LayerNorm,
    asking: Asking,
    design: Design,
}

impl Block {
    pub fn new(
        scope: &mut Scope,
        prefix: &str,
        names: &Names,
        design: Design,
        asking: Asking,
    ) -> Self {
        let Design { width, hidden, epsilon, .. } = design;
        let name = |part: &str| format!("{prefix}.{part}");
        let inits @ [inner, residual] =
            [design.deviation, design.residual_deviation].map(LinearInit::Normal);
        let mut linear = |index: usize, init| {
            Linear::new(scope, &name(names.attention[index]), &[width, width], init)
        };
        let [up, down] = names.feed_forward.map(name);
        Self {
            query: linear(0, inner),
            key: linear(1, inner),
            value: linear(2, inner),
            output: linear(3, residual),
            attention_norm: LayerNorm::new(scope, &name(names.attention_norm), width, epsilon),
            feed_forward: FeedForward::new(scope, [&up, &down], width, hidden, inits),
            feed_forward_norm: LayerNorm::new(
                scope,
                &name(names.feed_forward_norm),
                width,
                epsilon,
            ),
            asking,
            design,
        }
    }

    /// `askers` are the rows of `tokens` that have a query.
    fn attend(
        &self,
        context: &mut Context,
        askers: &Tensor,
        tokens: &Tensor,
        grid: &Grid,
    ) -> Tensor {
        let Design { heads, attention_probability_dropout: dropout, .. } = self.design;
        let attend = |context: &mut Context, projections: Projections<&Tensor>| {
            grid.attend(context, projections, self.asking, heads, dropout)
        };
        // Baton's own kernels gain nothing from a joined product, whose f32 weight is a copy.
        let mixed = if self.asking == Asking::All && !kernels::run_on(tokens.device()) {
            let all = Linear::apply_joined([&self.query, &self.key, &self.value], context, tokens);
            attend(context, Projections::Joined(&all))
        } else {
            let query = self.query.apply(context, askers);
            let (key, value) = (self.key.apply(context, tokens), self.value.apply(context, tokens));
            attend(context, Projections::Apart([&query, &key, &value]))
        };
        let result = self.output.apply(context, &mixed);
        context.dropout(&result, self.design.attention_result_dropout)
    }

    fn feed_forward(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let result = self.feed_forward.apply(context, input);
        context.dropout(&result, self.design.dropout)
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let (tokens, grid) = (&inputs[0], Grid::new(&inputs[1..]));
        let askers = grid.select(tokens, self.asking);
        if self.design.normalises_first {
            let normed = self.attention_norm.apply(context, tokens);
            let attended =
                askers + self.attend(context, &grid.select(&normed, self.asking), &normed, &grid);
            let normed = self.feed_forward_norm.apply(context, &attended);
            return Ok(vec![attended + self.feed_forward(context, &normed)]);
        }
        let attended = &askers + self.attend(context, &askers, tokens, &grid);
        let attended = self.attention_norm.apply(context, &attended);
        let sum = &attended + self.feed_forward(context, &attended);
        Ok(vec![self.feed_forward_norm.apply(context, &sum)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.design, self.asking == Asking::All))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Design { width, hidden, heads, max_tokens, typical_tokens: typical, .. } = self.design;
        let asking = |tokens: i64| if self.asking == Asking::First { 1 } else { tokens };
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
