//! The published parametrisation: weights start standard normal, and each product is scaled as it
//! runs. Folding the scale into the first weights would change the size of Adam's steps.

use baton_runtime::{Context, Init, Parameter, Scope};
use tch::Tensor;

pub const STANDARD_NORMAL: Init = Init::Normal(1.0);

/// This is a linear map without a bias, divided by the root of its fan-in.
pub struct Scaled {
    weight: Parameter,
    scale: f64,
}

impl Scaled {
    /// Declares the weight, whose `shape` is `[out, in]`, where `in` may have several dimensions.
    pub fn new(scope: &mut Scope, name: &str, shape: &[i64]) -> Self {
        let weight = scope.parameter(&format!("{name}.weight"), shape, STANDARD_NORMAL);
        Self { weight, scale: (shape[1..].iter().product::<i64>() as f64).sqrt().recip() }
    }

    /// Rescales a map whose outputs are then added up `terms` at a time.
    pub fn summed_over(self, terms: f64) -> Self {
        Self { scale: self.scale / terms.sqrt(), ..self }
    }

    pub fn apply(&self, context: &mut Context, input: &Tensor) -> Tensor {
        context.linear(input, self.weight, None) * self.scale
    }
}
