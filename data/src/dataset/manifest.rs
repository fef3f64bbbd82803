//! The user's own table of paths and captions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokenizers::NormalizedString;

use super::{Dataset, Items, table};
use crate::Result;

/// Items are in the order of their first rows.
pub(super) fn open(data_dir: &Path, manifest: &Path) -> Result<Dataset> {
    // Paths compare by their parts, so `a//b` and `a/./b` are one file.
    let mut files = HashMap::<PathBuf, (usize, Vec<String>)>::new();
    let dropped_rows = table::read(&data_dir.join(manifest), ["path", "caption"], |row| {
        let [path, caption] = row;
        let order = files.len();
        let (_, captions) = files.entry(local(data_dir, path)).or_insert((order, Vec::new()));
        captions.push(caption.to_owned());
        Ok(())
    })?;

    let mut files: Vec<_> = files.into_iter().collect();
    files.sort_unstable_by_key(|(_, (order, _))| *order);
    let mut items = Items::default();
    for (path, (_, captions)) in files {
        items.push(&path.to_string_lossy(), captions.iter().map(String::as_str));
    }
    Ok(Dataset::of_files(data_dir.to_owned(), items, dropped_rows))
}

/// Windows separates folders with backslashes, and macOS stores an accent apart from its letter.
/// Of such spellings this is the one that a file has, else the one written, with slashes.
fn local(data_dir: &Path, written: &str) -> PathBuf {
    let relative =
        |path: &str| Path::new(path).strip_prefix(".").unwrap_or(path.as_ref()).to_owned();
    if (written.is_ascii() && !written.contains('\\')) || data_dir.join(written).exists() {
        return relative(written);
    }
    let slashed = written.replace('\\', "/");
    let mut accents = NormalizedString::from(slashed.as_str());
    let spellings = [slashed, accents.nfc().get().to_owned(), accents.nfd().get().to_owned()];
    relative(spellings.iter().find(|path| data_dir.join(path).exists()).unwrap_or(&spellings[0]))
}
