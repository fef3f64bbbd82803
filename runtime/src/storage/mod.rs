//! Keeps tensors and training state on disk. What one split has saved, any other can read.

mod checkpoint;
mod folder;
mod receipts;
mod restore;
mod safetensors_format;
mod shard_index;
mod sharded_snapshot;
mod single_file;
mod snapshot;
mod spread;
mod tensor_file;
mod torch_format;

pub use checkpoint::Checkpoint;
pub use sharded_snapshot::ShardedSnapshot;
pub use snapshot::Snapshot;
pub use tensor_file::TensorFile;
