//! Finds the orientation in an EXIF block.

use super::picture::Orientation;

const ORIENTATION_TAG: usize = 0x112;
const ENTRY_BYTES: usize = 12;

/// `None` when the block states none, or is damaged.
pub(super) fn orientation(exif: &[u8]) -> Option<Orientation> {
    // Some writers keep the prefix that the block has in a JPEG file.
    let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
    let number = |at: usize, length: usize| {
        let bytes = tiff.get(at..at + length)?.iter();
        let append = |number: usize, &byte: &u8| number << 8 | usize::from(byte);
        Some(if tiff.starts_with(b"II") { bytes.rfold(0, append) } else { bytes.fold(0, append) })
    };
    let directory = number(4, 4)?;
    let mut entries = (0..number(directory, 2)?).map(|entry| directory + 2 + ENTRY_BYTES * entry);
    let entry = entries.find(|&entry| number(entry, 2) == Some(ORIENTATION_TAG))?;
    Orientation::of_exif(number(entry + 8, 2)?)
}
