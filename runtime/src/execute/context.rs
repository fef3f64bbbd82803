use baton_torch_ext::autograd::GradientEdge;
use baton_torch_ext::{kernels, random};
use tch::Tensor;

use super::kept::{Keeper, Kept};
use super::store::Store;
use super::tape::Use;
use crate::Parameter;
use crate::seed::Seed;

/// A layer's way to its parameters, to random numbers and to what it has kept, for one forward pass.
///
/// Like tch's plain methods, these panic on a wrong shape, and also on a parameter that the layer
/// did not declare. The runtime reports that as the layer's error.
pub struct Context<'a> {
    pub(super) store: &'a Store,
    pub(super) declared: &'a [Parameter],
    pub(super) seed: Seed,
    pub(super) kept: &'a Kept,
    pub(super) keeper: Keeper,
    pub(super) training: bool,
    /// Whether parameters that train are to get gradients from this pass.
    pub(super) records: bool,
    pub(super) uses: Vec<(GradientEdge, Use)>,
}

impl Context<'_> {
    /// Whether this pass belongs to an update, where dropout is on.
    pub fn is_training(&self) -> bool {
        self.training
    }

    /// The parameter in f32, to use in any way. Prefer [`Self::linear`] and [`Self::embedding`]
    /// for large ones: their gradients are cheaper, and can be left for later.
    pub fn parameter(&mut self, parameter: Parameter) -> Tensor {
        let value = self.store.weight(self.checked(parameter)).detach();
        if !self.trains(parameter) {
            return value;
        }
        self.record(value, Use::Whole(parameter))
    }

    /// `input` `[.., in]` times the transposed `weight` `[out, in]`, plus `bias`, in the run's
    /// compute precision. A weight of more dimensions counts as flattened after the first.
    pub fn linear(&mut self, input: &Tensor, weight: Parameter, bias: Option<Parameter>) -> Tensor {
        let matrix = self.store.compute_weight(self.checked(weight)).flatten(1, -1);
        let input = input.to_kind(matrix.kind()).contiguous();
        let offset = bias.map(|bias| self.store.compute_weight(self.checked(bias)));
        let output = kernels::linear(&input, &matrix, offset);
        let weight = self.trains(weight).then(|| (weight, input.detach()));
        let bias = bias.filter(|&bias| self.trains(bias));
        if weight.is_none() && bias.is_none() {
            return output;
        }
        let is_leaf = !output.requires_grad();
        let output = self.record(output, Use::Linear { weight, bias });
        if is_leaf { reshaped(&output, &output.size()) } else { output }
    }

    /// The rows of `table` `[count, width]` at `indices`, in f32, as `[..indices, width]`.
    pub fn embedding(&mut self, table: Parameter, indices: &Tensor) -> Tensor {
        let flat = indices.reshape([-1]);
        let mut rows = self.store.weight(self.checked(table)).index_select(0, &flat);
        if self.trains(table) {
            rows = self.record(rows, Use::Rows { table, indices: flat });
        }
        reshaped(&rows, &[indices.size(), vec![rows.size()[1]]].concat())
    }

    /// In training, zeroes each element with this probability and scales up the others. The mask
    /// depends on the seed, the update, the layer and the micro-batch, and on nothing else.
    pub fn dropout(&mut self, input: &Tensor, probability: f64) -> Tensor {
        if !self.training || probability == 0.0 {
            return input.shallow_clone();
        }
        let mask = random::dropout_mask(input, self.seed.draw(), probability)
            .unwrap_or_else(|error| panic!("dropout of {probability}: {error}"));
        input * mask
    }

    /// Keeps a copy on this device for this layer's later forward runs, in any graph, of the
    /// micro-batch with the same index. It lasts until [`Pipeline::forget`](crate::Pipeline::forget),
    /// and is outside the budgets.
    ///
    /// # Panics
    /// In training, where a layer may run twice.
    pub fn keep(&mut self, name: &str, tensor: &Tensor) {
        assert!(!self.training, "it keeps `{name}` during an update");
        self.kept.put(self.keeper, name, tensor);
    }

    /// What was last kept under this name, which may be changed in place. Nothing in training.
    pub fn kept(&self, name: &str) -> Option<Tensor> {
        self.kept.get(self.keeper, name).filter(|_| !self.training)
    }

    fn checked(&self, parameter: Parameter) -> Parameter {
        assert!(self.declared.contains(&parameter), "it uses a parameter that it did not declare");
        parameter
    }

    fn trains(&self, parameter: Parameter) -> bool {
        self.records && self.store.trains(parameter)
    }

    /// Asks the input backward pass for the gradient at `tensor`.
    fn record(&mut self, tensor: Tensor, usage: Use) -> Tensor {
        let tensor = if tensor.requires_grad() { tensor } else { tensor.set_requires_grad(true) };
        let edge = GradientEdge::of(&tensor).ok().flatten();
        self.uses.push((edge.expect("a tensor that requires a gradient has an edge"), usage));
        tensor
    }
}

/// For a tensor whose data nothing else reads. Autograd does not take the result for a view, so
/// the layer may change it in place even where `tensor` is a leaf.
fn reshaped(tensor: &Tensor, shape: &[i64]) -> Tensor {
    tensor.internal_unsafe_view(shape)
}
