//! The numbers that an update reads back from its device: the loss, and what was not finite.
//! They stay on the device until the verdict, so that nothing else waits for a GPU.

use tch::{Kind, Tensor};

use crate::{Error, Result};

/// These are the terms of the loss: one run of them per micro-batch, or one in all for a whole-batch
/// loss.
#[derive(Default)]
pub struct Terms(Vec<Tensor>);

impl Terms {
    pub fn push(&mut self, outputs: &[Tensor]) -> Result<()> {
        for output in outputs {
            if output.dim() != 0 {
                let shape = output.size();
                return Err(Error::Failed(format!(
                    "a loss must be a scalar, not of shape {shape:?}"
                )));
            }
            self.0.push(output.f_detach()?.f_to_kind(Kind::Double)?);
        }
        Ok(())
    }

    /// Returns the weighted sum of the terms, which is zero on a device that does not have the loss.
    /// `weights` has one factor per term.
    pub fn total(&self, weights: &[f64]) -> Result<f64> {
        if self.0.is_empty() {
            return Ok(0.0);
        }
        let sums = Vec::<f64>::try_from(Tensor::f_stack(&self.0, 0)?)?;
        Ok(sums.iter().zip(weights.iter().cycle()).map(|(sum, weight)| sum * weight).sum())
    }
}

/// These are the extremes of layers' outputs, which are finite only if all their elements are.
#[derive(Default)]
pub struct Extremes {
    places: Vec<(usize, usize)>,
    values: Vec<Tensor>,
}

impl Extremes {
    pub fn watch(&mut self, micro_batch: usize, node: usize, outputs: &[Tensor]) -> Result<()> {
        for output in
            outputs.iter().filter(|output| output.is_floating_point() && output.numel() > 0)
        {
            let (lowest, highest) = output.f_detach()?.f_aminmax(None, false)?;
            self.places.extend([(micro_batch, node); 2]);
            self.values.extend([lowest, highest]);
        }
        Ok(())
    }

    /// Returns the earliest (micro-batch, node) with an infinity or a NaN.
    pub fn first_non_finite(&self) -> Result<Option<(usize, usize)>> {
        if self.values.is_empty() {
            return Ok(None);
        }
        let values = Vec::<f64>::try_from(Tensor::f_stack(&self.values, 0)?)?;
        let places = self.places.iter().zip(values);
        Ok(places.filter(|(_, value)| !value.is_finite()).map(|(&place, _)| place).min())
    }
}
