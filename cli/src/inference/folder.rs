//! Lists the videos and images in a folder and below it.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Skipped;
use baton_data::media::{endings, is_media};
use walkdir::{DirEntry, WalkDir};

use crate::console::{count, counted, printable};
use crate::fault::bad_input;

const ENDINGS_SHOWN: usize = 5;

/// What tells that a file has changed: its length, and the seconds and nanoseconds of its time.
pub type Stamp = [i64; 3];

#[derive(Default)]
pub struct Listing {
    /// By path from the folder.
    pub files: BTreeMap<PathBuf, Stamp>,
    /// Folders that cannot be listed, and links that lead nowhere.
    pub unreadable: Vec<Skipped>,
    /// Files with other endings.
    pub others: Tally,
}

/// How many files have each ending, in lower case and with its dot.
#[derive(Default, serde::Serialize)]
pub struct Tally(BTreeMap<String, usize>);

impl Tally {
    fn add(&mut self, file: &Path) {
        let ending = file.extension().map(|it| format!(".{}", it.to_string_lossy().to_lowercase()));
        *self.0.entry(ending.unwrap_or_default()).or_default() += 1;
    }

    pub fn total(&self) -> usize {
        self.0.values().sum()
    }
}

impl fmt::Display for Tally {
    /// The commonest few.
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut endings = Vec::from_iter(&self.0);
        endings.sort_by_key(|(_, files)| std::cmp::Reverse(**files));
        let shown = endings.iter().take(ENDINGS_SHOWN).map(|(ending, files)| {
            let ending = if ending.is_empty() { "without an ending" } else { ending };
            format!("{} {}", count(**files), printable(ending))
        });
        let rest = (endings.len() > ENDINGS_SHOWN).then(|| "and others".to_owned());
        formatter.write_str(&Vec::from_iter(shown.chain(rest)).join(", "))
    }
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
            Ok((_, path)) if !is_media(&path) => listing.others.add(&path),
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
            match listing.others.total() + listing.unreadable.len() {
                0 => "it is empty".to_owned(),
                others => format!("only {}", counted(others, "other file")),
            },
            Vec::from_iter(endings()).join(", ")
        ));
    }
    Ok(listing)
}
