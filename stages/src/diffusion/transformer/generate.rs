//! Generation, one latent at a time.
//!
//! Noisy rows never attend to one another, so only the newest is denoised. Each clean row goes
//! through the blocks once, and they keep its keys and values on their devices.

use baton_runtime::{Batch, Pipeline, Result};
use tch::Tensor;

use super::{Config, DENOISE, EXTEND, with_clean_rows};
use crate::diffusion::{LEVEL, NOISY, PREDICTION, field, levels, schedule};

/// A generator holds one sequence in the making.
pub struct Generator<'a> {
    pipeline: &'a mut Pipeline,
    /// These are the clean rows that the blocks have not seen yet.
    unseen: Batch,
}

impl<'a> Generator<'a> {
    /// Starts a sequence on a pipeline of the [`model`](super::model) of this config, which
    /// forgets any earlier one. The prompt has at least one token.
    pub fn new(pipeline: &'a mut Pipeline, config: &Config, prompt: &[u32]) -> Result<Self> {
        pipeline.forget()?;
        let none = Tensor::f_empty([0, config.latent_width], tch::kind::FLOAT_CPU)?;
        Ok(Self { pipeline, unseen: with_clean_rows(Batch::new(1), &[(prompt, none)])? })
    }

    /// Samples the next latent from `noise` `[latent_width]`, in at least one step.
    pub fn next(&mut self, noise: &Tensor, steps: usize) -> Result<Tensor> {
        let mut first = Some((EXTEND, self.unseen.clone()));
        let latent = schedule::sample(&noise.f_view([1, 1, -1])?, steps, |noisy, time| {
            let (graph, batch) = first.take().unwrap_or_else(|| (DENOISE, Batch::new(1)));
            let batch =
                batch.with(NOISY, noisy.shallow_clone()).with(LEVEL, levels([time].into_iter()));
            field(&self.pipeline.forward(graph, &[batch])?[0], PREDICTION)
        })?;
        self.unseen = with_clean_rows(Batch::new(1), &[(&[], latent.f_view([1, -1])?)])?;
        Ok(latent.f_view([-1])?)
    }
}
