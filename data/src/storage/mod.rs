//! Files by their paths, wherever they are kept. Every dataset is read through these functions.

use std::fs::{self, File};
use std::io;
use std::ops::Deref;
use std::path::{Path, PathBuf};

/// An open file: `Read + Seek + Send`, and not buffered.
pub type Reader = File;

/// A file that other libraries can open by its path, for as long as this value lives.
pub struct OnDisk(PathBuf);

impl Deref for OnDisk {
    type Target = Path;

    fn deref(&self) -> &Path {
        &self.0
    }
}

/// Opens a regular file.
pub fn open(path: &Path) -> io::Result<Reader> {
    // Opening a named pipe would wait for a writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    File::open(path)
}

/// A file's whole contents.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut contents = Vec::new();
    io::Read::read_to_end(&mut open(path)?, &mut contents).map(|_| contents)
}

/// Writes a file, and makes the folders on the way.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::write(path, contents))
}

/// All files in and under a folder, sorted, without hidden ones. A file gives itself.
pub fn files(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.metadata()?.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut found = Vec::new();
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        if !entry.file_name().as_encoded_bytes().starts_with(b".") {
            found.extend(files(&entry.path())?);
        }
    }
    found.sort();
    Ok(found)
}

/// Whether there is a file or a folder.
pub fn exists(path: &Path) -> io::Result<bool> {
    path.try_exists()
}

/// The file itself, if it is local.
pub fn on_disk(path: &Path) -> io::Result<OnDisk> {
    Ok(OnDisk(path.to_owned()))
}
