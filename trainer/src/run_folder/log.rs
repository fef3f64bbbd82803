//! Keeps a file that grows by whole records. A resume can cut back one that is made of lines.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_data::storage;

use crate::error::OrBadInput;
use crate::files::cannot_write;

/// A log is one such file. For a run in a bucket it is a temporary file, which goes up with each
/// checkpoint.
pub struct Log {
    path: PathBuf,
    pub file: File,
    /// The whole lines end at this byte.
    length: Cell<u64>,
    /// Lines stay here until the disk has taken them, so no checkpoint is ever ahead of its log.
    unwritten: RefCell<Vec<u8>>,
}

/// A process that was forked meanwhile, such as a loader's worker, would keep the file's lock.
impl Drop for Log {
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl Log {
    /// Creates the file if need be. Call [`Self::cut`] before adding to it.
    pub fn open(path: PathBuf) -> Result<Self> {
        let opened = match storage::is_remote(&path).then(|| storage::fetch(&path)) {
            None => File::options().create(true).truncate(false).read(true).write(true).open(&path),
            Some(Err(error)) if error.kind() == ErrorKind::NotFound => tempfile::tempfile(),
            Some(fetched) => fetched,
        };
        let file = opened.with_context(|| cannot_write(&path)).or_bad_input()?;
        Ok(Self { path, file, length: Cell::new(0), unwritten: RefCell::default() })
    }

    pub fn has_lines(&self) -> bool {
        self.file.metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Keeps the whole lines within the first `bytes`.
    pub fn cut(&self, bytes: u64) -> Result<()> {
        let cut = || {
            let (mut length, mut last) = (bytes.min(self.file.metadata()?.len()), [0]);
            while length > 0 {
                self.file.read_exact_at(&mut last, length - 1)?;
                if last == *b"\n" {
                    break;
                }
                length -= 1;
            }
            self.length.set(length);
            self.file.set_len(length)
        };
        cut().with_context(|| cannot_write(&self.path))
    }

    pub fn add(&self, record: &[u8]) {
        self.unwritten.borrow_mut().extend(record);
    }

    /// Returns the lines that the file has now.
    pub fn written(&self) -> io::Result<Written> {
        let (file, length) = (self.file.try_clone()?, self.file.metadata()?.len());
        Ok(Written { path: self.path.clone(), file, length })
    }

    /// Writes the records that were added, and returns the file's length.
    pub fn flush(&self) -> Result<u64> {
        let (mut lines, length) = (self.unwritten.borrow_mut(), self.length.get());
        let written = self.file.write_all_at(&lines, length);
        // A full disk may have taken half a line.
        let written = written.inspect_err(|_| drop(self.file.set_len(length)));
        written.with_context(|| cannot_write(&self.path))?;
        self.length.set(length + lines.len() as u64);
        lines.clear();
        Ok(self.length.get())
    }
}

/// Holds the start of a log, which another thread may keep safe while the log grows.
pub struct Written {
    pub path: PathBuf,
    pub file: File,
    length: u64,
}

impl Written {
    pub fn copy_to(&self, copy: &mut dyn Write) -> io::Result<()> {
        let mut buffer = vec![0; 1 << 16];
        for start in (0..self.length).step_by(buffer.len()) {
            let count = buffer.len().min((self.length - start) as usize);
            self.file.read_exact_at(&mut buffer[..count], start)?;
            copy.write_all(&buffer[..count])?;
        }
        Ok(())
    }
}
