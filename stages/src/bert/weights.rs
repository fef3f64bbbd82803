//! Weights from Baton's files and from Hugging Face's.

use baton_runtime::{Model, Result, TensorFile};
use tch::Kind;

use super::heads::TOKEN_BIAS;
use crate::weights::{Weights, mismatch, refuse, uncompiled};

const WORDS: &str = "bert.embeddings.word_embeddings.weight";
/// Some files repeat the tied weights, or keep a constant.
const REDUNDANT: [&str; 3] = [
    "cls.predictions.decoder.weight",
    "cls.predictions.decoder.bias",
    "bert.embeddings.position_ids",
];
/// The logit of a padding id that a file lacks: it gets no probability, and stays finite in f16.
const NEVER: f64 = -1e4;

/// Every weight of the model, from a checkpoint or a `BertForPreTraining`. The file's vocabulary may
/// lack the model's padding to a multiple of 8.
pub fn read(model: &Model, file: &TensorFile) -> Result<Weights> {
    // Google's conversion kept TensorFlow's names for a LayerNorm's two parameters.
    let modern = |name: &str| {
        uncompiled(name)
            .replace("LayerNorm.gamma", "LayerNorm.weight")
            .replace("LayerNorm.beta", "LayerNorm.bias")
    };
    let stored =
        file.shapes().into_iter().filter(|(name, _)| !REDUNDANT.contains(&&*uncompiled(name)));
    let mut stored: std::collections::BTreeMap<_, _> =
        stored.map(|(name, shape)| (modern(&name), (name, shape))).collect();
    let (mut sources, mut faults) = (Vec::new(), Vec::new());
    for (name, shape) in model.parameter_shapes() {
        let Some((source, size)) = stored.remove(name) else {
            faults.push(mismatch(name, shape, None));
            continue;
        };
        let mut padded = size.clone();
        if let (WORDS | TOKEN_BIAS, Some(rows)) = (name, padded.first_mut()) {
            *rows = (*rows as u64).next_multiple_of(8) as i64;
        }
        match size == shape || padded == shape {
            true => sources.push((name, source, shape[0] - size[0])),
            false => faults.push(mismatch(name, shape, Some(&size))),
        }
    }
    faults.extend(
        stored.values().map(|(name, size)| format!("`{name}` {size:?} is not in the model")),
    );
    refuse(file, &faults)?;
    let read = |(name, source, missing_rows): (&str, String, i64)| {
        let tensor = file.read(&source)?;
        let tensor = match name {
            WORDS => tensor.f_constant_pad_nd([0, 0, 0, missing_rows])?,
            TOKEN_BIAS => {
                tensor.f_to_kind(Kind::Float)?.f_pad([0, missing_rows], "constant", NEVER)?
            }
            _ => tensor,
        };
        Ok((name.to_owned(), tensor))
    };
    sources.into_iter().map(read).collect()
}
