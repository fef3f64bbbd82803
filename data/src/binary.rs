//! Recognises binary files that are given in place of text, which no other encoding would mend.

use std::io::Read;
use std::path::Path;

use crate::storage;

const UNPACK: &str = "unpack it";
const EXPORT: &str = "export its contents";

/// Each entry has the offset of a kind's magic bytes, those bytes, its name, and how to get its text.
const KINDS: [(usize, &[u8], &str, &str); 12] = [
    (257, b"ustar\0", "a tar archive", UNPACK),
    (257, b"ustar  \0", "a tar archive", UNPACK),
    (0, b"\x1f\x8b", "a gzip file", UNPACK),
    (0, b"\x28\xb5\x2f\xfd", "a zstd file", UNPACK),
    (0, b"\xfd7zXZ\0", "an xz file", UNPACK),
    (4, b"1AY&SY", "a bzip2 file", UNPACK),
    (0, b"PK\x03\x04", "a zip archive or a workbook", "unpack it or export its sheet"),
    (0, b"\xd0\xcf\x11\xe0", "an Excel workbook or another Office file", EXPORT),
    (0, b"\x89HDF\r\n", "an HDF5 file", EXPORT),
    (0, b"PAR1\x15", "a Parquet file", EXPORT),
    (0, b"ARROW1\0", "an Arrow file", EXPORT),
    (0, b"SQLite format 3\0", "an SQLite database", EXPORT),
];

/// Returns an error message if the file is of a known binary kind. `wanted` says what to give instead.
pub(crate) fn refusal(path: &Path, wanted: &str) -> Option<String> {
    let mut head = Vec::new();
    storage::open(path).ok()?.take(512).read_to_end(&mut head).ok()?;
    let has = |at: usize, mark| head.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let (_, _, kind, way) = KINDS.into_iter().find(|&(at, mark, ..)| has(at, mark))?;
    Some(format!("this is {kind}, which Baton does not read; {way}, and give {wanted}"))
}
