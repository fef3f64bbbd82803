//! Reading a model's weights from a file, or saying what does not fit.

use std::collections::BTreeMap;

use baton_runtime::{Error, Model, Pipeline, Result, TensorFile};
use tch::Tensor;

/// Weights are tensors by parameter name.
pub type Weights = BTreeMap<String, Tensor>;

/// An error lists at most this many mismatches.
const MISMATCHES_SHOWN: usize = 6;

type Reader = Box<dyn FnOnce() -> Result<Tensor>>;

/// These weights have been found to fit a model, and are not read yet. So a rank can read just its own,
/// and hold one at a time.
#[derive(Default)]
pub struct Unread(BTreeMap<String, Reader>);

impl Unread {
    /// Reads all the weights.
    pub fn read(self) -> Result<Weights> {
        self.0.into_iter().map(|(name, read)| Ok((name, read()?))).collect()
    }

    /// Reads the weights that this process's devices hold, and gives them to the pipeline.
    pub fn load(self, pipeline: &mut Pipeline) -> Result<()> {
        for (name, read) in self.0 {
            if pipeline.needs_weight(&name)? {
                pipeline.set_weight(&name, &read()?)?;
            }
        }
        Ok(())
    }

    /// Fails unless every weight can be read.
    pub fn check(self) -> Result<()> {
        self.0.into_values().try_for_each(|read| read().map(drop))
    }

    /// Adds a weight, or replaces the one of that name.
    pub fn insert(&mut self, name: &str, read: impl FnOnce() -> Result<Tensor> + 'static) {
        self.0.insert(name.to_owned(), Box::new(read));
    }

    /// Adds the other weights to these.
    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// Keeps only the weights with these names.
    #[doc(hidden)]
    pub fn retain(&mut self, is_kept: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| is_kept(name));
    }

    /// Has a weight changed when it is read, if there is one of that name.
    pub(crate) fn change(
        &mut self,
        name: &str,
        change: impl FnOnce(Tensor) -> Result<Tensor> + 'static,
    ) {
        if let Some(read) = self.0.remove(name) {
            self.insert(name, || change(read()?));
        }
    }

    /// Makes weights of a file's tensors. Each pair is a parameter's name and the stored one.
    pub(crate) fn of(
        file: &TensorFile,
        sources: impl IntoIterator<Item = (String, String)>,
    ) -> Self {
        let mut weights = Self::default();
        for (name, source) in sources {
            let file = file.clone();
            weights.insert(&name, move || file.read(&source));
        }
        weights
    }
}

impl From<Weights> for Unread {
    fn from(tensors: Weights) -> Self {
        let mut weights = Self::default();
        tensors.into_iter().for_each(|(name, tensor)| weights.insert(&name, || Ok(tensor)));
        weights
    }
}

/// Reads every weight of the model, from a file that has just these names and shapes.
pub fn exactly(model: &Model, file: &TensorFile) -> Result<Weights> {
    find_exactly(model, file)?.read()
}

/// Finds the weights that [`exactly`] reads.
pub fn find_exactly(model: &Model, file: &TensorFile) -> Result<Unread> {
    find_all(model, file, |name| Some(uncompiled(name)), |_, _, _| false, uncompiled)
}

/// Finds every weight of the model, in a file that has no other tensors.
///
/// `rename` gives the parameter that a stored name stands for, or `None` for a tensor to ignore.
/// `tolerates` says, for a parameter's name and shape, whether another stored shape will do. `shown`
/// gives the stored name of a surplus tensor as the error has it.
pub(crate) fn find_all(
    model: &Model,
    file: &TensorFile,
    rename: fn(&str) -> Option<String>,
    tolerates: fn(&str, &[i64], &[i64]) -> bool,
    shown: fn(&str) -> String,
) -> Result<Unread> {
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
    refuse(file, &faults).map(|()| Unread::of(file, sources))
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
