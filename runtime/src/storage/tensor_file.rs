use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use tch::{Kind, Tensor};

use super::{safetensors_format, torch_format};
use crate::{Error, Result};

/// A fault says what is wrong with a file, without its path.
pub(super) type Fault = Box<dyn std::error::Error>;

/// This is a file of named tensors, read one at a time: safetensors, or the state dict in a file that
/// PyTorch's `torch.save` wrote. Nothing in a file is ever run.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    entries: BTreeMap<String, Entry>,
    is_from_baton: bool,
}

/// An entry describes a tensor in a file. Its bytes are known to lie inside the file.
pub(super) struct Entry {
    /// This is the dtype, or else the name of one that cannot be read.
    pub kind: Result<Kind, String>,
    pub shape: Vec<i64>,
    /// The strides are in elements. Without them, the tensor is contiguous.
    pub strides: Option<Vec<i64>>,
    pub start: u64,
    pub length: u64,
    /// This is the CRC-32 of just the tensor's bytes, where the file has one.
    pub checksum: Option<u32>,
}

impl TensorFile {
    /// Finds the tensors, and checks that the file is long enough for them. The format is told
    /// from the content, not from the name.
    pub fn open(path: &Path) -> Result<Self> {
        Self::find_tensors(path).map_err(|fault| Error::file(path, fault))
    }

    /// Does what [`Self::open`] does for a file that is open already, which messages then call `path`.
    pub fn from_file(file: File, path: &Path) -> Result<Self> {
        Self::find_in(file, path).map_err(|fault| Error::file(path, fault))
    }

    pub(super) fn find_tensors(path: &Path) -> Result<Self, Fault> {
        // Opening a pipe would wait for ever.
        if !path.metadata()?.is_file() {
            return Err("it is not a file".into());
        }
        Self::find_in(File::open(path)?, path)
    }

    pub(super) fn find_in(mut file: File, path: &Path) -> Result<Self, Fault> {
        let mut first_bytes = Vec::new();
        file.rewind()?;
        (&file).take(32).read_to_end(&mut first_bytes)?;
        let (entries, is_from_baton) = match torch_format::is_torch(&first_bytes) {
            true => (torch_format::entries(&file, &first_bytes)?, false),
            false => safetensors_format::entries(&file, &first_bytes)?,
        };
        Ok(Self { path: path.to_owned(), file, entries, is_from_baton })
    }

    /// Writes the tensors as f32 safetensors. The same tensors always give the same bytes.
    pub fn write(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        let write = || -> Result<_, Fault> {
            let mut file = File::create(path)?;
            safetensors_format::write(&mut file, tensors)?;
            Ok(file.sync_all()?)
        };
        write().map_err(|fault| Error::file(path, fault))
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
        self.entries.iter().map(|(name, entry)| (name.clone(), entry.shape.clone())).collect()
    }

    /// Returns the CRC-32 of the whole file.
    pub(super) fn checksum(&self) -> Result<u32> {
        let (mut checksum, mut buffer, mut done) = (crc32fast::Hasher::new(), vec![0; 1 << 20], 0);
        loop {
            match self.file.read_at(&mut buffer, done) {
                Ok(0) => return Ok(checksum.finalize()),
                Ok(count) => {
                    checksum.update(&buffer[..count]);
                    done += count as u64;
                }
                Err(error) => return Err(Error::file(&self.path, error)),
            }
        }
    }

    /// Reads one tensor, contiguous, in the dtype it is stored in.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let read = || -> Result<_, Fault> {
            let entry = self.entries.get(name).ok_or(format!("it has no tensor `{name}`"))?;
            let unread = |dtype| format!("`{name}` is {dtype}, which Baton does not read");
            let kind = entry.kind.clone().map_err(unread)?;
            let mut bytes = vec![0; entry.length as usize];
            self.file.read_exact_at(&mut bytes, entry.start)?;
            if entry.checksum.is_some_and(|checksum| checksum != crc32fast::hash(&bytes)) {
                return Err(format!("damaged: `{name}` does not match its checksum").into());
            }
            let elements = (bytes.len() / kind.elt_size_in_bytes()) as i64;
            let flat = Tensor::f_from_data_size(&bytes, &[elements], kind)?;
            Ok(match &entry.strides {
                Some(strides) => flat.f_as_strided(&entry.shape, strides, 0)?.f_contiguous()?,
                None => flat.f_view(&entry.shape[..])?,
            })
        };
        read().map_err(|fault| Error::file(&self.path, fault))
    }
}
