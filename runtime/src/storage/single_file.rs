//! The tensors of one open file, in any format that is known.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use tch::{Kind, Tensor};

use super::{safetensors_format, torch_format};

/// A part of a tensor is read this many elements at a time.
const READ_AT_ONCE: i64 = 1 << 18;

/// A fault says what is wrong with a file, without its path.
pub type Fault = Box<dyn std::error::Error>;

pub struct SingleFile {
    file: File,
    pub entries: BTreeMap<String, Entry>,
    /// A file that Baton wrote has this.
    pub mark: Option<String>,
}

/// An entry describes a tensor in a file. Its bytes are known to lie inside the file.
pub struct Entry {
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

impl SingleFile {
    /// Finds the tensors, and checks that the file is long enough for them.
    pub fn new(mut file: File) -> Result<Self, Fault> {
        let mut first_bytes = Vec::new();
        file.rewind()?;
        (&file).take(32).read_to_end(&mut first_bytes)?;
        let (entries, mark) = match torch_format::is_torch(&first_bytes) {
            true => (torch_format::entries(&file, &first_bytes)?, None),
            false => safetensors_format::entries(&file, &first_bytes)?,
        };
        Ok(Self { file, entries, mark })
    }

    /// Returns the CRC-32 of the whole file.
    pub fn checksum(&self) -> io::Result<u32> {
        let (mut checksum, mut buffer, mut done) = (crc32fast::Hasher::new(), vec![0; 1 << 20], 0);
        loop {
            let count = self.file.read_at(&mut buffer, done)?;
            if count == 0 {
                return Ok(checksum.finalize());
            }
            checksum.update(&buffer[..count]);
            done += count as u64;
        }
    }

    /// Reads a tensor that has an entry.
    pub fn read(&self, name: &str) -> Result<Tensor, Fault> {
        let entry = &self.entries[name];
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
    }

    /// Copies these elements of a flattened tensor into the flat `target`. The tensor must have an
    /// entry, and be as a checkpoint has it.
    pub fn read_into(
        &self,
        name: &str,
        elements: Range<i64>,
        target: &Tensor,
    ) -> Result<(), Fault> {
        let Entry { kind: Ok(Kind::Float), strides: None, start, .. } = self.entries[name] else {
            return Err(format!("another program saved it: `{name}` is not plain f32").into());
        };
        let mut bytes = Vec::new();
        for first in elements.clone().step_by(READ_AT_ONCE as usize) {
            let count = READ_AT_ONCE.min(elements.end - first);
            bytes.resize(4 * count as usize, 0);
            self.file.read_exact_at(&mut bytes, start + 4 * first as u64)?;
            let piece = Tensor::f_from_data_size(&bytes, &[count], Kind::Float)?;
            target.f_narrow(0, first - elements.start, count)?.f_copy_(&piece)?;
        }
        Ok(())
    }
}
