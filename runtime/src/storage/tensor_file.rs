use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use safetensors::tensor::Metadata;
use safetensors::{Dtype, View};
use tch::{Device, Kind, Tensor};

use crate::{Error, Result};

/// The limit that the safetensors format sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// A safetensors file, read and written one tensor at a time.
pub struct TensorFile {
    path: PathBuf,
    file: File,
    header: Metadata,
    data_start: u64,
}

impl TensorFile {
    /// Reads the header, and checks that the file is as long as that says.
    pub fn open(path: &Path) -> Result<Self> {
        let io = |error| Error::file(path, error);
        let damaged = |why: &str| Error::file(path, format!("not a whole safetensors file: {why}"));
        let file = File::open(path).map_err(io)?;
        let length = file.metadata().map_err(io)?.len();
        let mut prefix = [0; 8];
        file.read_exact_at(&mut prefix, 0).map_err(|error| damaged(&error.to_string()))?;
        let header_length = u64::from_le_bytes(prefix);
        if header_length > MAX_HEADER_BYTES.min(length - 8) {
            return Err(damaged("it does not start with a header"));
        }
        let mut header = vec![0; header_length as usize];
        file.read_exact_at(&mut header, 8).map_err(io)?;
        let header: Metadata =
            serde_json::from_slice(&header).map_err(|error| damaged(&error.to_string()))?;
        let data_start = 8 + header_length;
        let expected = data_start.saturating_add(header.data_len() as u64);
        if length != expected {
            return Err(damaged(&format!("it has {length} bytes and should have {expected}")));
        }
        Ok(Self { path: path.to_owned(), file, header, data_start })
    }

    /// Writes the tensors as f32. The same tensors always give the same bytes.
    pub fn write(path: &Path, tensors: &BTreeMap<String, Tensor>) -> Result<()> {
        let views = tensors.iter().map(|(name, tensor)| {
            let shape = tensor.size().into_iter().map(|size| size as usize).collect();
            (name, FloatView { tensor, shape })
        });
        let version = HashMap::from([("baton_format".to_owned(), "1".to_owned())]);
        safetensors::serialize_to_file(views, Some(version), path)
            .map_err(|error| Error::file(path, error))?;
        File::open(path).and_then(|file| file.sync_all()).map_err(|error| Error::file(path, error))
    }

    /// Where the file is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Every tensor's shape, by name.
    pub fn shapes(&self) -> BTreeMap<String, Vec<i64>> {
        let tensors = self.header.tensors().into_iter();
        tensors
            .map(|(name, info)| (name, info.shape.iter().map(|&size| size as i64).collect()))
            .collect()
    }

    /// One tensor, in the dtype it is stored in.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let fail = |reason: String| Error::file(&self.path, reason);
        let info =
            self.header.info(name).ok_or_else(|| fail(format!("it has no tensor `{name}`")))?;
        let kind = match info.dtype {
            Dtype::F64 => Kind::Double,
            Dtype::F32 => Kind::Float,
            Dtype::F16 => Kind::Half,
            Dtype::BF16 => Kind::BFloat16,
            Dtype::I64 => Kind::Int64,
            other => return Err(fail(format!("`{name}` is {other:?}, which Baton does not read"))),
        };
        let (start, end) = info.data_offsets;
        let mut bytes = vec![0; end - start];
        let offset = self.data_start + start as u64;
        self.file.read_exact_at(&mut bytes, offset).map_err(|error| fail(error.to_string()))?;
        let shape: Vec<i64> = info.shape.iter().map(|&size| size as i64).collect();
        Ok(Tensor::f_from_data_size(&bytes, &shape, kind)?)
    }
}

struct FloatView<'a> {
    tensor: &'a Tensor,
    shape: Vec<usize>,
}

impl View for FloatView<'_> {
    fn dtype(&self) -> Dtype {
        Dtype::F32
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn data(&self) -> Cow<'_, [u8]> {
        let mut bytes = vec![0; self.data_len()];
        let plain = self.tensor.to_device(Device::Cpu).to_kind(Kind::Float).contiguous();
        plain.copy_data_u8(&mut bytes, plain.numel());
        bytes.into()
    }

    fn data_len(&self) -> usize {
        4 * self.tensor.numel()
    }
}
