//! Reading a model's weights from a file, or saying what does not fit.

use std::collections::BTreeMap;

use baton_runtime::{Error, Model, Result, TensorFile};
use tch::Tensor;

/// Tensors by parameter name.
pub type Weights = BTreeMap<String, Tensor>;

/// How many mismatches an error lists.
const MISMATCHES_SHOWN: usize = 6;

/// Every weight of the model, from a file that has just these names and shapes.
pub fn exactly(model: &Model, file: &TensorFile) -> Result<Weights> {
    let sources = BTreeMap::from_iter(file.shapes().into_keys().map(|it| (uncompiled(&it), it)));
    let stored = file.shapes().into_iter().map(|(name, shape)| (uncompiled(&name), shape));
    let (mut stored, mut faults) = (BTreeMap::from_iter(stored), Vec::new());
    for (name, shape) in model.parameter_shapes() {
        let size = stored.remove(name);
        faults.extend(
            (size.as_deref() != Some(shape)).then(|| mismatch(name, shape, size.as_deref())),
        );
    }
    faults
        .extend(stored.iter().map(|(name, size)| format!("`{name}` {size:?} is not in the model")));
    refuse(file, &faults)?;
    model
        .parameter_shapes()
        .map(|(name, _)| Ok((name.to_owned(), file.read(&sources[name])?)))
        .collect()
}

/// Without what `torch.compile` adds to the name, at any depth.
pub(crate) fn uncompiled(name: &str) -> String {
    name.replace("_orig_mod.", "")
}

pub(crate) fn mismatch(name: &str, shape: &[i64], stored: Option<&[i64]>) -> String {
    match stored {
        None => format!("`{name}` {shape:?} is missing"),
        Some(size) => format!("`{name}` is {size:?}, and the model's is {shape:?}"),
    }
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
