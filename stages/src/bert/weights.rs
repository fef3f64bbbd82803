//! Weights from Baton's files and from Hugging Face's.

use baton_runtime::{Model, Result, TensorFile};
use tch::{Kind, Tensor};

use super::heads::TOKEN_BIAS;
use crate::weights::{Unread, Weights, find_all, uncompiled};

const WORDS: &str = "bert.embeddings.word_embeddings.weight";
/// Some files have these tensors, which repeat the tied weights or keep a constant.
const REDUNDANT: [&str; 3] = [
    "cls.predictions.decoder.weight",
    "cls.predictions.decoder.bias",
    "bert.embeddings.position_ids",
];
/// This is the logit of a padding id that a file lacks: it gets no probability, and stays finite in
/// f16.
const NEVER: f64 = -1e4;

/// Reads every weight of the model, from a checkpoint or a `BertForPreTraining`. The file's vocabulary
/// may lack the model's padding to a multiple of 8.
pub fn read(model: &Model, file: &TensorFile) -> Result<Weights> {
    find(model, file)?.read()
}

/// Finds the weights that [`read`] reads.
pub fn find(model: &Model, file: &TensorFile) -> Result<Unread> {
    let mut weights = find_all(model, file, parameter_name, lacks_only_padding, str::to_owned)?;
    for (name, shape) in model.parameter_shapes() {
        let rows = shape[0];
        let padding = move |weight: &Tensor| [0, rows - weight.size()[0]];
        match name {
            WORDS => weights.change(name, move |words| {
                Ok(words.f_constant_pad_nd([[0, 0], padding(&words)].concat())?)
            }),
            TOKEN_BIAS => weights.change(name, move |bias| {
                Ok(bias.f_to_kind(Kind::Float)?.f_pad(padding(&bias), "constant", NEVER)?)
            }),
            _ => {}
        }
    }
    Ok(weights)
}

fn parameter_name(stored: &str) -> Option<String> {
    let name = Some(uncompiled(stored)).filter(|name| !REDUNDANT.contains(&name.as_str()))?;
    // Google's conversion kept TensorFlow's names for a LayerNorm's two parameters.
    let name = name.replace("LayerNorm.gamma", "LayerNorm.weight");
    Some(name.replace("LayerNorm.beta", "LayerNorm.bias"))
}

fn lacks_only_padding(name: &str, shape: &[i64], stored: &[i64]) -> bool {
    let (WORDS | TOKEN_BIAS, [rows, rest @ ..]) = (name, stored) else { return false };
    shape[0] == (*rows as u64).next_multiple_of(8) as i64 && shape[1..] == *rest
}
