//! Reads WebVid, which has one table per split and one caption per video.

use std::path::{Path, PathBuf};

use super::{Dataset, Items, Split, exists, first_that, table};
use crate::{Error, Result};

const CAPTION_CHARACTERS: usize = 350;
pub(super) const INFERENCE_ROWS: usize = 1_000;

pub(super) fn open(
    data_dir: &Path,
    metadata_dir: &Path,
    cut: &str,
    split: Split,
) -> Result<Dataset> {
    let mut items = Items::default();
    let table = find_table(&metadata_dir.join("metadata"), cut, split)?;
    let dropped_rows = table::read(&table, ["videoid", "page_dir", "name"], |[id, page, name]| {
        check_id(id)?;
        items.push(&format!("{page}/{id}.mp4"), [shortened(name)]);
        Ok(())
    })?;
    let dataset = Dataset::of_files(data_dir.join("videos"), items, dropped_rows);
    Ok(match split {
        Split::Training => dataset,
        // The seed is fixed, so that every run is scored on the same videos.
        Split::Inference => dataset.keep_at_most(INFERENCE_ROWS, 0),
    })
}

fn find_table(folder: &Path, cut: &str, split: Split) -> Result<PathBuf> {
    let names = match split {
        Split::Training => ["training", "train"],
        Split::Inference => ["inference", "val"],
    }
    .map(|split| format!("results_{cut}_{split}.csv"));
    first_that(names.iter().map(|name| folder.join(name)), |path| exists(path))?.ok_or_else(|| {
        let names = names.join(" or ");
        let problem = format!("found no {names}; check `data_dir`, `metadata_dir` and `cut`");
        Error::in_file(folder, problem)
    })
}

/// Refuses an id that a spreadsheet has turned into `1.05E+09` or `1,053,841`, which lax loading
/// would skip for ever.
fn check_id(id: &str) -> std::result::Result<(), String> {
    if id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_' || byte == b'-') {
        return Ok(());
    }
    Err(format!(
        "`videoid` is {id:?}, but an id has only digits, letters, `_` and `-`; if a spreadsheet \
         saved the table, format that column as text"
    ))
}

fn shortened(caption: &str) -> &str {
    if caption.len() <= CAPTION_CHARACTERS {
        return caption;
    }
    caption.char_indices().nth(CAPTION_CHARACTERS).map_or(caption, |(end, _)| &caption[..end])
}
