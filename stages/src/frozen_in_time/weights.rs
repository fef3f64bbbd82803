//! Weights from other models' files, under this model's parameter names.

use std::collections::BTreeMap;

use baton_runtime::{Error, Model, Result, TensorFile};
use tch::{Kind, Tensor};

use super::Tower;
use super::image_text::time;
use super::loss::{LOGIT_BIAS, LOGIT_SCALE};
use crate::weights::{Unread, Weights, mismatch, refuse, surplus, uncompiled};

/// `DataParallel` and Graphcore's model-with-loss put these before the names.
const WRAPPERS: [&str; 3] = ["module.", "model.", "loss."];
/// The names of each tower's parameters start with these prefixes.
const TOWERS: [&[&str]; 2] = [
    &["text_model.", "txt_proj.", "text_projection."],
    &["video_model.", "vid_proj.", "vision_model.", "visual_projection."],
];
/// The names of the tables `[1, frames, width]` end in this.
const TEMPORAL_EMBEDDING: &str = ".temporal_embed";

/// Tells whether a parameter belongs to attention over time, or marks the order of the frames.
pub fn is_of_time(name: &str) -> bool {
    let own = ["timeattn", "norm3", "temporal_embed", time::NAME];
    name.split('.').any(|part| own.contains(&part))
}

/// Returns the tower that a parameter belongs to. Those of the loss belong to none.
pub fn tower_of(name: &str) -> Option<Tower> {
    let has = |tower: usize| TOWERS[tower].iter().any(|prefix| name.starts_with(prefix));
    has(0).then_some(Tower::Text).or(has(1).then_some(Tower::Video))
}

/// This says how a temporal embedding with too few rows is stretched. One with too many is cut.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Inflation {
    /// The new rows are zero.
    Zeros,
    /// Each row repeats the nearest old one.
    Nearest,
    /// Rows are interpolated linearly in time.
    Linear,
}

/// Reads the text tower's weights, from a Hugging Face DistilBERT or BERT with or without a head.
pub fn distilbert(model: &Model, file: &TensorFile) -> Result<Weights> {
    find_distilbert(model, file)?.read()
}

/// Finds the weights that [`distilbert`] reads.
pub fn find_distilbert(model: &Model, file: &TensorFile) -> Result<Unread> {
    let stored = file.shapes();
    let is_bert = model.parameter_shapes().any(|(name, _)| name.starts_with("text_model.pooler."));
    // Google's conversion kept TensorFlow's names for a LayerNorm's two parameters.
    let has_old_names = stored.keys().any(|name| name.ends_with("LayerNorm.gamma"));
    gather(model, file, if is_bert { "bert." } else { "distilbert." }, |name| {
        let name = name.strip_prefix("text_model.")?;
        let old = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta");
        Some(vec![if has_old_names { old } else { name.to_owned() }])
    })
}

/// Reads what a Hugging Face ViT has of the video tower: all but time attention and temporal embedding.
pub fn vit(model: &Model, file: &TensorFile) -> Result<Weights> {
    find_vit(model, file)?.read()
}

/// Finds the weights that [`vit`] reads.
pub fn find_vit(model: &Model, file: &TensorFile) -> Result<Unread> {
    gather(model, file, "vit.", |name| vit_names(name.strip_prefix("video_model.")?))
}

/// Returns the names of a FrozenInTime checkpoint's tensors, by the parameter names that they stand
/// for. The published trainers save the model inside a wrapper, which adds a prefix.
pub fn published_names(file: &TensorFile) -> Result<BTreeMap<String, String>> {
    let mut names = BTreeMap::new();
    for stored in file.shapes().into_keys() {
        let plain = uncompiled(&stored);
        let mut name = plain.as_str();
        while let Some(rest) = WRAPPERS.iter().find_map(|prefix| name.strip_prefix(prefix)) {
            name = rest;
        }
        if let Some(twin) = names.insert(name.to_owned(), stored.clone()) {
            let reason = format!("it holds both `{twin}` and `{stored}`, and only one can be used");
            return Err(Error::File { path: file.path().to_owned(), reason });
        }
    }
    Ok(names)
}

/// Reads every weight of the model, from a FrozenInTime checkpoint or from Hugging Face's SigLIP or CLIP.
/// The loss's parameters may be on one side and not the other, since the losses differ in them. A tower
/// that the model lacks altogether is not read. Nor is time attention that an image model's file lacks.
pub fn checkpoint(model: &Model, file: &TensorFile, inflation: Inflation) -> Result<Weights> {
    find_checkpoint(model, file, inflation)?.read()
}

/// Finds the weights that [`checkpoint`] reads.
pub fn find_checkpoint(model: &Model, file: &TensorFile, inflation: Inflation) -> Result<Unread> {
    let (mut names, stored) = (published_names(file)?, file.shapes());
    let mut shapes: BTreeMap<_, _> = model.parameter_shapes().collect();
    for name in [LOGIT_SCALE, LOGIT_BIAS] {
        if !(shapes.contains_key(name) && names.contains_key(name)) {
            shapes.remove(name);
            names.remove(name);
        }
    }
    for tower in [Some(Tower::Text), Some(Tower::Video)] {
        if !shapes.keys().any(|name| tower_of(name) == tower) {
            names.retain(|name, _| tower_of(name) != tower);
        }
    }
    // Older versions of `transformers` saved this constant.
    names.retain(|name, _| !name.ends_with(".position_ids"));
    if !names.keys().any(|name| is_of_time(name)) {
        shapes.retain(|name, _| !name.contains(time::NAME));
    }
    let mut faults = Vec::new();
    for (&name, &shape) in &shapes {
        let mut size = names.get(name).map(|source| stored[source].clone());
        if let Some([_, frames @ (1..), _]) = size.as_deref_mut()
            && name.ends_with(TEMPORAL_EMBEDDING)
        {
            *frames = shape[1];
        }
        if size.as_deref() != Some(shape) {
            faults.push(mismatch(name, shape, names.get(name).map(|source| &stored[source][..])));
        }
    }
    let unknown = names.keys().filter(|name| !shapes.contains_key(name.as_str()));
    faults.extend(unknown.map(|name| surplus(name, &stored[&names[name]])));
    if !names.keys().any(|name| shapes.contains_key(name.as_str())) {
        let first = stored.iter().next();
        let example = first.map(|(name, shape)| format!("; it has such as `{name}` {shape:?}"));
        faults.insert(0, format!("no name in it is FrozenInTime's{}", example.unwrap_or_default()));
    }
    refuse(file, &faults)?;
    let mut weights = Unread::of(file, names);
    for (name, shape) in shapes.into_iter().filter(|it| it.0.ends_with(TEMPORAL_EMBEDDING)) {
        let frames = shape[1];
        weights
            .change(name, move |table| Ok(inflate(&table.to_kind(Kind::Float), frames, inflation)));
    }
    Ok(weights)
}

/// Stretches or cuts a table `[1, frames, width]` to another number of frames.
fn inflate(table: &Tensor, frames: i64, inflation: Inflation) -> Tensor {
    let missing = frames - table.size()[1];
    let over_time = table.transpose(1, 2);
    let stretched = match inflation {
        _ if missing <= 0 => over_time.narrow(2, 0, frames),
        Inflation::Zeros => over_time.constant_pad_nd([0, missing]),
        Inflation::Nearest => over_time.upsample_nearest1d([frames], None),
        Inflation::Linear => over_time.upsample_linear1d([frames], false, None),
    };
    stretched.transpose(1, 2)
}

/// Names the file's tensors that, joined along their first dimension, make a video parameter.
fn vit_names(name: &str) -> Option<Vec<String>> {
    let one = |name: String| Some(vec![name]);
    let Some((module, kind)) = name.rsplit_once('.') else {
        return match name {
            "cls_token" => one("embeddings.cls_token".to_owned()),
            "pos_embed" => one("embeddings.position_embeddings".to_owned()),
            _ => None,
        };
    };
    let (index, part) = match module {
        "patch_embed.proj" => return one(format!("embeddings.patch_embeddings.projection.{kind}")),
        "norm" => return one(format!("layernorm.{kind}")),
        _ => module.strip_prefix("blocks.")?.split_once('.')?,
    };
    let parts: &[&str] = match part {
        "norm1" => &["layernorm_before"],
        "attn.qkv" => {
            &["attention.attention.query", "attention.attention.key", "attention.attention.value"]
        }
        "attn.proj" => &["attention.output.dense"],
        "norm2" => &["layernorm_after"],
        "mlp.fc1" => &["intermediate.dense"],
        "mlp.fc2" => &["output.dense"],
        _ => return None,
    };
    Some(parts.iter().map(|part| format!("encoder.layer.{index}.{part}.{kind}")).collect())
}

/// Finds each parameter for which `sources` names tensors. A model saved with a head has
/// `prefix` before those names.
fn gather(
    model: &Model,
    file: &TensorFile,
    prefix: &str,
    sources: impl Fn(&str) -> Option<Vec<String>>,
) -> Result<Unread> {
    let stored = file.shapes();
    let prefix = if stored.keys().any(|name| name.starts_with(prefix)) { prefix } else { "" };
    let (mut weights, mut faults) = (Unread::default(), Vec::new());
    for (name, shape) in model.parameter_shapes() {
        let Some(sources) = sources(name) else { continue };
        let sources: Vec<_> = sources.iter().map(|source| format!("{prefix}{source}")).collect();
        if let Some(absent) = sources.iter().find(|source| !stored.contains_key(*source)) {
            faults.push(format!("`{absent}` is missing"));
            continue;
        }
        let sizes: Vec<_> = sources.iter().map(|source| &stored[source][..]).collect();
        let size = joined_shape(&sizes);
        if size.as_deref() != Some(shape) {
            faults.push(mismatch(name, shape, Some(size.as_deref().unwrap_or(sizes[0]))));
        }
        let file = file.clone();
        weights.insert(name, move || {
            let parts = sources.iter().map(|source| file.read(source));
            Ok(Tensor::f_cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
        });
    }
    refuse(file, &faults).map(|()| weights)
}

/// Returns the shape of tensors that are joined along their first dimension, if they can be.
fn joined_shape(shapes: &[&[i64]]) -> Option<Vec<i64>> {
    let (_, rest) = shapes.first()?.split_first()?;
    let rows = |shape: &&[i64]| shape.split_first().filter(|it| it.1 == rest).map(|it| *it.0);
    Some([&[shapes.iter().map(rows).sum::<Option<i64>>()?], rest].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn temporal_embeddings_stretch_and_shrink_as_published() {
        let table = Tensor::from_slice(&[4.0_f32, 8.0]).view([1, 2, 1]);
        let rows = |frames, inflation| {
            Vec::<f32>::try_from(inflate(&table, frames, inflation).flatten(0, 2)).unwrap()
        };
        assert_eq!(rows(4, Inflation::Zeros), [4.0, 8.0, 0.0, 0.0]);
        assert_eq!(rows(4, Inflation::Nearest), [4.0, 4.0, 8.0, 8.0]);
        assert_eq!(rows(4, Inflation::Linear), [4.0, 5.0, 7.0, 8.0]);
        assert_eq!(rows(1, Inflation::Linear), [4.0]);
    }
}
