use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tch::Tensor;

use super::safetensors_format;
use super::single_file::{Fault, SingleFile};
use super::spread::{HUB_INDEX_ENDING, Spread};
use crate::{Error, Result};

/// This is a file of named tensors, read one at a time: safetensors, the state dict in a file that
/// PyTorch's `torch.save` wrote, or an index of several such files. Nothing in a file is ever run.
///
/// Clones share the open files.
#[derive(Clone)]
pub struct TensorFile {
    path: PathBuf,
    contents: Contents,
    is_from_baton: bool,
}

#[derive(Clone)]
enum Contents {
    Single(Arc<SingleFile>),
    Spread(Arc<Spread>),
}

impl TensorFile {
    /// Finds the tensors, and checks that the file is long enough for them. The format is told
    /// from the content, not from the name, but for Hugging Face's `*.index.json`, which stands for
    /// the files that it lists.
    pub fn open(path: &Path) -> Result<Self> {
        Self::open_with(path, open_local)
    }

    /// Does what [`Self::open`] does in a place that is no folder, such as a bucket. `fetch` gives a
    /// local copy of a file, open at its start.
    pub fn open_with(path: &Path, fetch: fn(&Path) -> io::Result<File>) -> Result<Self> {
        let fetched = |path: &Path| fetch(path).map_err(|error| Error::file(path, error));
        let single = |path: &Path| Self::from_file(fetched(path)?, path);
        if !path.as_os_str().as_encoded_bytes().ends_with(HUB_INDEX_ENDING.as_bytes()) {
            return single(path);
        }
        let mut text = Vec::new();
        fetched(path)?.read_to_end(&mut text).map_err(|error| Error::file(path, error))?;
        let contents = Contents::Spread(Spread::of_hub_index(path, &text, single)?.into());
        Ok(Self { path: path.to_owned(), contents, is_from_baton: false })
    }

    /// Does what [`Self::open`] does for a file that is open already, which messages then call `path`.
    /// It cannot be an index.
    pub fn from_file(file: File, path: &Path) -> Result<Self> {
        let single = SingleFile::new(file).map_err(|fault| Error::file(path, fault))?;
        if single.mark.as_deref() == Some(safetensors_format::SHARD) {
            return Err(Error::file(
                path,
                "it is one rank's shard of a checkpoint. Give its folder",
            ));
        }
        Ok(Self::of_single(path, single))
    }

    pub(super) fn of_single(path: &Path, single: SingleFile) -> Self {
        let is_from_baton = single.mark.is_some();
        Self { path: path.to_owned(), contents: Contents::Single(single.into()), is_from_baton }
    }

    pub(super) fn of_shards(index: &Path, shards: Spread) -> Self {
        Self {
            path: index.to_owned(),
            contents: Contents::Spread(shards.into()),
            is_from_baton: true,
        }
    }

    /// Writes the tensors as f32 safetensors. The same tensors always give the same bytes.
    pub fn write(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        create(path, |file| safetensors_format::write(file, tensors))
    }

    /// Does what [`Self::write`] does with tensors of this file, and holds only one of them at a time.
    /// `names` maps each name in the new file to the one here.
    pub fn copy_to(&self, path: &Path, names: &BTreeMap<String, String>) -> Result<()> {
        self.copy_with_notes(path, names, &[])
    }

    /// Does what [`Self::copy_to`] does, and adds the mark without which `transformers` 4 refuses a file.
    #[doc(hidden)]
    pub fn copy_for_the_hub(&self, path: &Path, names: &BTreeMap<String, String>) -> Result<()> {
        self.copy_with_notes(path, names, &[("format", "pt")])
    }

    fn copy_with_notes(
        &self,
        path: &Path,
        names: &BTreeMap<String, String>,
        notes: &[(&str, &str)],
    ) -> Result<()> {
        let shape = |(name, stored): (&String, &String)| {
            Ok((name.clone(), self.shape(stored).ok_or_else(|| self.lacks(stored))?.to_vec()))
        };
        let shapes = names.iter().map(shape).collect::<Result<_>>()?;
        let read = |name: &str| Ok(vec![self.read(&names[name]).map_err(io::Error::other)?]);
        create(path, |file| {
            safetensors_format::write_parts(file, safetensors_format::WHOLE, notes, &shapes, read)
        })
    }

    /// Returns where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns whether the file has the mark of one that Baton wrote.
    pub fn is_from_baton(&self) -> bool {
        self.is_from_baton
    }

    /// Returns every tensor's shape, by name.
    pub fn shapes(&self) -> BTreeMap<String, Vec<i64>> {
        match &self.contents {
            Contents::Single(single) => {
                single.entries.iter().map(|(name, it)| (name.clone(), it.shape.clone())).collect()
            }
            Contents::Spread(spread) => {
                spread.places.iter().map(|(name, it)| (name.clone(), it.shape.clone())).collect()
            }
        }
    }

    pub(super) fn shape(&self, name: &str) -> Option<&[i64]> {
        match &self.contents {
            Contents::Single(single) => Some(&single.entries.get(name)?.shape),
            Contents::Spread(spread) => Some(&spread.places.get(name)?.shape),
        }
    }

    /// Reads one tensor, contiguous, in the dtype it is stored in.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        self.shape(name).ok_or_else(|| self.lacks(name))?;
        match &self.contents {
            Contents::Single(single) => single.read(name).map_err(|fault| self.error(fault)),
            Contents::Spread(spread) => spread.read(name),
        }
    }

    /// Copies these elements of a checkpoint's flattened tensor into the flat `target`, and reads no
    /// others.
    pub(super) fn read_into(
        &self,
        name: &str,
        elements: Range<i64>,
        target: &Tensor,
    ) -> Result<()> {
        self.shape(name).ok_or_else(|| self.lacks(name))?;
        match &self.contents {
            Contents::Single(single) => {
                single.read_into(name, elements, target).map_err(|fault| self.error(fault))
            }
            Contents::Spread(spread) => spread.read_into(name, elements, target),
        }
    }

    fn lacks(&self, name: &str) -> Error {
        self.error(format!("it has no tensor `{name}`").into())
    }

    fn error(&self, fault: Fault) -> Error {
        Error::file(&self.path, fault)
    }
}

pub(super) fn open_local(path: &Path) -> io::Result<File> {
    // Opening a pipe would wait for ever.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    File::open(path)
}

/// Writes and syncs a file. If `fill` fails with an [`Error`], which names another file, that is passed on.
fn create(path: &Path, fill: impl FnOnce(&mut File) -> io::Result<u32>) -> Result<()> {
    let written =
        File::create(path).and_then(|mut file| fill(&mut file).and_then(|_| file.sync_all()));
    written.map_err(|error| error.downcast().unwrap_or_else(|own| Error::file(path, own)))
}
