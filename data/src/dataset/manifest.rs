//! The user's own table of paths and captions.

use std::collections::HashMap;
use std::path::Path;

use super::{Dataset, Items, table};
use crate::Result;

/// Items are in the order of their first rows.
pub(super) fn open(data_dir: &Path, manifest: &Path) -> Result<Dataset> {
    let mut files = HashMap::<String, (usize, Vec<String>)>::new();
    let dropped_rows = table::read(&data_dir.join(manifest), ["path", "caption"], |row| {
        let [path, caption] = row;
        let order = files.len();
        let path = path.strip_prefix("./").unwrap_or(path);
        let (_, captions) = files.entry(path.to_owned()).or_insert((order, Vec::new()));
        captions.push(caption.to_owned());
        Ok(())
    })?;

    let mut files: Vec<_> = files.into_iter().collect();
    files.sort_unstable_by_key(|(_, (order, _))| *order);
    let mut items = Items::default();
    for (path, (_, captions)) in files {
        items.push(&path, captions.iter().map(String::as_str));
    }
    Ok(Dataset::of_files(data_dir.to_owned(), items, dropped_rows))
}
