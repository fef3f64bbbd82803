//! Tensors and training state on disk. Nothing in these files depends on a split.

mod checkpoint;
mod tensor_file;

pub use checkpoint::Checkpoint;
pub use tensor_file::TensorFile;
