//! The client of S3 and Google Cloud Storage. `no_buckets.rs` has the same items, for a build without it.

mod address;
mod bucket;
mod connect;
mod credentials;
mod fault;
mod key_file;
mod profile;
mod upload;

pub use bucket::configure;
pub(super) use bucket::{Place, Version};
pub use fault::has_given_up;
