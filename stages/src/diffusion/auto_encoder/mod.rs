//! A convolutional encoder of images, and a decoder that denoises an image given its latent.
//!
//! The groups are `enc_in`, `enc_block`, `enc_out`, `dec_in`, `dec_block` and `dec_out`. An image
//! is `[height, width, 3]` with values from -0.5 to 0.5, and its latent is `[rows, columns,
//! channels]` with one position for each patch.

mod convolution;
mod layers;

use baton_runtime::{Batch, Error, Graph, LayerId, Model, Pipeline, Result};
use layers::{Block, Entry, Latents, Pixels};
use tch::Tensor;

use super::loss::NoiseError;
use super::{COUNTED, LEVEL, NOISE, NOISY, Noised, PREDICT, PREDICTION, TRAIN};
use super::{field, levels, schedule};

/// This names the graph from an [`image_batch`] to [`LATENT`].
pub const ENCODE: &str = "encode";
/// This names the graph from a [`latent_batch`] to [`PREDICTION`].
pub const DENOISE: &str = "denoise";
/// This names the output of [`ENCODE`].
pub const LATENT: &str = "latent";

const IMAGE: &str = "image";
const GRID: &str = "grid";

/// These are the auto-encoder's sizes. The default ones are the published.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// These are an image's width and height.
    pub resolution: [i64; 2],
    /// These are a patch's width and height.
    pub patch: [i64; 2],
    /// This many values stand for one patch.
    pub latent_channels: i64,
    /// The encoder goes from images to latents.
    pub encoder: Half,
    /// The decoder goes from latents and noisy images to noise.
    pub decoder: Half,
    /// This says what the blocks standardise.
    pub norm: Norm,
}

/// This says which values a block's norm takes together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Norm {
    /// The norm takes one channel along one row, as published. No block then sees the noise that is the
    /// same along a row, so that stays in a sample, as stripes that are stronger the fewer patches a
    /// row has.
    Row,
    /// The norm takes all channels of one patch.
    Channels,
}

/// These are the sizes of the encoder or of the decoder.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Half {
    /// This many channels go between the half's blocks.
    pub width: i64,
    /// The half has this many residual blocks.
    pub layers: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            resolution: [512, 256],
            patch: [16, 8],
            latent_channels: 32,
            encoder: Half { width: 512, layers: 3 },
            decoder: Half { width: 640, layers: 3 },
            norm: Norm::Row,
        }
    }
}

impl Config {
    /// Returns an image's shape, `[height, width, 3]`.
    pub fn image_shape(&self) -> [i64; 3] {
        [self.resolution[1], self.resolution[0], 3]
    }

    /// Returns a latent's shape, `[rows, columns, channels]`.
    pub fn latent_shape(&self) -> [i64; 3] {
        let [columns, rows] = [0, 1].map(|axis| self.resolution[axis] / self.patch[axis]);
        [rows, columns, self.latent_channels]
    }

    fn patch_values(&self) -> i64 {
        3 * self.patch[0] * self.patch[1]
    }

    fn positions(&self, images: usize) -> u64 {
        let [rows, columns, _] = self.latent_shape();
        images as u64 * (rows * columns) as u64
    }
}

/// Describes the model, with the graphs [`TRAIN`], [`PREDICT`], [`ENCODE`] and [`DENOISE`].
pub fn model(config: &Config) -> Result<Model> {
    let Config { resolution, patch, .. } = *config;
    if (0..2).any(|axis| patch[axis] < 1 || resolution[axis] % patch[axis] != 0) {
        return Err(Error::Invalid(format!(
            "the resolution {resolution:?} must be a multiple of the patch size {patch:?}"
        )));
    }
    let mut model = Model::default();
    let blocks = |model: &mut Model, group: &str, Half { width, layers }: Half| -> Vec<LayerId> {
        let block = |index| {
            model
                .layer(group, |scope| Block::new(scope, &format!("{group}.{index}"), width, config))
        };
        (0..layers).map(block).collect()
    };
    let enc_in = model.layer("enc_in", |scope| Entry::of_encoder(scope, config));
    let enc_blocks = blocks(&mut model, "enc_block", config.encoder);
    let enc_out = model.layer("enc_out", |scope| Latents::new(scope, config));
    let dec_in = model.layer("dec_in", |scope| Entry::of_decoder(scope, config));
    let dec_blocks = blocks(&mut model, "dec_block", config.decoder);
    let dec_out = model.layer("dec_out", |scope| Pixels::new(scope, config));
    let loss = model.loss(|_| NoiseError);

    let chain = |graph: Graph, blocks: &[LayerId], inputs: &[&str]| {
        blocks.iter().fold(graph, |graph, &block| graph.then(block, inputs, &[GRID]))
    };
    let encoder = |graph: Graph| {
        let graph = chain(graph.then(enc_in, &[IMAGE], &[GRID]), &enc_blocks, &[GRID]);
        graph.then(enc_out, &[GRID], &[LATENT])
    };
    let decoder = |graph: Graph| {
        let graph = graph.then(dec_in, &[NOISY, LATENT], &[GRID]);
        chain(graph, &dec_blocks, &[GRID, LEVEL]).then(dec_out, &[GRID], &[PREDICTION])
    };
    let training = Graph::new(TRAIN, &[IMAGE, NOISY, LEVEL, NOISE, COUNTED]);
    model.graph(NoiseError::end(decoder(encoder(training)), loss))?;
    let predicting = Graph::new(PREDICT, &[IMAGE, NOISY, LEVEL]);
    model.graph(decoder(encoder(predicting)).outputs(&[PREDICTION]))?;
    model.graph(encoder(Graph::new(ENCODE, &[IMAGE])).outputs(&[LATENT]))?;
    model.graph(decoder(Graph::new(DENOISE, &[LATENT, NOISY, LEVEL])).outputs(&[PREDICTION]))?;
    Ok(model)
}

/// Builds a micro-batch for [`TRAIN`] and [`PREDICT`]. Each example has the image that the encoder
/// sees, and the one to denoise. In training they are the same.
pub fn batch(examples: &[(&Tensor, &Noised)]) -> Result<Batch> {
    let images: Vec<_> = examples.iter().map(|(image, _)| *image).collect();
    let noise: Vec<_> = examples.iter().map(|(_, noised)| &noised.noise).collect();
    let noisy = examples.iter().map(|(_, noised)| noised.noisy()).collect::<Result<Vec<_>>>()?;
    Ok(image_batch(Tensor::f_stack(&images, 0)?)
        .with(NOISY, Tensor::f_stack(&noisy, 0)?)
        .with(NOISE, Tensor::f_stack(&noise, 0)?)
        .with(LEVEL, levels(examples.iter().map(|(_, noised)| noised.time)))
        .with(COUNTED, Tensor::from_slice(&[1_f32])))
}

/// Builds a micro-batch for [`ENCODE`], of images along a first dimension.
pub fn image_batch(images: Tensor) -> Batch {
    Batch::new(images.size()[0] as usize).with(IMAGE, images)
}

/// Builds a micro-batch for [`DENOISE`], of latents and noisy images along a first dimension.
pub fn latent_batch(latents: Tensor, noisy: Tensor, time: f64) -> Batch {
    let rows = latents.size()[0] as usize;
    let levels = levels(std::iter::repeat_n(time, rows));
    Batch::new(rows).with(LATENT, latents).with(NOISY, noisy).with(LEVEL, levels)
}

/// Samples an image for each latent, starting from `noise`. Both have the images along a first
/// dimension, and each image is a micro-batch of its own.
pub fn decode(
    pipeline: &mut Pipeline,
    latents: &Tensor,
    noise: &Tensor,
    steps: usize,
) -> Result<Tensor> {
    schedule::sample(noise, steps, |noisy, time| {
        let images = latents.f_split(1, 0)?.into_iter().zip(noisy.f_split(1, 0)?);
        let batches: Vec<_> =
            images.map(|(latent, noisy)| latent_batch(latent, noisy, time)).collect();
        let outputs = pipeline.forward(DENOISE, &batches)?;
        let predictions = outputs.iter().map(|output| field(output, PREDICTION));
        Ok(Tensor::f_cat(&predictions.collect::<Result<Vec<_>>>()?, 0)?)
    })
}
