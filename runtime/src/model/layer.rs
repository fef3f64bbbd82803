use serde::{Deserialize, Serialize};
use tch::Tensor;

use crate::{Context, LayerError};

/// A layer is the unit of placement, autograd, recomputation and cost.
///
/// A layer holds no tensors: it names its parameters, and reaches them through the [`Context`].
pub trait Layer: Send + Sync + 'static {
    /// Computes the layer's outputs, in the order the graph names them.
    ///
    /// It may run twice for a micro-batch, and must then give the same values. So it takes its
    /// random numbers from `context`, and leaves `inputs` unchanged. A panic counts as an error.
    ///
    /// Under [CUDA graphs](crate::Split::cuda_graphs) it runs a few times for each shape of inputs, and
    /// its work is replayed for the other micro-batches.
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError>;

    /// Returns what the layer costs for a micro-batch of `rows` samples, for a plan that has no
    /// measured costs. By default all layers cost the same and hold no memory.
    fn estimate(&self, rows: usize) -> LayerCost {
        LayerCost::from_flops(1e6 * rows as f64)
    }

    /// Returns whatever decides the layer's cost, besides its type and the shapes of its inputs and
    /// parameters. A [`Profiler`](crate::Profiler) measures layers that agree in all of these once, and
    /// remembers the result. A layer that gives `None` is measured for itself, every time.
    fn cost_key(&self) -> Option<String> {
        None
    }
}

/// These are the time and temporary memory that a layer takes for one micro-batch.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerCost {
    /// The forward pass takes this many seconds.
    pub forward: f64,
    /// The half of the backward pass that gives the inputs' gradients takes this many seconds.
    pub input_backward: f64,
    /// The half of the backward pass that adds to the parameters' gradients takes this many seconds.
    pub weight_backward: f64,
    /// The parameters' gradient norms and optimizer step take this many seconds, once per update.
    pub step: f64,
    /// This many bytes of activations are held from the forward pass to the input backward, not
    /// counting the inputs.
    pub saved_bytes: u64,
    /// This many bytes are held from the input backward to the weight backward.
    pub deferred_bytes: u64,
    /// This is the most that the forward pass takes beyond what is held when it starts. It counts as at
    /// least the activations and an output.
    pub forward_scratch_bytes: u64,
    /// This is the most that the input backward takes beyond what is held when it starts.
    pub input_backward_scratch_bytes: u64,
    /// This is the most that the weight backward takes beyond what is held when it starts.
    pub weight_backward_scratch_bytes: u64,
    /// This is the size of the largest output.
    pub output_bytes: u64,
}

impl LayerCost {
    /// Returns the times of a layer made of matrix products, at a nominal 70 GFLOP/s (one CPU core).
    pub fn from_flops(forward_flops: f64) -> Self {
        let seconds = forward_flops / 70e9;
        Self {
            forward: seconds,
            input_backward: seconds,
            weight_backward: seconds,
            ..Self::default()
        }
    }

    /// Returns these times, with the larger of each size here and in `other`.
    pub(crate) fn with_room_for(mut self, other: &Self) -> Self {
        let raise = |own: &mut u64, other: u64| *own = other.max(*own);
        raise(&mut self.saved_bytes, other.saved_bytes);
        raise(&mut self.deferred_bytes, other.deferred_bytes);
        raise(&mut self.forward_scratch_bytes, other.forward_scratch_bytes);
        raise(&mut self.input_backward_scratch_bytes, other.input_backward_scratch_bytes);
        raise(&mut self.weight_backward_scratch_bytes, other.weight_backward_scratch_bytes);
        raise(&mut self.output_bytes, other.output_bytes);
        self
    }
}
