//! Lists the videos and images in a folder and below it.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Skipped;
use baton_data::media::{endings, is_media};
use walkdir::{DirEntry, WalkDir};

use crate::console::counted;
use crate::fault::bad_input;

/// What tells that a file has changed: its length, and the seconds and nanoseconds of its time.
pub type Stamp = [i64; 3];

#[derive(Default)]
pub struct Listing {
    /// By path from the folder.
    pub files: BTreeMap<PathBuf, Stamp>,
    /// Folders that cannot be listed, and links that lead nowhere.
    pub unreadable: Vec<Skipped>,
    /// Files with other endings.
    pub others: usize,
}

impl Listing {
    /// Whether the file at `path` may still be there, in a place that could not be looked into.
    pub fn hides(&self, path: &Path) -> bool {
        self.unreadable.iter().any(|place| path.starts_with(&place.path))
    }
}

/// Follows links, but not round a loop. Hidden files and folders are passed over.
pub fn list(folder: &Path) -> Result<Listing> {
    if let Err(error) = std::fs::read_dir(folder) {
        return Err(bad_input!("cannot list the folder {}: {error}", folder.display()));
    }
    let is_shown = |entry: &DirEntry| {
        entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
    };
    let mut listing = Listing::default();
    for entry in WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter()
        .filter_entry(is_shown)
    {
        match entry.and_then(|entry| Ok((entry.metadata()?, entry.into_path()))) {
            Ok((file, _)) if file.is_dir() => {}
            Ok((_, path)) if !is_media(&path) => listing.others += 1,
            Ok((file, path)) => {
                let stamp = [file.len() as i64, file.mtime(), file.mtime_nsec()];
                listing.files.insert(path.strip_prefix(folder)?.to_owned(), stamp);
            }
            // A loop is no I/O error, and leads to files that are listed already.
            Err(error) => listing.unreadable.extend(error.io_error().map(|reason| Skipped {
                path: error.path().unwrap_or(folder).to_owned(),
                reason: reason.to_string(),
            })),
        }
    }
    if listing.files.is_empty() {
        return Err(bad_input!(
            "{} holds no video or image ({}). The known endings are {}",
            folder.display(),
            match listing.others + listing.unreadable.len() {
                0 => "it is empty".to_owned(),
                others => format!("only {}", counted(others, "other file")),
            },
            Vec::from_iter(endings()).join(", ")
        ));
    }
    Ok(listing)
}
