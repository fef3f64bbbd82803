//! Where a program finds its weights: in a pipeline, or as plain tensors.

use baton_runtime::{Context, Parameter};
use parking_lot::Mutex;
use tch::{Device, Kind, TchError, Tensor};

type Result<T = Tensor> = std::result::Result<T, TchError>;

/// This is libtorch's number for the dtype.
const BFLOAT16: u8 = 15;

/// Each weight is known by its place among the layer's.
pub trait Weights {
    fn device(&self) -> Device;

    fn parameter(&mut self, index: usize) -> Tensor;

    fn buffer(&mut self, index: usize) -> Tensor;

    fn constant(&self, name: &str, value: &Mutex<Tensor>) -> Tensor;

    /// The product is in the pipeline's precision, which is that of `autocast` or else f32.
    fn linear(
        &mut self,
        input: &Tensor,
        weight_and_bias: (usize, Option<usize>),
        is_transposed: bool,
        autocast: Option<u8>,
    ) -> Result;

    fn embedding(&mut self, table: usize, indices: &Tensor) -> Result;

    fn dropout(&mut self, input: &Tensor, probability: f64) -> Result;
}

pub struct InPipeline<'a, 'b> {
    pub context: &'a mut Context<'b>,
    pub parameters: &'a [Parameter],
}

impl Weights for InPipeline<'_, '_> {
    fn device(&self) -> Device {
        self.context.device()
    }

    fn parameter(&mut self, index: usize) -> Tensor {
        self.context.parameter(self.parameters[index])
    }

    fn buffer(&mut self, index: usize) -> Tensor {
        self.context.buffer(self.parameters[index])
    }

    fn constant(&self, name: &str, value: &Mutex<Tensor>) -> Tensor {
        self.context.constant(name, |device| value.lock().to_device(device))
    }

    fn linear(
        &mut self,
        input: &Tensor,
        (weight, bias): (usize, Option<usize>),
        is_transposed: bool,
        _: Option<u8>,
    ) -> Result {
        let (weight, bias) = (self.parameters[weight], bias.map(|bias| self.parameters[bias]));
        Ok(match is_transposed {
            true => self.context.transposed_linear(input, weight, bias),
            false => self.context.linear(input, weight, bias),
        })
    }

    fn embedding(&mut self, table: usize, indices: &Tensor) -> Result {
        Ok(self.context.embedding(self.parameters[table], &indices.f_to_kind(Kind::Int64)?))
    }

    fn dropout(&mut self, input: &Tensor, probability: f64) -> Result {
        Ok(self.context.dropout(input, probability))
    }
}

/// These tensors are on the CPU, and autograd follows them.
pub struct Plain(pub Vec<Tensor>);

impl Weights for Plain {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn parameter(&mut self, index: usize) -> Tensor {
        self.0[index].shallow_clone()
    }

    fn buffer(&mut self, index: usize) -> Tensor {
        self.parameter(index)
    }

    fn constant(&self, _: &str, value: &Mutex<Tensor>) -> Tensor {
        value.lock().shallow_clone()
    }

    fn linear(
        &mut self,
        input: &Tensor,
        (weight, bias): (usize, Option<usize>),
        is_transposed: bool,
        autocast: Option<u8>,
    ) -> Result {
        let half = |number| if number == BFLOAT16 { Kind::BFloat16 } else { Kind::Half };
        let kind = autocast.map_or(Kind::Float, half);
        let weight = self.0[weight].f_to_kind(kind)?;
        let bias = bias.map(|bias| self.0[bias].f_to_kind(kind)).transpose()?;
        let weight = if is_transposed { weight.f_tr()? } else { weight };
        input.f_to_kind(kind)?.f_linear(&weight, bias)
    }

    fn embedding(&mut self, table: usize, indices: &Tensor) -> Result {
        Tensor::f_embedding(&self.0[table], indices, -1, false, false)
    }

    fn dropout(&mut self, input: &Tensor, probability: f64) -> Result {
        input.f_dropout(probability, true)
    }
}
