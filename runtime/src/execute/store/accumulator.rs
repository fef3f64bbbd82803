use baton_torch_ext::kernels::{self, Sum};
use tch::{Device, Tensor};

use crate::Result;

/// A running f32 gradient. The first addition overwrites it, which spares a pass to zero it.
pub struct Accumulator {
    pub(super) sum: Tensor,
    pub(super) mode: Sum,
}

impl Accumulator {
    pub fn add(mut self, gradient: &Tensor) {
        kernels::accumulate(&mut self.sum, self.mode, gradient);
    }

    /// For a linear layer's weight, from its output's gradient and its input.
    pub fn add_product(self, gradient: &Tensor, input: &Tensor) {
        kernels::weight_gradient(&mut self.sum.flatten(1, -1), self.mode, gradient, input);
    }

    /// For a linear layer's bias, from its output's gradient.
    pub fn add_row_sum(mut self, gradient: &Tensor) {
        kernels::bias_gradient(&mut self.sum, self.mode, gradient);
    }

    pub fn add_rows(mut self, indices: &Tensor, rows: &Tensor) -> Result<()> {
        if self.mode == Sum::Start {
            let _ = self.sum.f_zero_()?;
        }
        // Each kind of device has one kernel that adds repeated rows in a fixed order.
        let _ = match self.sum.device() {
            Device::Cpu => self.sum.f_index_add_(0, indices, rows)?,
            _ => self.sum.f_index_put_(&[Some(indices)], rows, true)?,
        };
        Ok(())
    }
}
