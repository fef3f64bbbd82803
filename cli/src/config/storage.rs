//! The `gcp` and `s3` blocks, and the places that `fs_type` names.

use std::path::PathBuf;

use super::section::Section;

pub struct StorageConfig;

impl StorageConfig {
    pub fn read(root: &Section) -> Self {
        root.without_effect(&["gcp", "s3"]);
        Self
    }

    /// The path under `key`, in the store that the block's `fs_type` names.
    pub fn locate<'a>(&self, block: &Section<'a>, key: &'a str) -> Option<PathBuf> {
        block.choice("fs_type", &[("local", ())]);
        block.path(key)
    }
}
