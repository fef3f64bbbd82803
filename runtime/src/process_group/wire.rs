//! What goes over a backend besides tensors' data: notes in JSON, which tell the receiver what
//! comes next.

use baton_torch_ext::c10d::Backend;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tch::{Device, Kind, Tensor};

use crate::error::cause;
use crate::{Error, Result};

/// A receiver must know a transfer's size, so every note starts with a transfer of this many bytes: its
/// length and its beginning. Most notes end there.
const HEAD: usize = 512;

#[rustfmt::skip]
const KINDS: [Kind; 12] = [
    Kind::Float, Kind::Half, Kind::BFloat16, Kind::Double, Kind::Int64, Kind::Int, Kind::Int16,
    Kind::Int8, Kind::Uint8, Kind::Bool, Kind::ComplexFloat, Kind::ComplexDouble,
];

/// A form is a tensor's shape and dtype.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Form {
    shape: Vec<i64>,
    /// The dtype is an index into `KINDS`.
    kind: usize,
}

impl Form {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let kind = KINDS.iter().position(|&kind| kind == tensor.kind());
        let unknown = || Error::Invalid(format!("a {:?} tensor cannot be sent", tensor.kind()));
        Ok(Self { shape: tensor.size(), kind: kind.ok_or_else(unknown)? })
    }

    pub fn of_floats(length: i64) -> Self {
        Self { shape: vec![length], kind: 0 }
    }

    pub fn bytes(&self) -> u64 {
        let element = KINDS.get(self.kind).map_or(0, |kind| kind.elt_size_in_bytes());
        self.shape.iter().product::<i64>() as u64 * element as u64
    }

    pub fn empty(&self, device: Device) -> Result<Tensor> {
        let kind = KINDS.get(self.kind).ok_or_else(|| garbled("an unknown dtype"))?;
        Ok(Tensor::f_empty(&self.shape, (*kind, device))?)
    }
}

pub fn send_note(backend: &Backend, to: usize, note: &impl Serialize) -> Result<()> {
    let text = encode(note)?;
    let length = u32::try_from(text.len()).map_err(garbled)?;
    let mut bytes = [&length.to_le_bytes(), text.as_bytes()].concat();
    bytes.resize(bytes.len().max(HEAD), 0);
    let parts = [&bytes[..HEAD], &bytes[HEAD..]];
    parts.into_iter().try_for_each(|part| send_data(backend, to, &Tensor::from_slice(part)))
}

pub fn receive_note<T: DeserializeOwned>(backend: &Backend, from: usize) -> Result<T> {
    let receive = |count: usize| -> Result<Vec<u8>> {
        let part = Tensor::f_empty([count as i64], (Kind::Uint8, Device::Cpu))?;
        receive_data(backend, from, &part)?;
        Ok(if count == 0 { Vec::new() } else { Vec::try_from(part)? })
    };
    let mut bytes = receive(HEAD)?;
    let end = 4 + u32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]) as usize;
    bytes.extend(receive(end.saturating_sub(HEAD))?);
    serde_json::from_slice(&bytes[4..end]).map_err(garbled)
}

/// Sends a tensor's data. Both ends know the size, and both skip an empty tensor. A transfer over Gloo
/// that fails gives [`Error::Lost`], with the other end's rank in that backend.
pub fn send_data(backend: &Backend, to: usize, tensor: &Tensor) -> Result<()> {
    if tensor.numel() > 0 {
        backend.send(tensor, to).map_err(|error| failure(tensor, to, &error))?;
    }
    Ok(())
}

pub fn receive_data(backend: &Backend, from: usize, tensor: &Tensor) -> Result<()> {
    if tensor.numel() > 0 {
        backend.receive(tensor, from).map_err(|error| failure(tensor, from, &error))?;
    }
    Ok(())
}

pub fn encode(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(garbled)
}

pub fn decode<T: DeserializeOwned>(text: &str) -> Result<T> {
    serde_json::from_str(text).map_err(garbled)
}

/// Gloo fails when the other end has gone. NCCL fails for many reasons, most of them at this end.
fn failure(tensor: &Tensor, rank: usize, error: &tch::TchError) -> Error {
    match tensor.device() {
        Device::Cpu => Error::Lost { rank, how: format!("is lost: {}", cause(error)) },
        _ => Error::Failed(cause(error)),
    }
}

fn garbled(reason: impl std::fmt::Display) -> Error {
    Error::Failed(format!("a message between ranks is garbled: {reason}"))
}

/// This module lets `#[serde(with)]` write an `f64` as its bits, since JSON has no NaN and no infinity.
pub mod bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(number: &f64, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u64(number.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f64, D::Error> {
        u64::deserialize(deserializer).map(f64::from_bits)
    }
}
