//! Reads the user's own table of paths and captions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokenizers::NormalizedString;

use super::{Dataset, Items, first_that, table};
use crate::Result;
use crate::storage::Lookup;

/// Reads the manifest. Items are in the order of their first rows.
pub(super) fn open(data_dir: &Path, manifest: &Path) -> Result<Dataset> {
    // Paths compare by their parts, so `a//b` and `a/./b` are one file.
    let mut files = HashMap::<PathBuf, (usize, Vec<String>)>::new();
    let mut lookup = Lookup::default();
    let dropped_rows = table::read(&data_dir.join(manifest), ["path", "caption"], |row| {
        let [path, caption] = row;
        let order = files.len();
        let path = spelling(data_dir, path, &mut lookup).map_err(|error| error.to_string())?;
        let (_, captions) = files.entry(path).or_insert((order, Vec::new()));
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

/// Returns the spelling of a path under which a file exists, or else the written one, with slashes.
/// Windows separates folders with backslashes, and macOS stores an accent apart from its letter.
fn spelling(data_dir: &Path, written: &str, lookup: &mut Lookup) -> Result<PathBuf> {
    let relative =
        |path: &str| Path::new(path).strip_prefix(".").unwrap_or(path.as_ref()).to_owned();
    if (written.is_ascii() && !written.contains('\\')) || lookup.is_file(&data_dir.join(written))? {
        return Ok(relative(written));
    }
    let slashed = written.replace('\\', "/");
    let mut accents = NormalizedString::from(slashed.as_str());
    let spellings = [slashed, accents.nfc().get().to_owned(), accents.nfd().get().to_owned()];
    let found = first_that(&spellings, |path| lookup.is_file(&data_dir.join(path)))?;
    Ok(relative(found.unwrap_or(&spellings[0])))
}
