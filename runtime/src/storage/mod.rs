//! Keeps tensors and training state on disk. Nothing in these files depends on a split.

mod checkpoint;
mod safetensors_format;
mod snapshot;
mod tensor_file;
mod torch_format;

pub use checkpoint::Checkpoint;
pub use snapshot::Snapshot;
pub use tensor_file::TensorFile;
