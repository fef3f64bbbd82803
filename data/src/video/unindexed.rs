//! Hides the index of a fragmented MP4 file from FFmpeg 4.
//!
//! That version takes the time at which an index (a `sidx` box) says that a fragment is first shown for
//! the time at which it is first decoded. Where pictures are reordered and a fragment begins between
//! keyframes, its pictures get wrong times. Without an index it reads them from every fragment's header.

use std::io::{self, Read, Seek, SeekFrom};

use crate::storage::Blob;

/// Reads a file as if its `sidx` boxes were of an unknown type.
pub(super) struct Unindexed {
    file: Blob,
    /// The boxes are walked only as far as the file has been read. This is where the next one begins.
    next_box: Option<u64>,
    /// These are the places of the first letter of each `sidx` so far, in rising order.
    hidden: Vec<u64>,
}

impl Unindexed {
    pub fn new(file: Blob) -> Self {
        Self { file, next_box: Some(0), hidden: Vec::new() }
    }

    /// Notes the box at `start`, and returns where the next one begins.
    fn visit(&mut self, start: u64) -> Option<u64> {
        let header = self.file.bytes_at(start, 16).ok()?;
        if &header[4..8] == b"sidx" {
            self.hidden.push(start + 4);
        }
        let length = match u32::from_be_bytes(*header.first_chunk()?) {
            1 => u64::from_be_bytes(*header.last_chunk()?),
            length => length.into(),
        };
        start.checked_add(length).filter(|_| length >= 8)
    }
}

impl Read for Unindexed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.file.stream_position()?;
        let count = self.file.read(buffer)?;
        let end = start + count as u64;
        while let Some(next) = self.next_box.filter(|&next| next < end) {
            self.next_box = self.visit(next);
        }
        let from_start = &self.hidden[self.hidden.partition_point(|&place| place < start)..];
        for place in from_start.iter().take_while(|&&place| place < end) {
            buffer[(place - start) as usize] = b'_';
        }
        Ok(count)
    }
}

impl Seek for Unindexed {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.file.seek(to)
    }
}
