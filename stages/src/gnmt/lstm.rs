//! An LSTM over packed tokens. Its gates are in PyTorch's order (input, forget, cell, output), and
//! share one bias. The state is f32 in any compute precision.

use baton_runtime::{Context, Init, LayerCost, Parameter, Scope};
use baton_torch_ext::kernels;
use tch::{Kind, Tensor};

use super::Stack;
use crate::nn::FLOAT;

pub struct Lstm {
    input_weight: Parameter,
    recurrent_weight: Parameter,
    bias: Parameter,
    inputs: i64,
    width: i64,
    forget_bias: f64,
}

/// The hidden state and the cell are both `[rows, width]`. Before a sentence's first token there is no
/// state, which counts as zeros.
pub struct State {
    pub hidden: Tensor,
    cell: Tensor,
}

impl Lstm {
    pub fn new(scope: &mut Scope, name: &str, stack: &Stack, inputs: i64) -> Self {
        let (width, gates) = (stack.width, 4 * stack.width);
        let init = stack.init([gates, inputs + width]);
        Self {
            input_weight: scope.parameter(&format!("{name}.weight_ih"), &[gates, inputs], init),
            recurrent_weight: scope.parameter(&format!("{name}.weight_hh"), &[gates, width], init),
            bias: scope.parameter(&format!("{name}.bias"), &[gates], Init::Constant(0.0)),
            inputs,
            width,
            forget_bias: stack.forget_bias,
        }
    }

    /// Maps `[tokens, inputs]` to `[tokens, width]`, and also returns the state after the last of the
    /// `steps`.
    pub fn run(
        &self,
        context: &mut Context,
        inputs: &Tensor,
        steps: &[i64],
        mut state: Option<State>,
    ) -> (Tensor, State) {
        let mut outputs = Vec::new();
        for gates in self.input_gates(context, inputs, steps) {
            let next = self.step(context, gates, state);
            outputs.push(next.hidden.shallow_clone());
            state = Some(next);
        }
        (Tensor::cat(&outputs, 0), state.expect("a sentence has at least one token"))
    }

    /// Returns the inputs' share of each step's gates, from one product for all steps.
    pub fn input_gates(
        &self,
        context: &mut Context,
        inputs: &Tensor,
        steps: &[i64],
    ) -> Vec<Tensor> {
        let mut gates =
            context.linear(inputs, self.input_weight, Some(self.bias)).to_kind(Kind::Float);
        if self.forget_bias != 0.0 {
            let offset = Tensor::zeros([4, self.width], (Kind::Float, gates.device()));
            let _ = offset.get(1).fill_(self.forget_bias);
            gates += offset.view([-1]);
        }
        gates.split_with_sizes(steps, 0)
    }

    /// Takes one step. `before` may have more rows than `gates`: those of sentences that have ended.
    pub fn step(&self, context: &mut Context, gates: Tensor, before: Option<State>) -> State {
        let rows = gates.size()[0];
        let before = before.map(|State { hidden, cell }| {
            let hidden = first_rows(&hidden, rows);
            [context.linear(&hidden, self.recurrent_weight, None), first_rows(&cell, rows)]
        });
        let [hidden, cell] = kernels::lstm_cell(&gates, before.as_ref().map(<[_; 2]>::each_ref));
        State { hidden, cell }
    }

    /// Returns what the last decoding step kept, in the rows of this one.
    pub fn resumed(&self, context: &Context, parents: &Tensor) -> State {
        let [hidden, cell] =
            ["hidden", "cell"].map(|name| inherited(context, name, parents, self.width));
        State { hidden, cell }
    }

    /// Estimates the cost, with `more_inputs` that reach the gates through another weight.
    pub fn estimate(&self, tokens: u64, more_inputs: i64) -> LayerCost {
        let (inputs, width) = ((self.inputs + more_inputs) as u64, self.width as u64);
        let mut cost = LayerCost::from_flops((8 * tokens * width * (inputs + width)) as f64);
        cost.output_bytes = FLOAT * tokens * width;
        cost.saved_bytes = FLOAT * tokens * (2 * inputs + 7 * width);
        cost.deferred_bytes = FLOAT * tokens * (inputs + 9 * width);
        cost.input_backward_scratch_bytes = FLOAT * tokens * (inputs + 8 * width);
        cost
    }
}

impl State {
    pub fn keep(&self, context: &mut Context) {
        context.keep("hidden", &self.hidden);
        context.keep("cell", &self.cell);
    }
}

/// Returns the rows of a kept tensor that `parents` `[sentences, hypotheses]` name. The first step
/// gets zeros of that `width`, so that it takes the memory of a later one, and can be measured for both.
pub fn inherited(context: &Context, name: &str, parents: &Tensor, width: i64) -> Tensor {
    match context.kept(name) {
        Some(kept) => kept.index_select(0, &parents.flatten(0, 1)),
        None => Tensor::zeros([parents.numel() as i64, width], (Kind::Float, context.device())),
    }
}

/// Returns a tensor's first rows. No view is made of a tensor that has just these rows, since a view's
/// gradient is a copy.
pub fn first_rows(tensor: &Tensor, rows: i64) -> Tensor {
    if tensor.size()[0] == rows { tensor.shallow_clone() } else { tensor.narrow(0, 0, rows) }
}
