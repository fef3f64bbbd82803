//! The parts to build a network from.
//!
//! A part holds no tensors. Its `new` declares parameters in a layer's [`Scope`], and its `apply` reads
//! them through the [`Context`]. Like tch's plain methods, `apply` panics on a wrong shape, which the
//! runtime reports as the layer's error.
//!
//! This is a whole transformer layer, over `[batch, length, 32]` with four heads:
//!
//! ```
//! use baton_runtime::{Batch, Context, Graph, Layer, LayerError, Model, Options};
//! use baton_runtime::{Pipeline, Placement, Scope, Split};
//! use baton_stages::nn::{FeedForward, LayerNorm, Linear, LinearInit, attention};
//! use tch::{Device, Kind, Tensor};
//!
//! struct Block {
//!     norms: [LayerNorm; 2],
//!     qkv: Linear,
//!     output: Linear,
//!     feed_forward: FeedForward,
//! }
//!
//! impl Block {
//!     fn new(scope: &mut Scope, prefix: &str) -> Self {
//!         let (name, init) = (|part| format!("{prefix}.{part}"), LinearInit::FanIn);
//!         Self {
//!             norms: ["norm1", "norm2"].map(|part| LayerNorm::new(scope, &name(part), 32, 1e-5)),
//!             qkv: Linear::new(scope, &name("qkv"), &[3 * 32, 32], init),
//!             output: Linear::new(scope, &name("output"), &[32, 32], init),
//!             feed_forward: FeedForward::new(scope, [&name("up"), &name("down")], 32, 128, [init; 2]),
//!         }
//!     }
//! }
//!
//! impl Layer for Block {
//!     fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
//!         let normed = self.norms[0].apply(context, &inputs[0]);
//!         let qkv = self.qkv.apply(context, &normed).unflatten(2, [3, 4, -1]);
//!         let [query, key, value] = [0, 1, 2].map(|part| qkv.select(2, part).transpose(1, 2));
//!         let mixed = attention(&query, &key, &value, None).transpose(1, 2).flatten(2, 3);
//!         let attended = &inputs[0] + self.output.apply(context, &mixed);
//!         let normed = self.norms[1].apply(context, &attended);
//!         Ok(vec![attended + self.feed_forward.apply(context, &normed)])
//!     }
//! }
//!
//! let mut model = Model::default();
//! let block = model.layer("blocks", |scope| Block::new(scope, "blocks.0"));
//! model.graph(Graph::new("run", &["x"]).then(block, &["x"], &["y"]).outputs(&["y"]))?;
//!
//! let split = Split::new(Placement::balanced(&model, 1)?, vec![Device::Cpu]);
//! let mut pipeline = Pipeline::new(model, split, &Options::default())?;
//! let batch = Batch::new(2).with("x", Tensor::randn([2, 5, 32], (Kind::Float, Device::Cpu)));
//! assert_eq!(pipeline.forward("run", &[batch])?[0].field("y").unwrap().size(), [2, 5, 32]);
//! # Ok::<(), baton_runtime::Error>(())
//! ```

use baton_runtime::{Context, Init, LayerCost, Parameter, Scope};
use baton_torch_ext::kernels;
use tch::{Kind, Tensor};

/// An f32 takes this many bytes, for estimates.
pub(crate) const FLOAT: u64 = 4;

/// A linear layer has a weight and a bias, as PyTorch's `nn.Linear` does.
#[derive(Debug)]
pub struct Linear {
    weight: Parameter,
    bias: Parameter,
}

/// This says what the first values of a [`Linear`]'s weight and bias are.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum LinearInit {
    /// Both are uniform within one over the root of the input width, which is PyTorch's default.
    FanIn,
    /// The weight is normal with this standard deviation, and the bias is zero.
    Normal(f64),
    /// The weight has this value everywhere, and the bias is zero.
    Constant(f64),
}

impl Linear {
    /// Declares `{name}.weight` and `{name}.bias`. `shape` is the weight's: `[out, in]`, or a
    /// convolution's `[out, channels, height, width]`, which counts as flattened after `out`.
    pub fn new(scope: &mut Scope, name: &str, shape: &[i64], init: LinearInit) -> Self {
        let bound = Init::Uniform((shape[1..].iter().product::<i64>() as f64).sqrt().recip());
        let (weight, bias) = match init {
            LinearInit::FanIn => (bound, bound),
            LinearInit::Normal(deviation) => (Init::Normal(deviation), Init::Constant(0.0)),
            LinearInit::Constant(value) => (Init::Constant(value), Init::Constant(0.0)),
        };
        Self {
            weight: scope.parameter(&format!("{name}.weight"), shape, weight),
            bias: scope.parameter(&format!("{name}.bias"), &shape[..1], bias),
        }
    }

    /// Maps `input` `[.., in]` to `[.., out]`, in the run's compute precision.
    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        context.linear(input, self.weight, Some(self.bias))
    }

    /// Returns the results of all `linears`, side by side, from one product.
    pub(crate) fn apply_joined<const N: usize>(
        linears: [&Self; N],
        context: &mut Context,
        input: &Tensor,
    ) -> Tensor {
        context.joined_linear(input, &linears.map(|it| it.weight), &linears.map(|it| it.bias))
    }
}

/// A LayerNorm has a learned scale and shift, as PyTorch's `nn.LayerNorm` does.
#[derive(Debug)]
pub struct LayerNorm {
    weight: Parameter,
    bias: Parameter,
    epsilon: f64,
}

impl LayerNorm {
    /// Declares `{name}.weight`, which starts at one, and `{name}.bias`, which starts at zero.
    /// `epsilon` is added to the variance.
    pub fn new(scope: &mut Scope, name: &str, width: i64, epsilon: f64) -> Self {
        let weight = scope.parameter(&format!("{name}.weight"), &[width], Init::Constant(1.0));
        let bias = scope.parameter(&format!("{name}.bias"), &[width], Init::Constant(0.0));
        Self { weight, bias, epsilon }
    }

    /// Normalises `input` `[.., width]` over its last dimension, always in f32.
    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let (weight, bias) = (context.parameter(self.weight), context.parameter(self.bias));
        kernels::layer_norm(&input.to_kind(Kind::Float), &weight, &bias, self.epsilon)
    }
}

/// This is GELU, or one of its approximations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// This is the exact one.
    Gelu,
    /// This is PyTorch's `approximate="tanh"`.
    TanhGelu,
    /// This is `x * sigmoid(1.702 * x)`.
    QuickGelu,
}

/// A feed-forward part is two linear layers with an exact GELU between them.
#[derive(Debug)]
pub struct FeedForward {
    up: Linear,
    activation: Activation,
    down: Linear,
}

impl FeedForward {
    /// Declares a [`Linear`] from `width` to `hidden` and one back, with these names and first values.
    pub fn new(
        scope: &mut Scope,
        names: [&str; 2],
        width: i64,
        hidden: i64,
        [up, down]: [LinearInit; 2],
    ) -> Self {
        Self {
            up: Linear::new(scope, names[0], &[hidden, width], up),
            activation: Activation::Gelu,
            down: Linear::new(scope, names[1], &[width, hidden], down),
        }
    }

    pub(crate) fn with(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Maps `input` `[.., width]` to the same shape, in the run's compute precision.
    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let activate = match self.activation {
            Activation::Gelu => kernels::gelu,
            Activation::TanhGelu => kernels::tanh_gelu,
            Activation::QuickGelu => kernels::quick_gelu,
        };
        let hidden = activate(&self.up.apply(context, input));
        self.down.apply(context, &hidden)
    }
}

/// Computes fused attention over `[batch, heads, length, head]`, without dropout. The three tensors
/// have one dtype. A boolean `mask` says which keys a query sees, and any other is added to its scores.
///
/// ```
/// use baton_stages::nn::attention;
/// use tch::{Device, Kind, Tensor};
///
/// let heads = Tensor::randn([2, 4, 5, 8], (Kind::Float, Device::Cpu));
/// let causal = Tensor::ones([5, 5], (Kind::Bool, Device::Cpu)).tril(0);
/// let mixed = attention(&heads, &heads, &heads, Some(&causal));
/// // The first query sees only the first key.
/// assert!(mixed.select(2, 0).allclose(&heads.select(2, 0), 1e-5, 1e-6, false));
/// ```
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> Tensor {
    Tensor::scaled_dot_product_attention(query, key, value, mask, 0.0, false, None, false)
}

/// This says what is dropped of attention's probabilities.
pub(crate) enum Dropout {
    /// libtorch drops this share by its own draws. Use it only where [`kernels::attention_can_drop`],
    /// or for zero.
    Share(f64),
    /// The probabilities are multiplied by these factors.
    Factors(Tensor),
}

/// Computes [`attention`] with dropout on its probabilities, and with a `mask` to add.
pub(crate) fn attention_with_dropout(
    [query, key, value]: [&Tensor; 3],
    mask: &Tensor,
    dropout: &Dropout,
) -> Tensor {
    match dropout {
        &Dropout::Share(share) => kernels::fused_attention([query, key, value], mask, share),
        Dropout::Factors(factors) => {
            let scaled = query / (query.size()[3] as f64).sqrt();
            let weights = (scaled.matmul(&key.transpose(2, 3)) + mask).softmax(-1, Kind::Float);
            (weights * factors).to_kind(value.kind()).matmul(value)
        }
    }
}

/// Returns the rows of `[count, width]` at `indices`, as `[..indices, width]`. On a GPU, the
/// deterministic gradient of `index_select` always sorts, where this one takes a single kernel for few
/// indices.
pub(crate) fn rows_at(rows: &Tensor, indices: &Tensor) -> Tensor {
    Tensor::embedding(rows, indices, -1, false, false)
}

/// Scales each row to length one. A row of zeros stays as it is.
pub(crate) fn unit_rows(rows: &Tensor) -> Tensor {
    rows / rows.norm_scalaropt_dim(2, [-1], true).clamp_min(1e-8)
}

/// Estimates the cost of a layer that is little more than one product of `rows` rows with a weight of
/// `[out, in]`, for [`Layer::estimate`](baton_runtime::Layer::estimate).
pub fn linear_cost(rows: u64, [outputs, inputs]: [i64; 2]) -> LayerCost {
    let mut cost = LayerCost::from_flops(2.0 * rows as f64 * (outputs * inputs) as f64);
    cost.output_bytes = FLOAT * rows * outputs as u64;
    cost.saved_bytes = FLOAT * rows * inputs as u64 + cost.output_bytes;
    cost.deferred_bytes = cost.saved_bytes;
    cost.input_backward_scratch_bytes = 2 * cost.output_bytes;
    cost
}
