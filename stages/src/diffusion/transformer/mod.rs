//! A transformer that denoises each latent of a sequence, given a prompt and the clean latents
//! before it.
//!
//! The groups are `embed`, `block` and `head`. A sequence is `[latents, latent_width]`. Within a
//! micro-batch, shorter ones are padded at the end, where causal attention never looks.

mod attention;
mod generate;
mod layers;

use baton_runtime::{Batch, Error, Graph, Model, Result};
pub use generate::Generator;
use layers::{Block, Embed, Head};
use tch::Tensor;

use super::loss::NoiseError;
use super::{COUNTED, LEVEL, NOISE, NOISY, Noised, PREDICT, PREDICTION, TRAIN, levels};

/// This graph adds clean rows to those that the blocks keep, and denoises the latent after them.
const EXTEND: &str = "extend";
/// This graph denoises the latent after the kept rows.
const DENOISE: &str = "denoise";

/// These fields have, for each row of the clean stream, a token, a latent, and which of the two counts.
const CLEAN_FIELDS: [&str; 3] = ["tokens", "latents", "is_latent"];
/// This field has the positions of the noisy rows.
const POSITIONS: &str = "positions";
const STREAMS: [&str; 2] = ["noisy_stream", "clean_stream"];

/// These are the transformer's sizes. The default ones are the published.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    /// Both streams have this width, which is at least 3.
    pub width: i64,
    /// One latent has this many values.
    pub latent_width: i64,
    /// All token ids are below this number.
    pub vocabulary: i64,
    /// This is the number of blocks, which is at least 1.
    pub layers: usize,
    /// This is the width inside the MLP.
    pub hidden: i64,
    /// This is the number of attention heads.
    pub heads: i64,
    /// One head's queries and keys have this width, which is even.
    pub key_width: i64,
    /// One head's values have this width.
    pub value_width: i64,
    /// Estimates of cost assume a prompt of this many tokens.
    pub planned_tokens: u64,
    /// Estimates of cost assume a sequence of this many latents.
    pub planned_latents: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            width: 2048,
            latent_width: 8,
            vocabulary: 256,
            layers: 8,
            hidden: 4096,
            heads: 8,
            key_width: 128,
            value_width: 128,
            planned_tokens: 8,
            planned_latents: 128,
        }
    }
}

/// Describes the model, with the graphs [`TRAIN`] and [`PREDICT`] and those of a [`Generator`].
pub fn model(config: &Config) -> Result<Model> {
    if config.width < 3 || config.layers == 0 || config.key_width % 2 != 0 {
        let needs = "a width from 3, a block, and an even width of keys";
        return Err(Error::Invalid(format!("the transformer needs {needs}")));
    }
    let mut model = Model::default();
    let embed = model.layer("embed", |scope| Embed::new(scope, config));
    let block = |index| model.layer("block", |scope| Block::new(scope, config, index));
    let blocks: Vec<_> = (0..config.layers).map(block).collect();
    let head = model.layer("head", |scope| Head::new(scope, config));
    let loss = model.loss(|_| NoiseError);

    let wire = |name, clean_fields: &[&str], block_fields: &[&str], loss_fields: &[&str]| {
        let embedded = [&[NOISY, LEVEL], clean_fields].concat();
        let streams = if clean_fields.is_empty() { &STREAMS[..1] } else { &STREAMS[..] };
        let fields = [&embedded[..], block_fields, loss_fields].concat();
        let mut graph = Graph::new(name, &fields).then(embed, &embedded, streams);
        for (index, &block) in blocks.iter().enumerate() {
            let outputs = if index + 1 == blocks.len() { &STREAMS[..1] } else { streams };
            graph = graph.then(block, &[streams, block_fields].concat(), outputs);
        }
        graph.then(head, &[STREAMS[0], NOISY], &[PREDICTION])
    };
    let training = wire(TRAIN, &CLEAN_FIELDS, &[POSITIONS], &[NOISE, COUNTED]);
    model.graph(NoiseError::end(training, loss))?;
    model.graph(wire(PREDICT, &CLEAN_FIELDS, &[POSITIONS], &[]).outputs(&[PREDICTION]))?;
    for step in [wire(EXTEND, &CLEAN_FIELDS, &[], &[]), wire(DENOISE, &[], &[], &[])] {
        model.graph(step.outputs(&[PREDICTION]).planned_as(PREDICT))?;
    }
    Ok(model)
}

/// Builds a micro-batch for [`TRAIN`] and [`PREDICT`], of prompts and their sequences.
pub fn batch(examples: &[(&[u32], &Noised)]) -> Result<Batch> {
    let (mut clean, mut noisy, mut noise, mut counted) =
        (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for &(prompt, noised) in examples {
        let (length, _) = noised.clean.size2()?;
        if prompt.is_empty() || length == 0 {
            return Err(Error::Invalid("a sequence needs a token and a latent".to_owned()));
        }
        clean.push((prompt, noised.clean.f_narrow(0, 0, length - 1)?));
        noisy.push(noised.noisy()?);
        noise.push(noised.noise.shallow_clone());
        counted.push(Tensor::f_ones([length, 1], tch::kind::FLOAT_CPU)?);
    }
    let noisy = padded(&noisy)?;
    let firsts: Vec<_> = examples.iter().map(|(prompt, _)| prompt.len() as i64 - 1).collect();
    let offsets = Tensor::f_arange(noisy.size()[1], tch::kind::INT64_CPU)?;
    Ok(with_clean_rows(Batch::new(examples.len()), &clean)?
        .with(POSITIONS, Tensor::from_slice(&firsts).f_unsqueeze(1)?.f_add(&offsets)?)
        .with(NOISY, noisy)
        .with(NOISE, padded(&noise)?)
        .with(COUNTED, padded(&counted)?)
        .with(LEVEL, levels(examples.iter().map(|(_, noised)| noised.time))))
}

/// Adds [`CLEAN_FIELDS`] for sequences of tokens followed by latents. Padding counts as token 0.
fn with_clean_rows(batch: Batch, sequences: &[(&[u32], Tensor)]) -> Result<Batch> {
    let (mut all_tokens, mut all_latents, mut are_latents) = (Vec::new(), Vec::new(), Vec::new());
    for (prompt, latents) in sequences {
        let (first, count) = (prompt.len(), latents.size()[0] as usize);
        let tokens = prompt.iter().map(|&token| i64::from(token)).chain(vec![0; count]);
        let is_latent: Vec<_> = (0..first + count).map(|row| row >= first).collect();
        all_tokens.push(Tensor::from_slice(&tokens.collect::<Vec<_>>()));
        all_latents.push(latents.f_constant_pad_nd([0, 0, first as i64, 0])?);
        are_latents.push(Tensor::from_slice(&is_latent).f_unsqueeze(1)?);
    }
    Ok(batch
        .with(CLEAN_FIELDS[0], padded(&all_tokens)?)
        .with(CLEAN_FIELDS[1], padded(&all_latents)?)
        .with(CLEAN_FIELDS[2], padded(&are_latents)?))
}

/// Stacks tensors whose first dimensions differ, with zeros at the ends.
fn padded(sequences: &[Tensor]) -> Result<Tensor> {
    Ok(Tensor::f_pad_sequence(sequences, true, 0.0, "right")?)
}
