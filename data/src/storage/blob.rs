//! Reads any stretch of a file as if it were a whole file, without fetching the rest.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use super::{Place, Reader, open_local};

/// A blob is an open file, or a stretch of one. Clones share the file, and each has its own position.
#[derive(Clone)]
pub(crate) struct Blob {
    file: Arc<OpenFile>,
    bytes: Range<u64>,
    /// It counts from the start of `bytes`.
    position: u64,
}

struct OpenFile {
    store: Store,
    identity: String,
    bytes_read: AtomicU64,
}

enum Store {
    Local(File),
    /// The second field keeps the first failure, which a decoder would take for damage in the file.
    Remote(Mutex<Reader>, OnceLock<String>),
}

#[cfg_attr(not(feature = "video"), expect(dead_code))]
impl Blob {
    /// Opens these `bytes` of a file, or all. A bucket's first request fetches up to `ahead` of them.
    pub fn open(path: &Path, bytes: Option<Range<u64>>, ahead: usize) -> io::Result<Self> {
        let (store, length, modified) = match Place::of(path)? {
            Some(place) => {
                let Range { start, end } = bytes.clone().unwrap_or(0..u64::MAX);
                let mut reader = Reader::remote(place, start..end.min(start + ahead as u64))?;
                let length = reader.seek(SeekFrom::End(0))?;
                (Store::Remote(reader.into(), OnceLock::new()), length, None)
            }
            None => {
                let file = open_local(path)?;
                let facts = file.metadata()?;
                (Store::Local(file), facts.len(), facts.modified().ok())
            }
        };
        let bytes = bytes.unwrap_or(0..length);
        if bytes.end > length {
            return Err(io::Error::new(ErrorKind::UnexpectedEof, "the file is cut short"));
        }
        let identity = format!("{path:?} {bytes:?} {modified:?}");
        Ok(Self {
            file: OpenFile { store, identity, bytes_read: 0.into() }.into(),
            bytes,
            position: 0,
        })
    }

    /// Returns a text that is the same whenever these bytes of this file are opened.
    pub fn identity(&self) -> &str {
        &self.file.identity
    }

    /// Counts what this blob and its clones have read.
    pub fn bytes_read(&self) -> u64 {
        self.file.bytes_read.load(Ordering::Relaxed)
    }

    pub fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    /// Returns `length` bytes from `position` on, and does not move.
    pub fn bytes_at(&self, position: u64, length: usize) -> io::Result<Vec<u8>> {
        if position.saturating_add(length as u64) > self.len() {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        let mut bytes = vec![0; length];
        Self { position, ..self.clone() }.read_exact(&mut bytes).map(|()| bytes)
    }

    /// Returns why a request to the bucket has failed, if one has.
    pub fn outage(&self) -> Option<&str> {
        match &self.file.store {
            Store::Local(_) => None,
            Store::Remote(_, outage) => outage.get().map(String::as_str),
        }
    }
}

impl Read for Blob {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = self.len().saturating_sub(self.position).min(buffer.len() as u64);
        if wanted == 0 {
            return Ok(0);
        }
        let (buffer, at) = (&mut buffer[..wanted as usize], self.bytes.start + self.position);
        let count = match &self.file.store {
            Store::Local(file) => file.read_at(buffer, at)?,
            // Each further request would wait out the same outage again.
            Store::Remote(_, outage) if outage.get().is_some() => Err(ErrorKind::Other)?,
            Store::Remote(reader, outage) => {
                let mut reader = reader.lock().unwrap_or_else(PoisonError::into_inner);
                reader.seek(SeekFrom::Start(at))?;
                reader.read(buffer).inspect_err(|error| _ = outage.set(error.to_string()))?
            }
        };
        self.position += count as u64;
        self.file.bytes_read.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

impl Seek for Blob {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.position = super::reader::sought(to, self.position, self.len())?;
        Ok(self.position)
    }
}
