//! Lists the videos and images in a folder and below it.

use std::collections::BTreeMap;
use std::fmt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::Skipped;
use baton_data::media::{ENDINGS, is_media};
use baton_trainer::bad_input;
use baton_trainer::text::{count, counted, printable};
use walkdir::{DirEntry, WalkDir};

const ENDINGS_SHOWN: usize = 5;

/// A stamp tells that a file has changed. It has the file's length, and the seconds and nanoseconds
/// of its modification time.
pub type Stamp = [i64; 3];

#[derive(Default)]
pub struct Listing {
    /// Each key is a path relative to the folder.
    pub files: BTreeMap<PathBuf, Stamp>,
    /// These are folders that cannot be listed, and links that lead nowhere.
    pub unreadable: Vec<Skipped>,
    /// This counts the files with other endings.
    pub others: Tally,
}

/// Counts the files with each ending, which is in lower case and has its dot.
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
    /// Shows the few commonest endings.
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
    /// Tells whether the file at `path` may still be there, in a place that could not be looked into.
    pub fn hides(&self, path: &Path) -> bool {
        self.unreadable.iter().any(|place| path.starts_with(&place.path))
    }
}

/// Lists a folder. It follows links, but not round a loop, and passes over hidden files and folders.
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
            ENDINGS.replace(' ', ", ")
        ));
    }
    Ok(listing)
}
