use std::collections::BTreeMap;

use baton_torch_ext::autograd::compact;
use baton_torch_ext::stream::pinned;
use tch::Tensor;

use crate::{Error, Result};

/// A micro-batch is a set of named tensors of any shape and dtype.
#[derive(Debug)]
pub struct Batch {
    rows: usize,
    fields: BTreeMap<String, Tensor>,
}

impl Batch {
    /// Creates a micro-batch of `rows` samples, with no fields yet.
    pub fn new(rows: usize) -> Self {
        Self { rows, fields: BTreeMap::new() }
    }

    /// Adds a field.
    #[must_use]
    pub fn with(mut self, name: &str, tensor: Tensor) -> Self {
        self.insert(name, tensor);
        self
    }

    /// Returns the number of samples.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Returns the size of all fields together.
    #[doc(hidden)]
    pub fn bytes(&self) -> u64 {
        let sizes =
            self.fields.values().map(|field| field.numel() * field.kind().elt_size_in_bytes());
        sizes.sum::<usize>() as u64
    }

    /// Returns the field of that name, if there is one.
    pub fn field(&self, name: &str) -> Option<&Tensor> {
        self.fields.get(name)
    }

    /// Returns a batch of just these fields, each laid out as a fresh copy would be. Views are copied
    /// here, once, and not by every layer that reads them.
    pub(crate) fn with_only(&self, names: &[String]) -> Result<Self> {
        let field = |name: &String| match self.field(name) {
            Some(tensor) => Ok((name.clone(), compact(tensor)?)),
            None => Err(Error::Invalid(format!("a micro-batch lacks the field `{name}`"))),
        };
        Ok(Self { rows: self.rows, fields: names.iter().map(field).collect::<Result<_>>()? })
    }

    /// Returns the batch with all of its fields laid out as fresh copies would be.
    pub(crate) fn compacted(self) -> Result<Self> {
        self.with_only(&Vec::from_iter(self.fields.keys().cloned()))
    }

    /// Moves the CPU's fields to memory from which a GPU copies without the host.
    pub(crate) fn pin(&mut self) -> Result<()> {
        for field in self.fields.values_mut().filter(|field| !field.device().is_cuda()) {
            *field = pinned(field)?;
        }
        Ok(())
    }

    pub(crate) fn insert(&mut self, name: &str, tensor: Tensor) {
        self.fields.insert(name.to_owned(), tensor);
    }
}

/// A batch's clone shares its tensors' data with the original.
impl Clone for Batch {
    fn clone(&self) -> Self {
        let fields = self.fields.iter().map(|(name, field)| (name.clone(), field.shallow_clone()));
        Self { rows: self.rows, fields: fields.collect() }
    }
}
