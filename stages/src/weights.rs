//! Reading a model's weights from a file, or saying what does not fit.

use std::collections::BTreeMap;

use baton_runtime::{Error, Model, Result, TensorFile};
use tch::Tensor;

/// Weights are tensors by parameter name.
pub type Weights = BTreeMap<String, Tensor>;

/// An error lists at most this many mismatches.
const MISMATCHES_SHOWN: usize = 6;

/// Reads every weight of the model, from a file that has just these names and shapes.
pub fn exactly(model: &Model, file: &TensorFile) -> Result<Weights> {
    read_all(model, file, |name| Some(uncompiled(name)), |_, _, _| false, uncompiled)
}

/// Reads every weight of the model, from a file that has no other tensors.
///
/// `rename` gives the parameter that a stored name stands for, or `None` for a tensor to ignore.
/// `tolerates` says, for a parameter's name and shape, whether another stored shape will do. `shown`
/// gives the stored name of a surplus tensor as the error has it.
pub(crate) fn read_all(
    model: &Model,
    file: &TensorFile,
    rename: fn(&str) -> Option<String>,
    tolerates: fn(&str, &[i64], &[i64]) -> bool,
    shown: fn(&str) -> String,
) -> Result<Weights> {
    let renamed = |(name, size): (String, Vec<i64>)| Some((rename(&name)?, (name, size)));
    let mut stored = BTreeMap::from_iter(file.shapes().into_iter().filter_map(renamed));
    let (mut sources, mut faults) = (Vec::new(), Vec::new());
    for (name, shape) in model.parameter_shapes() {
        match stored.remove(name) {
            Some((source, size)) if size == shape || tolerates(name, shape, &size) => {
                sources.push((name.to_owned(), source));
            }
            other => faults.push(mismatch(name, shape, other.as_ref().map(|it| &it.1[..]))),
        }
    }
    faults.extend(stored.values().map(|(name, size)| surplus(&shown(name), size)));
    refuse(file, &faults)?;
    sources.into_iter().map(|(name, source)| Ok((name, file.read(&source)?))).collect()
}

/// Returns a name without what `torch.compile` adds to it, at any depth.
pub(crate) fn uncompiled(name: &str) -> String {
    name.replace("_orig_mod.", "")
}

pub(crate) fn mismatch(name: &str, shape: &[i64], stored: Option<&[i64]>) -> String {
    match stored {
        None => format!("`{name}` {shape:?} is missing"),
        Some(size) => format!("`{name}` is {size:?}, and the model's is {shape:?}"),
    }
}

pub(crate) fn surplus(name: &str, size: &[i64]) -> String {
    format!("`{name}` {size:?} is not in the model")
}

pub(crate) fn refuse(file: &TensorFile, faults: &[String]) -> Result<()> {
    if faults.is_empty() {
        return Ok(());
    }
    let mut reason = "these weights do not fit the model:".to_owned();
    for fault in faults.iter().take(MISMATCHES_SHOWN) {
        reason += &format!("\n  {fault}");
    }
    if faults.len() > MISMATCHES_SHOWN {
        reason += &format!("\n  and {} more", faults.len() - MISMATCHES_SHOWN);
    }
    Err(Error::File { path: file.path().to_owned(), reason })
}
