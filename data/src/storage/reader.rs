//! Reads a file that is local or in a bucket.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::Bytes;

use super::{PART_BYTES, Place, Version};

/// This much is fetched at first and after a seek. Reading straight on doubles it, up to a part.
pub(crate) const FIRST_WINDOW: usize = 256 << 10;

/// Reads an open file. A local one is not buffered; one in a bucket is fetched piece by piece.
pub struct Reader(Source);

enum Source {
    Local(File),
    Empty(io::Cursor<[u8; 0]>),
    Object(Box<Object>),
}

struct Object {
    place: Place,
    version: Version,
    position: u64,
    /// The window holds the bytes that were fetched last. They begin at `start`.
    window: Bytes,
    start: u64,
}

impl Reader {
    pub(super) fn local(file: File) -> Self {
        Self(Source::Local(file))
    }

    /// Opens an object by fetching its `first` bytes of interest.
    pub(super) fn remote(place: Place, first: Range<u64>) -> io::Result<Self> {
        let start = first.start;
        Ok(Self(match place.read_first(first)? {
            Some((window, version)) => {
                Source::Object(Box::new(Object { place, version, position: 0, window, start }))
            }
            None => Source::Empty(io::Cursor::new([])),
        }))
    }
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &mut self.0 {
            Source::Local(file) => file.read(buffer),
            Source::Empty(nothing) => nothing.read(buffer),
            Source::Object(object) => object.read(buffer),
        }
    }
}

impl Seek for Reader {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let object = match &mut self.0 {
            Source::Local(file) => return file.seek(to),
            Source::Empty(nothing) => return nothing.seek(to),
            Source::Object(object) => object,
        };
        object.position = sought(to, object.position, object.version.size)?;
        Ok(object.position)
    }
}

/// Returns where a seek from `position` leads in a file of that `length`.
pub(super) fn sought(to: SeekFrom, position: u64, length: u64) -> io::Result<u64> {
    let position = match to {
        SeekFrom::Start(position) => Some(position),
        SeekFrom::Current(step) => position.checked_add_signed(step),
        SeekFrom::End(step) => length.checked_add_signed(step),
    };
    Ok(position.filter(|&it| i64::try_from(it).is_ok()).ok_or(ErrorKind::InvalidInput)?)
}

impl Object {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.position >= self.version.size || buffer.is_empty() {
            return Ok(0);
        }
        let end = self.start + self.window.len() as u64;
        if !(self.start..end).contains(&self.position) {
            let ahead = if self.position == end { 2 * self.window.len() } else { 0 };
            let wanted = ahead.max(buffer.len()).clamp(FIRST_WINDOW, PART_BYTES) as u64;
            let range = self.position..self.version.size.min(self.position + wanted);
            self.place.read_range(&self.version, range, |bytes| {
                (self.window, self.start) = (bytes, self.position);
                Ok(())
            })?;
        }
        let count = (&self.window[(self.position - self.start) as usize..]).read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}
