//! Latent video diffusion: an [`auto_encoder`] of frames with a diffusion decoder, and a
//! [`transformer`] that generates sequences of latents for a prompt.
//!
//! Both predict the noise in a noisy value, under one [`schedule`] and one loss. Neither draws a
//! random number: times and noise are fields of the batch, so no cut of it can change them.

pub mod auto_encoder;
mod loss;
mod scaled;
pub mod schedule;
pub mod transformer;

use baton_runtime::{Batch, Error, Result};
pub use loss::{ScalingBaseline, loss_terms};
use tch::Tensor;

/// This names the graph that ends in the loss.
pub const TRAIN: &str = "train";
/// This names the graph that takes the micro-batches of [`TRAIN`], and whose output is [`PREDICTION`].
pub const PREDICT: &str = "predict";

/// This names the field that has the noisy values.
pub const NOISY: &str = "noisy";
/// This names the output that has the predicted noise, in the shape of [`NOISY`].
pub const PREDICTION: &str = "prediction";

const NOISE: &str = "noise";
/// This field has each example's [`schedule::level`].
const LEVEL: &str = "level";
/// This field is 1 where [`NOISY`] has a value and 0 where it has padding, in a shape that broadcasts
/// to it.
const COUNTED: &str = "counted";

/// This is a value, with what makes it noisy.
#[derive(Debug)]
pub struct Noised {
    /// The clean value is in f32.
    pub clean: Tensor,
    /// The noise is standard normal, in the shape of the value.
    pub noise: Tensor,
    /// The time runs from 0, where the value is nearly clean, to 1, where it is nearly all noise.
    pub time: f64,
}

impl Noised {
    fn noisy(&self) -> Result<Tensor> {
        let (signal, noise) = schedule::shares(self.time);
        Ok(self.clean.f_mul_scalar(signal)?.f_add(&self.noise.f_mul_scalar(noise)?)?)
    }
}

/// Builds the field [`LEVEL`].
fn levels(times: impl Iterator<Item = f64>) -> Tensor {
    Tensor::from_slice(&times.map(|time| schedule::level(time) as f32).collect::<Vec<_>>())
}

fn field(batch: &Batch, name: &str) -> Result<Tensor> {
    let missing = || Error::Invalid(format!("a micro-batch lacks `{name}`"));
    batch.field(name).map(Tensor::shallow_clone).ok_or_else(missing)
}
