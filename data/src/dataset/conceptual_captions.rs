//! Reads Conceptual Captions 3M as Frozen in Time's author downloaded it. An image's file is named by
//! the CRC-32 of its URL, and has no ending.

use std::path::Path;

use super::webvid::INFERENCE_ROWS;
use super::{Dataset, Items, Split, table};
use crate::Result;

pub(super) fn open(data_dir: &Path, metadata_dir: &Path, split: Split) -> Result<Dataset> {
    let (name, folder) = match split {
        Split::Training => ("Train_GCC-training", "training"),
        Split::Inference => ("Validation_GCC-1.1.0-Validation", "validation"),
    };
    let table = metadata_dir.join(format!("{name}-success-020321-VALIDIMG.csv"));
    let mut items = Items::default();
    let dropped_rows = table::read(&table, ["thumbnailUrl", "caption"], |[url, caption]| {
        items.push(&crc32fast::hash(url.as_bytes()).to_string(), [caption]);
        Ok(())
    })?;
    let dataset = Dataset::of_files(data_dir.join(folder), items, dropped_rows);
    Ok(match split {
        Split::Training => dataset,
        Split::Inference => dataset.keep_at_most(INFERENCE_ROWS, 0),
    })
}
