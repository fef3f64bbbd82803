//! Reads the tags of an EXIF block or of a TIFF file, which have the same layout.

use super::picture::Orientation;

const ORIENTATION_TAG: u16 = 0x112;
const ENTRY_BYTES: usize = 12;

/// Returns the block's orientation, or `None` if it states none or is damaged.
pub(super) fn orientation(exif: &[u8]) -> Option<Orientation> {
    // Some writers keep the prefix that the block has in a JPEG file.
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    Orientation::of_exif(Directory::first(tiff)?.value(ORIENTATION_TAG)?)
}

/// Holds the tags of one picture.
pub(super) struct Directory<'a> {
    tiff: &'a [u8],
    /// Each entry has a tag, a type, a count, and the values or their offset.
    entries: &'a [[u8; ENTRY_BYTES]],
}

impl<'a> Directory<'a> {
    /// Returns the first directory, or `None` if it goes past the end.
    pub fn first(tiff: &'a [u8]) -> Option<Self> {
        let empty = Self { tiff, entries: &[] };
        let (count, rest) = tiff.get(empty.number(tiff.get(4..8)?)..)?.split_at_checked(2)?;
        Some(Self { tiff, entries: rest.as_chunks().0.get(..empty.number(count))? })
    }

    pub fn entry(&self, tag: u16) -> Option<&'a [u8; ENTRY_BYTES]> {
        self.entries.iter().find(|entry| self.number(&entry[..2]) == usize::from(tag))
    }

    /// Returns a tag's values, or `None` if it is absent, holds no whole numbers, or goes past the end.
    pub fn values(&self, tag: u16) -> Option<impl Iterator<Item = usize>> {
        let entry = self.entry(tag)?;
        let width = match self.number(&entry[2..4]) {
            1 => 1,
            3 => 2,
            4 => 4,
            _ => return None,
        };
        let length = width * self.number(&entry[4..8]);
        let bytes =
            if length <= 4 { &entry[8..] } else { self.tiff.get(self.number(&entry[8..])..)? };
        Some(bytes.get(..length)?.chunks(width).map(|value| self.number(value)))
    }

    pub fn value(&self, tag: u16) -> Option<usize> {
        self.values(tag)?.next()
    }

    /// Puts a number's little-endian bytes into this file's byte order.
    pub fn in_order<const N: usize>(&self, mut bytes: [u8; N]) -> [u8; N] {
        if !self.is_little_endian() {
            bytes.reverse();
        }
        bytes
    }

    fn number(&self, bytes: &[u8]) -> usize {
        let append = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
        let bytes = bytes.iter();
        if self.is_little_endian() { bytes.rfold(0, append) } else { bytes.fold(0, append) }
    }

    fn is_little_endian(&self) -> bool {
        self.tiff.starts_with(b"II")
    }
}
