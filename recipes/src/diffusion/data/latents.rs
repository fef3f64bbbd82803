//! Reads and writes latent files. One is safetensors with `tokens` and `latents`, or a pickled pair
//! of those.

use std::collections::HashMap;
use std::io::Read;
use std::path::Path;

use baton_data::{Error, Result, storage};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use super::has_ending;
use super::numpy::{self, Array};

pub(super) const ENDINGS: &str = "safetensors pkl pickle";

/// This key in a file's metadata has the format's version.
const MARK: &str = "baton_latents";
const VERSION: &str = "1";
const NAMES: [&str; 2] = ["tokens", "latents"];
const MAX_BYTES: u64 = 256 << 20;

/// Holds a prompt of at least one token, and at least one finite latent.
#[derive(Debug, Clone, PartialEq)]
pub struct Latents {
    /// The prompt is a list of token ids.
    pub prompt: Vec<u32>,
    /// The shape is `[latents, width]`, or an auto-encoder's `[frames, rows, columns, channels]`.
    pub shape: Vec<usize>,
    /// The values are in row-major order.
    pub values: Vec<f32>,
}

impl Latents {
    /// A folder of latent files has a file of this name while some are still to be written.
    pub const UNFINISHED: &str = ".unfinished";

    /// Reads a latent file. Nothing in a pickle is run.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            storage::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let arrays = match read.map_err(|error| Error::in_file(path, error))? as u64 {
            0 => Err("the file is empty".to_owned()),
            1..=MAX_BYTES if has_ending(path, "safetensors") => from_safetensors(&bytes),
            1..=MAX_BYTES => numpy::pair(&bytes),
            _ => Err(format!("it is over the limit of {} MiB", MAX_BYTES >> 20)),
        };
        arrays.and_then(Self::checked).map_err(|problem| Error::in_file(path, problem))
    }

    /// Writes a safetensors file. The same latents always give the same bytes.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || -> std::result::Result<(), Box<dyn std::error::Error>> {
            let tokens: Vec<_> = self.prompt.iter().flat_map(|token| token.to_le_bytes()).collect();
            let values: Vec<_> = self.values.iter().flat_map(|value| value.to_le_bytes()).collect();
            if (tokens.len() + values.len() + 1024) as u64 > MAX_BYTES {
                return Err(format!("it would be over the limit of {} MiB", MAX_BYTES >> 20).into());
            }
            let tensors = [
                TensorView::new(Dtype::I32, vec![self.prompt.len()], &tokens)?,
                TensorView::new(Dtype::F32, self.shape.clone(), &values)?,
            ];
            let mark = HashMap::from([(MARK.to_owned(), VERSION.to_owned())]);
            let bytes = safetensors::serialize(NAMES.into_iter().zip(tensors), Some(mark))?;
            Ok(storage::write(path, &bytes)?)
        };
        write().map_err(|cause| Error::in_file(path, format!("cannot write: {cause}")))
    }

    fn checked([tokens, latents]: [Array; 2]) -> std::result::Result<Self, String> {
        let is_id =
            |token: &f64| token.fract() == 0.0 && (0.0..=f64::from(i32::MAX)).contains(token);
        if tokens.shape.len() != 1 || tokens.values.is_empty() {
            let shape = tokens.shape;
            return Err(format!("its tokens have the shape {shape:?}; give a row of at least one"));
        }
        if let Some(token) = tokens.values.iter().find(|token| !is_id(token)) {
            return Err(format!("it has the token {token}; ids are whole numbers from 0"));
        }
        let Array { shape, values } = latents;
        if ![2, 4].contains(&shape.len()) || values.is_empty() {
            return Err(format!(
                "its latents have the shape {shape:?}; give [latents, io_dim], with at least one"
            ));
        }
        let values: Vec<_> = values.into_iter().map(|value| value as f32).collect();
        if let Some(index) = values.iter().position(|value| !value.is_finite()) {
            return Err(format!("value {index} of its latents is {}", values[index]));
        }
        let prompt = tokens.values.into_iter().map(|token| token as u32).collect();
        Ok(Self { prompt, shape, values })
    }
}

/// Reads the tokens and the latents. A file without [`MARK`], as another program would write it,
/// counts as of this version.
fn from_safetensors(bytes: &[u8]) -> std::result::Result<[Array; 2], String> {
    let damaged = |error| format!("it is no safetensors file, or is cut short ({error})");
    let (_, header) = SafeTensors::read_metadata(bytes).map_err(damaged)?;
    let version = header.metadata().as_ref().and_then(|notes| notes.get(MARK));
    if let Some(version) = version.filter(|version| *version != VERSION) {
        return Err(format!(
            "its format has version {version:.20}, and this Baton reads version {VERSION}"
        ));
    }
    let file = SafeTensors::deserialize(bytes).map_err(damaged)?;
    let array = |name: &str| {
        let absent = |_| format!("it has no tensor `{name}`, so it is no latent file");
        let tensor = file.tensor(name).map_err(absent)?;
        let code = match tensor.dtype() {
            Dtype::U8 => "u1",
            Dtype::I32 => "i4",
            Dtype::I64 => "i8",
            Dtype::F32 => "f4",
            Dtype::F64 => "f8",
            other => return Err(format!("`{name}` is {other}; use I32 tokens and F32 latents")),
        };
        Array::new(code, tensor.shape().to_vec(), tensor.data())
    };
    Ok([array(NAMES[0])?, array(NAMES[1])?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_back_and_a_faulty_one_says_why() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("a.SafeTensors");
        let good = Latents {
            prompt: vec![7, 300],
            shape: vec![1, 2, 1, 2],
            values: vec![0.5, -1.0, 2.0, 1e-9],
        };
        good.write(&path).unwrap();
        assert_eq!(Latents::read(&path).as_ref(), Ok(&good));

        let bytes = std::fs::read(&path).unwrap();
        let fault = || Latents::read(&path).unwrap_err().to_string();
        let changed = |from: &str, to: &str| {
            let at = bytes.windows(from.len()).position(|part| part == from.as_bytes()).unwrap();
            [&bytes[..at], to.as_bytes(), &bytes[at + to.len()..]].concat()
        };
        for (contents, cause) in [
            (changed("\"1\"", "\"2\""), "version 2"),
            (changed("tokens", "weight"), "no tensor `tokens`"),
            (bytes[..bytes.len() - 1].to_vec(), "cut short"),
            (Vec::new(), "empty"),
        ] {
            std::fs::write(&path, contents).unwrap();
            assert!(fault().contains(cause), "{}", fault());
        }
        for (latents, cause) in [
            (Latents { prompt: Vec::new(), ..good.clone() }, "at least one"),
            (Latents { prompt: vec![u32::MAX], ..good.clone() }, "token -1"),
            (Latents { shape: vec![4], ..good.clone() }, "shape [4]"),
            (Latents { values: vec![0.0, 0.0, f32::NAN, 0.0], ..good.clone() }, "value 2"),
        ] {
            latents.write(&path).unwrap();
            assert!(fault().contains(cause), "{}", fault());
        }
    }
}
