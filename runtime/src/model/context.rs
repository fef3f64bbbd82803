use baton_torch_ext::autograd::{GradientEdge, Saved};
use baton_torch_ext::device::counts_launches;
use baton_torch_ext::{kernels, random};
use smallvec::SmallVec;
use tch::{Device, Kind, Tensor};

use super::kept::{Kept, Key};
use super::{LayerId, Model, Parameter};
use crate::panics::give_up;
use crate::seed::Seed;

/// A context gives a layer its parameters, random numbers and what it has kept, for one forward pass.
///
/// Like tch's plain methods, these panic on a wrong shape, and also on a parameter that the layer
/// did not declare. The runtime reports that as the layer's error.
pub struct Context<'a> {
    pub(crate) model: &'a Model,
    pub(crate) store: &'a dyn DeviceTensors,
    pub(crate) call: Call,
    /// This is `None` in a pass for a CUDA graph, where a layer may keep nothing.
    pub(crate) kept: Option<&'a Kept>,
    pub(crate) uses: Vec<(GradientEdge, Use)>,
}

/// A call describes one forward pass of one layer. The executor runs it.
#[derive(Clone, Copy)]
pub struct Call {
    pub layer: LayerId,
    /// This is the graph's number among its model's graphs.
    pub graph: usize,
    pub node: usize,
    pub micro_batch: usize,
    pub output_count: usize,
    pub seed: Seed,
    pub training: bool,
    /// This says whether a backward pass will follow the call.
    pub backward: bool,
}

/// A use says how a parameter entered a forward pass.
pub enum Use {
    Whole(Parameter),
    /// A linear layer lists only those of its parameters that train. The weight comes with the
    /// product's input, `[.., in]`.
    Linear {
        weight: Option<(Parameter, Saved)>,
        bias: Option<Parameter>,
        /// These are the start and the width of this use's part of a joined product.
        columns: Option<(i64, i64)>,
        /// The weight is `[in, out]`.
        is_transposed: bool,
    },
    Rows {
        table: Parameter,
        indices: Saved,
    },
}

/// A context reads these tensors of the layer's device. The executor provides them, so that a model
/// need not know the executor.
pub trait DeviceTensors {
    fn device(&self) -> Device;

    fn weight(&self, parameter: Parameter) -> &Tensor;

    /// Returns these weights in the compute precision, joined along their first dimension.
    fn compute_weight(&self, parameters: &[Parameter]) -> Tensor;

    fn constant(&self, name: &str, make: Box<dyn FnOnce(Device) -> Tensor + '_>) -> Tensor;

    /// Returns a new copy of a buffer as the earlier micro-batches left it, for this one to change.
    fn draft(&self, buffer: Parameter, micro_batch: usize) -> Tensor;
}

impl Context<'_> {
    /// Returns whether this pass belongs to an update, where dropout is on.
    pub fn is_training(&self) -> bool {
        self.call.training
    }

    /// Returns the parameter in f32, to use in any way. Prefer [`Self::linear`] and [`Self::embedding`]
    /// for large ones: their gradients are cheaper, and can be left for later.
    pub fn parameter(&mut self, parameter: Parameter) -> Tensor {
        let value = self.store.weight(self.checked(parameter)).detach().to_kind(Kind::Float);
        if self.trains(parameter) {
            self.record(&value, Use::Whole(parameter));
        }
        value
    }

    /// Returns a [buffer](crate::Scope::buffer), to read and to change in place. Call it once in a pass.
    ///
    /// In training, it is as the update's earlier micro-batches left it, also if this pass runs twice.
    /// The changes last if the update is applied, and all replicas then take those of the first. Outside
    /// training, changes are dropped.
    pub fn buffer(&mut self, buffer: Parameter) -> Tensor {
        assert!(self.model.parameters[self.checked(buffer).0].is_buffer, "it is not a buffer");
        if !self.call.training {
            return self.store.weight(buffer).copy();
        }
        if self.kept.is_none() {
            give_up("it changes a buffer");
        }
        self.store.draft(buffer, self.call.micro_batch)
    }

    /// Returns the name of the graph that this pass belongs to.
    #[doc(hidden)]
    pub fn graph(&self) -> &str {
        &self.model.graphs[self.call.graph].name
    }

    /// Returns the device on which the layer makes its tensors.
    #[doc(hidden)]
    pub fn device(&self) -> Device {
        self.store.device()
    }

    /// Returns a new seed, which depends on what a [dropout](Self::dropout) mask does.
    #[doc(hidden)]
    pub fn draw_seed(&mut self) -> u64 {
        self.call.seed.draw()
    }

    /// Returns `input` `[.., in]` times the transposed `weight` `[out, in]`, plus `bias`, in the run's
    /// compute precision. A weight of more dimensions counts as flattened after the first.
    pub fn linear(&mut self, input: &Tensor, weight: Parameter, bias: Option<Parameter>) -> Tensor {
        self.joined_linear(input, &[weight], bias.as_slice())
    }

    /// Returns the results of [`Self::linear`] for several weights, side by side in the last dimension,
    /// from one product. `biases` has one for each weight, or none.
    pub fn joined_linear(
        &mut self,
        input: &Tensor,
        weights: &[Parameter],
        biases: &[Parameter],
    ) -> Tensor {
        self.product(input, weights, biases, false)
    }

    /// Does what [`Self::linear`] does, for a `weight` that is stored as `[in, out]`.
    #[doc(hidden)]
    pub fn transposed_linear(
        &mut self,
        input: &Tensor,
        weight: Parameter,
        bias: Option<Parameter>,
    ) -> Tensor {
        self.product(input, &[weight], bias.as_slice(), true)
    }

    fn product(
        &mut self,
        input: &Tensor,
        weights: &[Parameter],
        biases: &[Parameter],
        is_transposed: bool,
    ) -> Tensor {
        weights.iter().chain(biases).for_each(|&parameter| _ = self.checked(parameter));
        let matrix = self.store.compute_weight(weights).flatten(1, -1);
        let matrix = if is_transposed { matrix.tr() } else { matrix };
        let offset = (!biases.is_empty()).then(|| self.store.compute_weight(biases));
        let cast = input.to_kind(matrix.kind()).contiguous();
        let is_rounded = input.kind() == Kind::Float && cast.kind() != Kind::Float;
        let output = match is_rounded && counts_launches(input.device()) {
            true => kernels::linear_of_cast(input, &cast, &matrix, offset.as_ref()),
            false => kernels::linear(&cast, &matrix, offset.as_ref()),
        };
        let (is_leaf, mut start) = (!output.requires_grad(), 0);
        let mut uses = SmallVec::<[Use; 1]>::new();
        for (index, &weight) in weights.iter().enumerate() {
            let width = self.model.parameters[weight.0].shape[0];
            let columns = (weights.len() > 1).then_some((start, width));
            start += width;
            let weight = self.trains(weight).then(|| (weight, Saved::new(&cast)));
            let bias = biases.get(index).copied().filter(|&bias| self.trains(bias));
            if weight.is_some() || bias.is_some() {
                uses.push(Use::Linear { weight, bias, columns, is_transposed });
            }
        }
        let becomes_leaf = is_leaf && !uses.is_empty();
        uses.into_iter().for_each(|usage| self.record(&output, usage));
        if becomes_leaf { reshaped(&output, &output.size()) } else { output }
    }

    /// Returns the rows of `table` `[count, width]` at `indices`, in f32, as `[..indices, width]`.
    pub fn embedding(&mut self, table: Parameter, indices: &Tensor) -> Tensor {
        let flat = indices.reshape([-1]);
        let rows =
            self.store.weight(self.checked(table)).index_select(0, &flat).to_kind(Kind::Float);
        if self.trains(table) {
            self.record(&rows, Use::Rows { table, indices: Saved::new(&flat) });
        }
        reshaped(&rows, &[indices.size(), vec![rows.size()[1]]].concat())
    }

    /// In training, zeroes each element with this probability and scales up the others. The mask
    /// depends on the seed, the update, the layer and the micro-batch, and on nothing else.
    pub fn dropout(&mut self, input: &Tensor, probability: f64) -> Tensor {
        if !self.call.training || probability == 0.0 {
            return input.shallow_clone();
        }
        let dropped = match counts_launches(input.device()) {
            true => input.f_native_dropout(probability, true).map(|(dropped, _)| dropped),
            false => random::dropout_mask(input, self.call.seed.draw(), probability)
                .and_then(|mask| input.f_mul(&mask)),
        };
        dropped.unwrap_or_else(|error| panic!("dropout of {probability}: {error}"))
    }

    /// Returns a tensor that never changes, such as a mask. `make` runs once for each `name`, which all
    /// layers share, so the name says all that the tensor depends on. It is outside the budgets.
    pub fn constant(&self, name: &str, make: impl FnOnce(Device) -> Tensor) -> Tensor {
        self.store.constant(name, Box::new(make))
    }

    /// Keeps a copy on this device for this layer's later forward runs, in any graph, of the
    /// micro-batch with the same index. It lasts until [`Pipeline::forget`](crate::Pipeline::forget),
    /// and is outside the budgets.
    ///
    /// # Panics
    /// In training, where a layer may run twice.
    pub fn keep(&mut self, name: &str, tensor: &Tensor) {
        assert!(!self.call.training, "it keeps `{name}` during an update");
        let (kept, key) = self.kept_and_key();
        kept.put(key, name, tensor);
    }

    /// Returns what was last kept under this name, which may be changed in place. In training it
    /// returns `None`.
    pub fn kept(&self, name: &str) -> Option<Tensor> {
        let (kept, key) = (!self.call.training).then(|| self.kept_and_key())?;
        kept.get(key, name)
    }

    fn kept_and_key(&self) -> (&Kept, Key) {
        let kept = self.kept.unwrap_or_else(|| give_up("it keeps tensors between calls"));
        (kept, (self.call.layer.0, self.call.micro_batch))
    }

    fn checked(&self, parameter: Parameter) -> Parameter {
        let declared = &self.model.layers[self.call.layer.0].parameters;
        assert!(declared.contains(&parameter), "it uses a parameter that it did not declare");
        parameter
    }

    fn trains(&self, parameter: Parameter) -> bool {
        self.call.backward && !self.model.parameters[parameter.0].frozen
    }

    /// Asks the input backward pass for the gradient at `tensor`.
    fn record(&mut self, tensor: &Tensor, usage: Use) {
        if !tensor.requires_grad() {
            let _ = tensor.set_requires_grad(true);
        }
        let edge = GradientEdge::of(tensor).ok().flatten();
        self.uses.push((edge.expect("a tensor that requires a gradient has an edge"), usage));
    }
}

/// Reshapes a tensor whose data nothing else reads. Autograd does not take the result for a view, so
/// the layer may change it in place even where `tensor` is a leaf.
fn reshaped(tensor: &Tensor, shape: &[i64]) -> Tensor {
    tensor.internal_unsafe_view(shape)
}
