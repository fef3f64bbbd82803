//! Reads and writes files by their paths, wherever they are kept. Every dataset is read through these
//! functions.
//!
//! A path is local, or `s3://bucket/key` or `gs://bucket/key`. Calls block, and any thread may make
//! them. No error holds a credential, or repeats the path. For a bucket, the kind `NotFound` means
//! that its server has said so: an outage or a refusal never passes for a missing file.

mod blob;
#[cfg_attr(not(feature = "buckets"), path = "no_buckets.rs")]
mod buckets;
pub mod drafts;
mod lookup;
mod reader;
mod scheme;
mod settings;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::ops::Deref;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

pub(crate) use blob::Blob;
use buckets::{Place, Version};
pub use buckets::{configure, has_given_up};
pub(crate) use lookup::Lookup;
pub(crate) use reader::FIRST_WINDOW;
pub use reader::Reader;
pub use settings::{Credentials, ENDPOINT, Provider, Settings, checked_endpoint};
use walkdir::{DirEntry, WalkDir};

/// One request uploads or downloads this much. S3 takes 10,000 parts, so a file may have 78 GiB.
pub(crate) const PART_BYTES: usize = 8 << 20;

/// Says what is at a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Anything that is not a folder counts as a file.
    File,
    /// In a bucket, a folder is a prefix with anything under it.
    Folder,
}

/// Holds a file that other libraries can open by its path, for as long as this value lives.
pub struct OnDisk {
    path: PathBuf,
    _temporary: File,
}

impl OnDisk {
    /// Creates an empty file in `TMPDIR`. It has no name there, so not even a kill leaves it behind.
    pub fn temporary() -> io::Result<Self> {
        let file = temporary_file()?;
        Ok(Self { path: format!("/proc/self/fd/{}", file.as_raw_fd()).into(), _temporary: file })
    }
}

impl Deref for OnDisk {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.path
    }
}

/// Tells whether the path is in a bucket.
pub fn is_remote(path: &Path) -> bool {
    scheme::provider_of(path).is_some()
}

/// Opens a regular file.
pub fn open(path: &Path) -> io::Result<Reader> {
    match Place::of(path)? {
        Some(place) => Reader::remote(place, 0..FIRST_WINDOW as u64),
        None => open_local(path).map(Reader::local),
    }
}

/// Returns a file's whole contents.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    match Place::of(path)? {
        Some(place) => download(&place, |bytes| contents.write_all(bytes))?,
        None => _ = open_local(path)?.read_to_end(&mut contents)?,
    }
    Ok(contents)
}

/// Opens the file itself if it is local, or else a temporary copy. The result is positioned at its
/// start.
pub fn fetch(path: &Path) -> io::Result<File> {
    let Some(place) = Place::of(path)? else { return open_local(path) };
    let mut copy = temporary_file()?;
    download(&place, |bytes| copy.write_all(bytes).map_err(no_temporary_file))?;
    copy.rewind().map(|()| copy)
}

/// Writes a file, and makes the folders on the way.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    write_with(path, |file| file.write_all(contents))
}

/// Writes a file with what `fill` gives, and makes the folders on the way. It appears whole or not at
/// all.
pub fn write_with(
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let Some(place) = Place::of(path)? else {
        let draft = drafts::Draft::of(path)?;
        return fill(&mut File::create(draft.path())?).and_then(|()| draft.finish());
    };
    place.write_with(fill)
}

/// Removes a file.
pub fn remove(path: &Path) -> io::Result<()> {
    Place::of(path)?.map_or_else(|| fs::remove_file(path), |place| place.remove())
}

/// Lists all files in and under a folder, sorted, without hidden ones. A file's path gives that file
/// alone.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    match Place::of(path)? {
        None => add_local_files(path, &mut found)?,
        Some(place) => {
            let names = Vec::from_iter(place.list(true)?.into_iter().map(|(name, _)| name));
            let is_shown = |name: &&String| !name.split('/').any(|part| part.starts_with('.'));
            found.extend(names.iter().filter(is_shown).map(|name| path.join(name)));
            match names.is_empty().then(|| place.kind()).transpose()? {
                Some(None) => return Err(io::Error::new(ErrorKind::NotFound, "no such folder")),
                Some(Some(Kind::File)) => found.push(path.to_owned()),
                _ => {}
            }
        }
    }
    found.sort();
    Ok(found)
}

/// Tells what is at a path, or returns `None` if nothing is there.
pub fn kind(path: &Path) -> io::Result<Option<Kind>> {
    if let Some(place) = Place::of(path)? {
        return place.kind();
    }
    match path.metadata() {
        Ok(found) => Ok(Some(if found.is_dir() { Kind::Folder } else { Kind::File })),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Tells whether there is a file or a folder.
pub fn exists(path: &Path) -> io::Result<bool> {
    Ok(kind(path)?.is_some())
}

fn open_local(path: &Path) -> io::Result<File> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(path)
}

/// Adds the files under a local path to `found`. It follows links, but not round a loop.
fn add_local_files(path: &Path, found: &mut Vec<PathBuf>) -> io::Result<()> {
    let is_hidden = |place: &Path| {
        place != path && place.file_name().is_some_and(|name| name.as_encoded_bytes()[0] == b'.')
    };
    let is_shown = |entry: &DirEntry| !is_hidden(entry.path());
    for entry in WalkDir::new(path).follow_links(true).into_iter().filter_entry(is_shown) {
        match entry {
            Ok(entry) if entry.file_type().is_dir() => {}
            Ok(entry) => found.push(entry.into_path()),
            Err(error)
                if error.loop_ancestor().is_some() || error.path().is_some_and(is_hidden) => {}
            Err(error) if error.depth() == 0 => {
                return Err(error.into_io_error().unwrap_or_else(|| ErrorKind::Other.into()));
            }
            // This one names the place under `path`.
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Downloads a file of up to one part in one request, and a larger one in several at once.
fn download(place: &Place, mut take: impl FnMut(&[u8]) -> io::Result<()>) -> io::Result<()> {
    let Some((start, version)) = place.read_first(0..PART_BYTES as u64)? else { return Ok(()) };
    take(&start)?;
    place.read_range(&version, start.len() as u64..version.size, |bytes| take(&bytes))
}

fn temporary_file() -> io::Result<File> {
    tempfile::tempfile().map_err(no_temporary_file)
}

/// Explains a failed temporary file. The error drops the cause's kind, which may be `NotFound`.
fn no_temporary_file(error: io::Error) -> io::Error {
    io::Error::other(format!(
        "cannot write a temporary file in {}: {error}. Make room there, or set TMPDIR",
        std::env::temp_dir().display()
    ))
}
