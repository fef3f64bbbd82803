//! The layers of a transformer encoder, on [packed tokens](crate::tokens).
//!
//! This encoder of two blocks runs on two devices, and gives one vector for each sequence:
//!
//! ```
//! use baton_runtime::{Batch, Graph, Model, Options, Pipeline, Placement, Split};
//! use baton_stages::encoder::{Block, Design, Embeddings, Names};
//! use baton_stages::tokens::{self, GRID_FIELDS, ID_FIELDS, Queries};
//!
//! let (mut model, design, names) = (Model::default(), Design::new(32, 4, 16), Names::default());
//! let tables = [("word", 100), ("position", 16)];
//! let embed = model.layer("embed", |scope| Embeddings::new(scope, "embed", &tables, design));
//!
//! let fields = [&ID_FIELDS[..], &GRID_FIELDS].concat();
//! let mut graph = Graph::new("run", &fields).padded_by(tokens::pad).then(embed, &ID_FIELDS, &["x"]);
//! for (name, queries) in [("blocks.0", Queries::All), ("blocks.1", Queries::First)] {
//!     let block = model.layer("blocks", |scope| Block::new(scope, name, &names, design, queries));
//!     graph = graph.then(block, &[&["x"], &GRID_FIELDS[..]].concat(), &["x"]);
//! }
//! model.graph(graph.outputs(&["x"]))?;
//!
//! let split = Split::new(Placement::balanced(&model, 2)?, vec![tch::Device::Cpu; 2]);
//! let mut pipeline = Pipeline::new(model, split, &Options::default())?;
//! let batch = tokens::pack(Batch::new(2), &[vec![7, 8, 9], vec![4]]);
//! assert_eq!(pipeline.forward("run", &[batch])?[0].field("x").unwrap().size(), [2, 32]);
//! # Ok::<(), baton_runtime::Error>(())
//! ```

use baton_runtime::{Context, Init, Layer, LayerCost, LayerError, Parameter, Scope};
use baton_torch_ext::kernels::{self, Projections};
use tch::Tensor;

use crate::nn::{Activation, FLOAT, FeedForward, LayerNorm, Linear, LinearInit};
use crate::tokens::{Grid, Queries, Sequences};

/// A design has the sizes and switches that an encoder's layers share.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Design {
    /// This is the width of a token's state.
    pub width: i64,
    /// This is the width inside the feed-forward part.
    pub hidden: i64,
    /// This is the number of attention heads, which must divide the width.
    pub heads: i64,
    /// This is the epsilon of every LayerNorm.
    pub epsilon: f64,
    /// This says whether LayerNorm comes before each sublayer, and not after its residual.
    pub normalises_first: bool,
    /// This is the dropout on the embeddings and on the feed-forward result.
    pub dropout: f64,
    /// This is the dropout on attention's probabilities.
    pub attention_probability_dropout: f64,
    /// This is the dropout on attention's result, before it joins the residual.
    pub attention_result_dropout: f64,
    /// This is the standard deviation of the first weights.
    pub deviation: f64,
    /// The two products that add to the residual start with this standard deviation instead.
    pub residual_deviation: f64,
    /// Time is estimated for sequences of this length.
    pub typical_tokens: i64,
    /// Memory is estimated for sequences of this length. It is no limit.
    pub max_tokens: i64,
    pub(crate) activation: Activation,
    /// With this, a token attends to no later one.
    pub(crate) is_causal: bool,
}

impl Design {
    /// Creates a design for sequences of up to `max_tokens`, with a feed-forward part four times as
    /// wide, LayerNorm after each residual with an epsilon of 1e-5, no dropout, and deviations of 0.02.
    pub fn new(width: i64, heads: i64, max_tokens: i64) -> Self {
        Self {
            width,
            hidden: 4 * width,
            heads,
            epsilon: 1e-5,
            normalises_first: false,
            dropout: 0.0,
            attention_probability_dropout: 0.0,
            attention_result_dropout: 0.0,
            deviation: 0.02,
            residual_deviation: 0.02,
            typical_tokens: max_tokens,
            max_tokens,
            activation: Activation::Gelu,
            is_causal: false,
        }
    }
}

/// This layer adds up the rows of several embedding tables, and applies LayerNorm and dropout. It takes
/// one list of indices `[tokens]` for each table, and gives `[tokens, width]`.
#[derive(Debug)]
pub struct Embeddings {
    tables: Vec<Parameter>,
    norm: LayerNorm,
    design: Design,
}

impl Embeddings {
    /// Declares `{prefix}.LayerNorm` and a [table](Self::table) for each name and number of rows.
    pub fn new(scope: &mut Scope, prefix: &str, tables: &[(&str, i64)], design: Design) -> Self {
        let table = |&(name, rows): &(&str, i64)| Self::table(scope, prefix, name, rows, &design);
        let tables = tables.iter().map(table).collect();
        let norm =
            LayerNorm::new(scope, &format!("{prefix}.LayerNorm"), design.width, design.epsilon);
        Self { tables, norm, design }
    }

    /// Declares the table `{prefix}.{name}_embeddings.weight`. Another layer calls this to tie its
    /// weight to that table.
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

    pub(crate) fn table_count(&self) -> usize {
        self.tables.len()
    }
}

impl Layer for Embeddings {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let look_up = |(&table, indices)| context.embedding(table, indices);
        let rows = self.tables.iter().zip(inputs).map(look_up);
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

/// These are the names of a block's parts, which follow the block's own prefix.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Names {
    /// These name the query, key, value and output projections.
    pub attention: [&'static str; 4],
    /// This names the attention's LayerNorm.
    pub attention_norm: &'static str,
    /// These name the two linear layers of the feed-forward part.
    pub feed_forward: [&'static str; 2],
    /// This names the feed-forward part's LayerNorm.
    pub feed_forward_norm: &'static str,
}

/// The default names are those of most Hugging Face encoders, such as `attention.self.query`.
impl Default for Names {
    fn default() -> Self {
        Self {
            attention: [
                "attention.self.query",
                "attention.self.key",
                "attention.self.value",
                "attention.output.dense",
            ],
            attention_norm: "attention.output.LayerNorm",
            feed_forward: ["intermediate.dense", "output.dense"],
            feed_forward_norm: "output.LayerNorm",
        }
    }
}

/// This layer is self-attention and a feed-forward part, each with a residual and a LayerNorm. It takes
/// `[tokens, width]` and the [`GRID_FIELDS`](crate::tokens::GRID_FIELDS), and gives a row for each of
/// its [`Queries`].
#[derive(Debug)]
pub struct Block {
    query: Linear,
    key: Linear,
    value: Linear,
    output: Linear,
    attention_norm: LayerNorm,
    feed_forward: FeedForward,
    feed_forward_norm: LayerNorm,
    queries: Queries,
    design: Design,
}

impl Block {
    /// Declares the block's parameters, each as `{prefix}.{name}.weight` or `{prefix}.{name}.bias`.
    pub fn new(
        scope: &mut Scope,
        prefix: &str,
        names: &Names,
        design: Design,
        queries: Queries,
    ) -> Self {
        let Design { width, hidden, epsilon, .. } = design;
        let name = |part: &str| format!("{prefix}.{part}");
        let inits @ [inner, residual] =
            [design.deviation, design.residual_deviation].map(LinearInit::Normal);
        let mut linear = |index: usize, init| {
            Linear::new(scope, &name(names.attention[index]), &[width, width], init)
        };
        let [up, down] = names.feed_forward.map(name);
        let norms = [names.attention_norm, names.feed_forward_norm].map(name);
        Self {
            query: linear(0, inner),
            key: linear(1, inner),
            value: linear(2, inner),
            output: linear(3, residual),
            attention_norm: LayerNorm::new(scope, &norms[0], width, epsilon),
            feed_forward: FeedForward::new(scope, [&up, &down], width, hidden, inits)
                .with(design.activation),
            feed_forward_norm: LayerNorm::new(scope, &norms[1], width, epsilon),
            queries,
            design,
        }
    }

    /// Runs the attention sublayer. `query_rows` are the rows of `tokens` that have a query.
    fn attend(
        &self,
        context: &mut Context,
        query_rows: &Tensor,
        tokens: &Tensor,
        grid: &impl Sequences,
    ) -> Tensor {
        let Design { heads, attention_probability_dropout: dropout, .. } = self.design;
        let attend = |context: &mut Context, projections: Projections<&Tensor>| {
            grid.attend(context, projections, self.queries, heads, dropout)
        };
        // Baton's own kernels gain nothing from a joined product, whose f32 weight is a copy.
        let mixed = if self.queries == Queries::All && !kernels::run_on(tokens.device()) {
            let all = Linear::apply_joined([&self.query, &self.key, &self.value], context, tokens);
            attend(context, Projections::Joined(&all))
        } else {
            let query = self.query.apply(context, query_rows);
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

    pub(crate) fn apply(
        &self,
        context: &mut Context,
        tokens: &Tensor,
        grid: &impl Sequences,
    ) -> Tensor {
        let query_rows = grid.select(tokens, self.queries);
        if self.design.normalises_first {
            let normed = self.attention_norm.apply(context, tokens);
            let attended = query_rows
                + self.attend(context, &grid.select(&normed, self.queries), &normed, grid);
            let normed = self.feed_forward_norm.apply(context, &attended);
            return attended + self.feed_forward(context, &normed);
        }
        let attended = &query_rows + self.attend(context, &query_rows, tokens, grid);
        let attended = self.attention_norm.apply(context, &attended);
        let sum = &attended + self.feed_forward(context, &attended);
        self.feed_forward_norm.apply(context, &sum)
    }
}

impl Layer for Block {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let mut grid = Grid::new(&inputs[1..]);
        grid.is_causal = self.design.is_causal;
        Ok(vec![self.apply(context, &inputs[0], &grid)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(format!("{:?} {}", self.design, self.queries == Queries::All))
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let Design { width, hidden, heads, max_tokens, typical_tokens: typical, .. } = self.design;
        let queries = |tokens: i64| if self.queries == Queries::All { tokens } else { 1 };
        let products =
            typical * 2 * width * width + queries(typical) * 2 * width * (width + hidden);
        let bytes = |floats: i64| FLOAT * rows as u64 * floats as u64;
        let (all, queries) = (max_tokens, queries(max_tokens));
        let mut cost = LayerCost::from_flops(2.0 * rows as f64 * products as f64);
        cost.output_bytes = bytes(queries * width);
        cost.saved_bytes =
            bytes(all * 2 * width + queries * (7 * width + 2 * hidden + 3 * heads * all));
        cost.deferred_bytes = bytes(all * 3 * width + queries * (5 * width + 2 * hidden));
        cost.input_backward_scratch_bytes =
            bytes(all * 3 * width + queries * (4 * width + 2 * hidden));
        cost
    }
}
