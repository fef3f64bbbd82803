//! Holds all that differs between the two models once their config is read.

use anyhow::Result;
use baton_data::frames::Size;
use baton_runtime::{Batch, Model};
use baton_stages::diffusion::{Noised, auto_encoder, transformer};
use baton_torch_ext::random;
use baton_trainer::setup::scatter;
use tch::Tensor;

use crate::diffusion::data::{Example, Form, Sequences};

#[derive(Debug, Clone, Copy)]
pub enum Network {
    AutoEncoder(auto_encoder::Config),
    /// The config's planned lengths are the longest that the transformer trains on.
    Transformer(transformer::Config),
}

/// Holds an example as tensors.
pub struct Prepared {
    prompt: Vec<u32>,
    pub noised: Noised,
}

impl Network {
    pub fn model(&self) -> Result<Model> {
        Ok(match self {
            Self::AutoEncoder(sizes) => auto_encoder::model(sizes)?,
            Self::Transformer(sizes) => transformer::model(sizes)?,
        })
    }

    pub fn form(&self) -> Form {
        match self {
            Self::AutoEncoder(sizes) => Form::Frames(frame_size(sizes)),
            Self::Transformer(sizes) => Form::Sequences(Sequences {
                width: sizes.latent_width as usize,
                vocabulary: sizes.vocabulary as usize,
                max_tokens: sizes.planned_tokens as usize,
                max_latents: sizes.planned_latents as usize,
            }),
        }
    }

    /// Returns the shape of the largest example.
    pub fn shape(&self) -> Vec<i64> {
        match self {
            Self::AutoEncoder(sizes) => sizes.image_shape().into(),
            Self::Transformer(sizes) => vec![sizes.planned_latents as i64, sizes.latent_width],
        }
    }

    pub fn prepare(
        &self,
        Example { prompt, values, noise, time, .. }: Example,
    ) -> Result<Prepared> {
        let shape = [&[-1], &self.shape()[1..]].concat();
        let shaped = |values: &[f32]| Tensor::f_from_slice(values)?.f_view(&*shape);
        let noised = Noised { clean: shaped(&values)?, noise: shaped(&noise)?, time };
        Ok(Prepared { prompt, noised })
    }

    /// Makes the largest example from random numbers, with a prompt of up to `tokens`.
    pub fn stand_in(&self, number: usize, tokens: usize) -> Result<Prepared> {
        let prompt = match self {
            Self::AutoEncoder(_) => Vec::new(),
            Self::Transformer(sizes) => (0..tokens.min(sizes.planned_tokens as usize))
                .map(|position| scatter(number + position, sizes.vocabulary as usize) as u32)
                .collect(),
        };
        let [clean, noise] = [0, 1].map(|part| random_tensor(&self.shape(), 2 * number + part));
        Ok(Prepared { prompt, noised: Noised { clean: clean?, noise: noise?, time: 0.5 } })
    }

    /// Makes a micro-batch of the `examples`, each given the image or the prompt of its condition.
    pub fn batch(&self, examples: &[Prepared], conditions: &[Prepared]) -> Result<Batch> {
        let pairs = conditions.iter().zip(examples.iter().map(|example| &example.noised));
        Ok(match self {
            Self::AutoEncoder(_) => {
                let pairs = pairs.map(|(condition, noised)| (&condition.noised.clean, noised));
                auto_encoder::batch(&Vec::from_iter(pairs))?
            }
            Self::Transformer(_) => {
                let pairs = pairs.map(|(condition, noised)| (&condition.prompt[..], noised));
                transformer::batch(&Vec::from_iter(pairs))?
            }
        })
    }
}

pub fn frame_size(sizes: &auto_encoder::Config) -> Size {
    let [width, height] = sizes.resolution.map(|side| side as usize);
    Size { width, height }
}

pub fn random_tensor(shape: &[i64], seed: usize) -> Result<Tensor> {
    Ok(random::normal(Tensor::f_empty(shape, tch::kind::FLOAT_CPU)?, seed as u64, 1.0)?)
}

pub fn values(shape: &[i64]) -> usize {
    shape.iter().product::<i64>() as usize
}
