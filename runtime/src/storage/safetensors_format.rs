//! The safetensors format: the length of a JSON header, that header, and the tensors' bytes.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use tch::{Device, Kind, TchError, Tensor};

use super::single_file::{Entry, Fault};

/// The format sets this limit on a header's size.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const WRITTEN_AT_ONCE: i64 = 1 << 18;
const VERSION_KEY: &str = "baton_format";
/// These are the values of that key. A shard has its own, since it would pass for weights with some
/// left out.
pub const WHOLE: &str = "1";
pub const SHARD: &str = "1-shard";

/// Reads the header, and checks that the file is as long as that says. Also returns the mark of a
/// file that Baton wrote.
pub fn entries(
    file: &File,
    first_bytes: &[u8],
) -> Result<(BTreeMap<String, Entry>, Option<String>), Fault> {
    let damaged = |why: &str| format!("not a whole safetensors or PyTorch file: {why}");
    let length = file.metadata()?.len();
    let header_length = first_bytes.first_chunk().map(|&bytes| u64::from_le_bytes(bytes));
    let Some(header_length) = header_length.filter(|&bytes| bytes <= MAX_HEADER_BYTES) else {
        return Err(damaged(what_else(first_bytes)).into());
    };
    let data_start = 8 + header_length;
    if data_start > length {
        return Err(damaged("it is cut short").into());
    }
    let mut header = vec![0; header_length as usize];
    file.read_exact_at(&mut header, 8)?;
    let header: Metadata =
        serde_json::from_slice(&header).map_err(|error| damaged(&error.to_string()))?;
    let expected = data_start.saturating_add(header.data_len() as u64);
    if length != expected {
        return Err(damaged(&format!("it has {length} bytes and should have {expected}")).into());
    }
    let entry = |info: &TensorInfo| Entry {
        kind: match info.dtype {
            Dtype::F64 => Ok(Kind::Double),
            Dtype::F32 => Ok(Kind::Float),
            Dtype::F16 => Ok(Kind::Half),
            Dtype::BF16 => Ok(Kind::BFloat16),
            Dtype::I64 => Ok(Kind::Int64),
            other => Err(format!("{other:?}")),
        },
        shape: info.shape.iter().map(|&size| size as i64).collect(),
        strides: None,
        start: data_start + info.data_offsets.0 as u64,
        length: (info.data_offsets.1 - info.data_offsets.0) as u64,
        checksum: None,
    };
    let entries = header.tensors().into_iter().map(|(name, info)| (name, entry(info))).collect();
    Ok((entries, header.metadata().as_ref().and_then(|notes| notes.get(VERSION_KEY).cloned())))
}

/// Guesses what a failed download has left under the name of a weights file.
fn what_else(first_bytes: &[u8]) -> &'static str {
    match first_bytes.trim_ascii_start() {
        [] => "it is empty",
        [b'<', ..] => "it is a web page. Download the file itself",
        [0x1f, 0x8b, ..] => "it is compressed with gzip. Unpack it first",
        text if text.starts_with(b"version https://git-lfs") => {
            "it is a Git LFS pointer. Run `git lfs pull`"
        }
        _ => "it does not start with a header",
    }
}

/// Writes the tensors as f32. Returns the CRC-32 of all the bytes.
pub fn write(file: &mut dyn Write, tensors: &BTreeMap<String, Tensor>) -> io::Result<u32> {
    let shapes = tensors.iter().map(|(name, tensor)| (name.clone(), tensor.size())).collect();
    write_parts(file, WHOLE, &[], &shapes, |name| Ok(vec![tensors[name].shallow_clone()]))
}

/// Does what [`write()`] does, but asks for one tensor at a time. `parts` gives those that, flattened
/// and joined, have its elements. `notes` are further metadata, whose order in the file may vary.
pub fn write_parts(
    file: &mut dyn Write,
    mark: &str,
    notes: &[(&str, &str)],
    shapes: &BTreeMap<String, Vec<i64>>,
    parts: impl Fn(&str) -> io::Result<Vec<Tensor>>,
) -> io::Result<u32> {
    let (mut infos, mut end) = (Vec::new(), 0);
    for (name, shape) in shapes {
        let shape: Vec<_> = shape.iter().map(|&size| size as usize).collect();
        let data_offsets = (end, end + 4 * shape.iter().product::<usize>());
        infos.push((name.clone(), TensorInfo { dtype: Dtype::F32, shape, data_offsets }));
        end = data_offsets.1;
    }
    let notes = notes.iter().copied().chain([(VERSION_KEY, mark)]);
    let notes = HashMap::from_iter(notes.map(|(key, text)| (key.to_owned(), text.to_owned())));
    let header = Metadata::new(Some(notes), infos).map_err(io::Error::other)?;
    let mut header = serde_json::to_vec(&header)?;
    header.resize(header.len().next_multiple_of(8), b' ');

    let (mut file, mut checksum) = (BufWriter::new(file), crc32fast::Hasher::new());
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        file.write_all(bytes)
    };
    put(&(header.len() as u64).to_le_bytes())?;
    put(&header)?;
    let mut buffer = vec![0; 4 * WRITTEN_AT_ONCE as usize];
    for name in shapes.keys() {
        for tensor in parts(name)?.iter().filter(|tensor| tensor.numel() > 0) {
            let pieces = tensor.f_reshape([-1]).and_then(|flat| flat.f_split(WRITTEN_AT_ONCE, 0));
            for piece in pieces.map_err(io::Error::other)? {
                copy_out(&piece, &mut buffer).map_err(io::Error::other)?;
                put(&buffer[..4 * piece.numel()])?;
            }
        }
    }
    file.flush()?;
    Ok(checksum.finalize())
}

fn copy_out(tensor: &Tensor, buffer: &mut [u8]) -> Result<(), TchError> {
    let on_host = tensor.f_to_device(Device::Cpu)?.f_to_kind(Kind::Float)?.f_contiguous()?;
    on_host.f_copy_data_u8(buffer, tensor.numel())
}
