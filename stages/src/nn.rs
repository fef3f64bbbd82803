//! The parts that transformers share.

use baton_runtime::{Context, Init, LayerCost, Parameter, Scope};
use baton_torch_ext::kernels;
use tch::{Kind, Tensor};

/// Bytes of an f32, for estimates.
pub const FLOAT: u64 = 4;

pub struct Linear {
    weight: Parameter,
    bias: Parameter,
}

/// The first values of a [`Linear`]'s weight and bias.
#[derive(Clone, Copy)]
pub enum LinearInit {
    /// PyTorch's default: both uniform within one over the root of the input width.
    FanIn,
    /// A normal weight of this deviation, and a zero bias.
    Normal(f64),
    /// This weight everywhere, and a zero bias.
    Constant(f64),
}

impl Linear {
    /// `shape` is `[out, in]`, or a convolution's `[out, channels, height, width]`.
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

    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        context.linear(input, self.weight, Some(self.bias))
    }

    /// The results of all, side by side, from one product.
    pub fn apply_joined<const N: usize>(
        linears: [&Self; N],
        context: &mut Context,
        input: &Tensor,
    ) -> Tensor {
        context.joined_linear(input, &linears.map(|it| it.weight), &linears.map(|it| it.bias))
    }
}

pub struct LayerNorm {
    weight: Parameter,
    bias: Parameter,
    epsilon: f64,
}

impl LayerNorm {
    pub fn new(scope: &mut Scope, name: &str, width: i64, epsilon: f64) -> Self {
        let weight = scope.parameter(&format!("{name}.weight"), &[width], Init::Constant(1.0));
        let bias = scope.parameter(&format!("{name}.bias"), &[width], Init::Constant(0.0));
        Self { weight, bias, epsilon }
    }

    /// Always in f32.
    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let (weight, bias) = (context.parameter(self.weight), context.parameter(self.bias));
        kernels::layer_norm(&input.to_kind(Kind::Float), &weight, &bias, self.epsilon)
    }
}

/// Two linear layers with an exact GELU between them.
pub struct FeedForward {
    up: Linear,
    down: Linear,
}

impl FeedForward {
    pub fn new(
        scope: &mut Scope,
        names: [&str; 2],
        width: i64,
        hidden: i64,
        [up, down]: [LinearInit; 2],
    ) -> Self {
        Self {
            up: Linear::new(scope, names[0], &[hidden, width], up),
            down: Linear::new(scope, names[1], &[width, hidden], down),
        }
    }

    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        let hidden = kernels::gelu(&self.up.apply(context, input));
        self.down.apply(context, &hidden)
    }
}

/// Fused attention over `[batch, heads, length, head]`. `mask` says which keys a query sees, or is
/// added to its scores.
pub fn attention(query: &Tensor, key: &Tensor, value: &Tensor, mask: Option<&Tensor>) -> Tensor {
    Tensor::scaled_dot_product_attention(query, key, value, mask, 0.0, false, None, false)
}

/// What is dropped of attention's probabilities.
pub enum Dropout {
    /// This share, by libtorch's own draws. Only where [`kernels::attention_can_drop`], or for zero.
    Share(f64),
    /// They are multiplied by these.
    Factors(Tensor),
}

/// As [`attention`], with a `mask` to add.
pub fn attention_with_dropout(
    [query, key, value]: [&Tensor; 3],
    mask: &Tensor,
    dropout: &Dropout,
) -> Tensor {
    match dropout {
        &Dropout::Share(share) => {
            let mask = Some(mask);
            Tensor::scaled_dot_product_attention(query, key, value, mask, share, false, None, false)
        }
        Dropout::Factors(factors) => {
            let scaled = query / (query.size()[3] as f64).sqrt();
            let weights = (scaled.matmul(&key.transpose(2, 3)) + mask).softmax(-1, Kind::Float);
            (weights * factors).to_kind(value.kind()).matmul(value)
        }
    }
}

/// The rows of `[count, width]` at `indices`, as `[..indices, width]`. On a GPU, the deterministic
/// gradient of `index_select` always sorts, where this one takes a single kernel for few indices.
pub fn rows_at(rows: &Tensor, indices: &Tensor) -> Tensor {
    Tensor::embedding(rows, indices, -1, false, false)
}

/// Scales each row to length one. A row of zeros stays as it is.
pub fn unit_rows(rows: &Tensor) -> Tensor {
    rows / rows.norm_scalaropt_dim(2, [-1], true).clamp_min(1e-8)
}

/// The cost of a layer that is little more than one product with a weight of `[out, in]`.
pub fn linear_cost(rows: u64, [outputs, inputs]: [i64; 2]) -> LayerCost {
    let mut cost = LayerCost::from_flops(2.0 * rows as f64 * (outputs * inputs) as f64);
    cost.output_bytes = FLOAT * rows * outputs as u64;
    cost.saved_bytes = FLOAT * rows * inputs as u64 + cost.output_bytes;
    cost.deferred_bytes = cost.saved_bytes;
    cost.input_backward_scratch_bytes = 2 * cost.output_bytes;
    cost
}
