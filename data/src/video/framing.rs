//! Reads the lengths that a file states for its own parts.
//!
//! FFmpeg takes the early end of most files for the end of their video, and says nothing.

use std::io::{self, BufReader, ErrorKind, Read};

use super::form::Form;
use super::memo::Memo;
use crate::storage::Blob;

/// The orientation is among the first entries of an EXIF block.
const EXIF_BYTES: u64 = 64 << 10;
const TRANSPORT_PACKET: u64 = 188;
/// An MP4 file's index has 65,535 entries at most, which fit in this many bytes.
const INDEX_BYTES: u64 = 1 << 20;
/// A walk through this many fragments is worth remembering.
const MANY_FRAGMENTS: usize = 16;

/// These MP4 files have many fragments, and were found to be whole.
static WHOLE: Memo = Memo::new();

#[derive(Default)]
pub(super) struct Framing {
    pub form: Form,
    pub is_cut_short: bool,
    /// It is set for an MP4 file whose header does not list all of its packets.
    pub is_fragmented: bool,
    /// This is the start of a PNG or WebP file's EXIF block. FFmpeg reads that of a JPEG file itself.
    pub exif: Option<Vec<u8>>,
}

impl Framing {
    /// Walks through `file`, which must be at its start.
    pub fn of(file: Blob) -> io::Result<Self> {
        let left = file.len();
        let mut walk = Walk { file: BufReader::new(file), left, found: Self::default() };
        match walk.any_format() {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                walk.found.is_cut_short = true;
            }
            result => result?,
        }
        Ok(walk.found)
    }
}

/// Steps through a file's parts. A step past the end fails with `UnexpectedEof`.
struct Walk {
    file: BufReader<Blob>,
    left: u64,
    found: Framing,
}

impl Walk {
    fn any_format(&mut self) -> io::Result<()> {
        let head = self.peek(4 * TRANSPORT_PACKET)?;
        self.found.form = Form::of(&head);
        let starts_packet =
            |packet: u64| head.get((packet * TRANSPORT_PACKET) as usize) == Some(&0x47);
        match &head[..] {
            [_, _, _, _, b'f', b't', b'y', b'p', ..] => self.mp4(),
            [_, _, _, _, b'm', b'o', b'o', b'v', ..] => self.mp4(),
            [0x1a, 0x45, 0xdf, 0xa3, ..] => self.matroska(),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'A', b'V', b'I', ..] => self.avi(),
            [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'E', b'B', b'P', ..] => self.webp(),
            [0x89, b'P', b'N', b'G', ..] => self.png(),
            [b'G', b'I', b'F', b'8', ..] => self.gif(),
            [0xff, 0xd8, 0xff, ..] => self.jpeg(),
            _ if (0..4).all(starts_packet) => {
                self.skip(self.left.next_multiple_of(TRANSPORT_PACKET))
            }
            _ => Ok(()),
        }
    }

    /// Hours of video may have thousands of fragments. It steps over those that an index lists at once,
    /// and visits the others only the first time.
    fn mp4(&mut self) -> io::Result<()> {
        let mut fragments = 0;
        while self.left >= 8 {
            let (length, kind) = (u32::from_be_bytes(self.bytes()?), self.bytes()?);
            let contents = match length {
                1 => u64::from_be_bytes(self.bytes()?).checked_sub(16),
                _ => u64::from(length).checked_sub(8),
            };
            if [b"moof", b"sidx"].contains(&&kind) {
                (self.found.is_fragmented, fragments) = (true, fragments + 1);
                if fragments == 1 && WHOLE.get(self.file.get_ref()) == Some(true) {
                    break;
                }
            }
            // Some cameras append data of their own that is not in boxes.
            let is_needed = [b"moov", b"moof", b"mdat"].contains(&&kind)
                || &kind == b"meta" && self.found.form == Form::Heif;
            match contents {
                Some(contents) if &kind == b"sidx" && contents <= self.left.min(INDEX_BYTES) => {
                    // If the file is shorter than its index says, the fragments tell where it was cut.
                    let listed = listed_bytes(&self.peek(contents)?);
                    self.skip(contents)?;
                    self.skip(listed.filter(|&bytes| bytes <= self.left).unwrap_or(0))?;
                }
                Some(contents) if is_needed || contents <= self.left => self.skip(contents)?,
                _ => break,
            }
        }
        if fragments >= MANY_FRAGMENTS {
            WHOLE.set(self.file.get_ref(), true);
        }
        Ok(())
    }

    /// Skips a header and a segment. A live recording does not state the segment's length.
    fn matroska(&mut self) -> io::Result<()> {
        for _ in 0..2 {
            let [.., first] = self.bytes::<5>()?;
            let more_bytes = first.leading_zeros().min(7);
            let mut length = u64::from(first & (0x7f >> more_bytes));
            for _ in 0..more_bytes {
                length = length << 8 | u64::from(self.bytes::<1>()?[0]);
            }
            if length.count_ones() == 7 * (more_bytes + 1) {
                break;
            }
            self.skip(length)?;
        }
        Ok(())
    }

    /// Skips the RIFF parts, of which a large file has several. A file that was written to a pipe
    /// states no length.
    fn avi(&mut self) -> io::Result<()> {
        while self.left >= 8 && &self.bytes()? == b"RIFF" {
            match u32::from_le_bytes(self.bytes()?) {
                0 | u32::MAX => break,
                length => self.skip(length.into())?,
            }
        }
        Ok(())
    }

    fn webp(&mut self) -> io::Result<()> {
        self.skip(4)?;
        let length = u32::from_le_bytes(self.bytes()?);
        let beyond = self.left.checked_sub(length.into()).ok_or(ErrorKind::UnexpectedEof)?;
        self.skip(4)?;
        while self.left >= beyond + 8 {
            let (kind, length) = (self.bytes()?, u64::from(u32::from_le_bytes(self.bytes()?)));
            if &kind == b"EXIF" {
                self.found.exif = Some(self.peek(length.min(EXIF_BYTES))?);
            }
            self.skip(length.next_multiple_of(2).min(self.left))?;
        }
        Ok(())
    }

    fn png(&mut self) -> io::Result<()> {
        self.skip(8)?;
        loop {
            let (length, kind) = (u64::from(u32::from_be_bytes(self.bytes()?)), self.bytes()?);
            match &kind {
                b"IEND" => return Ok(()),
                b"eXIf" => self.found.exif = Some(self.peek(length.min(EXIF_BYTES))?),
                _ => {}
            }
            // A checksum follows each chunk.
            self.skip(length + 4)?;
        }
    }

    /// Walks only up to the frame's header. FFmpeg silently skips a header that it does not know.
    fn jpeg(&mut self) -> io::Result<()> {
        self.skip(2)?;
        while let [0xff, marker, high, low] = self.bytes()? {
            match marker {
                0xc9..=0xcb => self.found.form = Form::Unsupported("a JPEG with arithmetic coding"),
                // These are tables, comments and the notes of applications.
                0xc4 | 0xcc | 0xdb | 0xdd | 0xe0..=0xef | 0xfe => {}
                _ => break,
            }
            self.skip(u16::from_be_bytes([high, low]).saturating_sub(2).into())?;
        }
        Ok(())
    }

    /// Walks through the blocks. Some writers leave out the byte that marks the end, so a whole block
    /// may be last.
    fn gif(&mut self) -> io::Result<()> {
        let palette = |flags: u8| if flags & 0x80 == 0 { 0 } else { 6 << (flags & 7) };
        let [.., flags, _, _] = self.bytes::<13>()?;
        self.skip(palette(flags))?;
        while self.left > 0 {
            match self.bytes()? {
                // An extension begins with its label.
                [b'!'] => self.skip(1)?,
                // A picture begins with its place, its palette, and the size of its codes.
                [b','] => {
                    let [.., flags] = self.bytes::<9>()?;
                    self.skip(palette(flags) + 1)?;
                }
                _ => break,
            }
            while let [length @ 1..=u8::MAX] = self.bytes()? {
                self.skip(length.into())?;
            }
        }
        Ok(())
    }

    fn bytes<const N: usize>(&mut self) -> io::Result<[u8; N]> {
        self.left = self.left.checked_sub(N as u64).ok_or(ErrorKind::UnexpectedEof)?;
        let mut bytes = [0; N];
        self.file.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    fn skip(&mut self, count: u64) -> io::Result<()> {
        self.left = self.left.checked_sub(count).ok_or(ErrorKind::UnexpectedEof)?;
        self.file.seek_relative(count as i64)
    }

    /// Returns the next bytes, up to `count`, without moving on.
    fn peek(&mut self, count: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(count).read_to_end(&mut bytes)?;
        self.file.seek_relative(-(bytes.len() as i64))?;
        Ok(bytes)
    }
}

/// Returns how far the fragments that a `sidx` box with these contents lists reach beyond it.
fn listed_bytes(index: &[u8]) -> Option<u64> {
    let number = |bytes: &[u8]| bytes.iter().fold(0, |high, &low| high << 8 | u64::from(low));
    // The version sets the width of the first fragment's time, and of the gap before that fragment.
    let width = if *index.first()? == 0 { 4 } else { 8 };
    let (gap, rest) = index.get(12 + width..)?.split_at_checked(width)?;
    let entries = rest.get(4..)?.chunks_exact(12).take(number(&rest[2..4]) as usize);
    number(gap).checked_add(entries.map(|entry| number(&entry[..4]) & 0x7fff_ffff).sum())
}
