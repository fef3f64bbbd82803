use std::collections::BTreeMap;
use std::fs;
use std::io::{self, Write};
use std::marker::PhantomData;
use std::path::Path;

use serde::Serialize;
use tch::{Device, Kind, Tensor};

use super::checkpoint::{MOMENTS, STATE, State, TENSOR_FILES};
use super::{folder, safetensors_format};
use crate::execute::Slot;
use crate::{Error, Pipeline, Result};

/// A snapshot is what a [`Checkpoint`](crate::Checkpoint) will hold, between two updates.
///
/// It shares the devices' tensors, so training waits until it is written or dropped. To write on
/// another thread while training goes on, call [`Self::into_owned`].
///
/// In a process group all tensors pass through rank 0, which a
/// [`ShardedSnapshot`](crate::ShardedSnapshot) avoids.
pub struct Snapshot<'pipeline> {
    /// There is one map of tensors for each of [`TENSOR_FILES`].
    tensors: [BTreeMap<String, Tensor>; 2],
    state: State,
    pipeline: PhantomData<&'pipeline ()>,
}

impl<'pipeline> Snapshot<'pipeline> {
    /// A folder that is being written has this extension. Only a killed process leaves one behind.
    pub const PARTIAL_EXTENSION: &'static str = "partial";

    /// Takes the weights, optimizer state and progress, with whatever the caller needs to go on. In a
    /// process group every rank calls this, and only the snapshot of rank 0 has the tensors.
    pub fn take(pipeline: &'pipeline Pipeline, caller_state: &impl Serialize) -> Result<Self> {
        let (weights, mut moments) = (pipeline.read(Slot::Weight)?, BTreeMap::new());
        for (prefix, slot) in MOMENTS {
            let tensors = pipeline.read(slot)?.into_iter();
            moments.extend(tensors.map(|(name, tensor)| (format!("{prefix}{name}"), tensor)));
        }
        let state = State::of(pipeline, caller_state)?;
        Ok(Self { tensors: [weights, moments], state, pipeline: PhantomData })
    }

    /// Returns the snapshot's size on disk, and in memory once it is owned: up to three times the
    /// weights'.
    pub fn bytes(&self) -> u64 {
        self.tensors.iter().flat_map(BTreeMap::values).map(|tensor| 4 * tensor.numel() as u64).sum()
    }

    /// Copies the tensors to the host's memory.
    pub fn into_owned(self) -> Result<Snapshot<'static>> {
        let Self { mut tensors, state, .. } = self;
        for tensor in tensors.iter_mut().flat_map(BTreeMap::values_mut) {
            *tensor = tensor.f_to_device_(Device::Cpu, Kind::Float, false, true)?;
        }
        Ok(Snapshot { tensors, state, pipeline: PhantomData })
    }

    /// Writes a checkpoint to a folder that does not exist yet. It appears whole or not at all,
    /// even if the machine loses power.
    pub fn write(self, folder: &Path) -> Result<()> {
        if folder.exists() {
            return Err(Error::file(folder, "it exists already"));
        }
        let partial = folder.with_added_extension(Self::PARTIAL_EXTENSION);
        let written =
            self.write_with(|name, fill| folder::fill_file(&partial, name, fill)?.sync_all());
        written.and_then(|()| folder::publish(&partial, folder)).map_err(|fault| {
            // A full disk gets its space back.
            let _ = fs::remove_dir_all(&partial);
            Error::file(folder, fault)
        })
    }

    /// Writes a checkpoint to a place that is no folder, such as a bucket. `store` gets each file's
    /// name and a function that writes its bytes. The last is `state.json`, which makes it whole.
    pub fn write_with(
        mut self,
        mut store: impl FnMut(&str, &mut dyn FnMut(&mut dyn Write) -> io::Result<()>) -> io::Result<()>,
    ) -> io::Result<()> {
        for (name, tensors) in TENSOR_FILES.into_iter().zip(self.tensors) {
            store(name, &mut |file| {
                let checksum = safetensors_format::write(file, &tensors)?;
                self.state.files.insert(name.to_owned(), checksum);
                Ok(())
            })?;
        }
        store(STATE, &mut |file| file.write_all(self.state.to_text()?.as_bytes()))
    }
}
