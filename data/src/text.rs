//! Reads plain text line by line, however an editor saved it.

use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::{Error, Result, binary, storage};

const MAX_LINE_BYTES: u64 = 1 << 20;

/// Reads a file line by line, and names the line at fault.
pub struct Lines {
    path: PathBuf,
    text: BufReader<Box<dyn Read + Send>>,
    line: Vec<u8>,
    place: Place,
}

/// A place is a point between two lines.
#[derive(Debug, Clone, Copy, Default)]
pub struct Place {
    /// This many lines come before the place.
    pub lines: u64,
    /// Those lines have this many bytes as UTF-8, without a byte-order mark.
    pub bytes: u64,
}

impl Lines {
    /// Reads UTF-8, or UTF-16 with a byte-order mark.
    pub fn open(path: &Path) -> Result<Self> {
        Self::at(path, Place::default(), 0)
    }

    /// Goes on from a place that an earlier reading gave, in which the text had `length` bytes.
    pub fn at(path: &Path, place: Place, length: u64) -> Result<Self> {
        let open = || -> io::Result<Box<dyn Read + Send>> {
            let mut file = storage::open(path)?;
            // If decoding changed nothing, a place in the text is one in the file.
            if place.bytes > 0 && file.seek(SeekFrom::End(0))? == length {
                file.seek(SeekFrom::Start(place.bytes))?;
                return Ok(Box::new(file));
            }
            file.rewind()?;
            let mut text = decoded(file);
            io::copy(&mut text.by_ref().take(place.bytes), &mut io::sink())?;
            Ok(text)
        };
        Ok(Self::new(path, open().map_err(|error| Error::in_file(path, error))?, place))
    }

    /// Reads a stream as [`Self::open`] does a file. Messages call it `name`.
    pub fn of_reader(name: &Path, reader: impl Read + Send + 'static) -> Self {
        Self::new(name, decoded(reader), Place::default())
    }

    fn new(path: &Path, text: Box<dyn Read + Send>, place: Place) -> Self {
        let text = BufReader::with_capacity(1 << 16, text);
        Self { path: path.to_owned(), text, line: Vec::new(), place }
    }

    /// Returns the place after the line that was read last, whose number is thus its `lines`.
    pub fn place(&self) -> Place {
        self.place
    }

    /// Returns the next line, without its line end. Other white space stays.
    pub fn next_line(&mut self) -> Result<Option<&str>> {
        self.line.clear();
        let read = self.text.by_ref().take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.line);
        let length = read.map_err(|error| Error::in_file(&self.path, error))? as u64;
        if length == 0 {
            return Ok(None);
        }
        self.place = Place { lines: self.place.lines + 1, bytes: self.place.bytes + length };
        let refuse = |problem: &str| match binary::refusal(&self.path, "plain text") {
            Some(of_its_kind) => Err(Error::in_file(&self.path, of_its_kind)),
            None => Err(Error::at_line(&self.path, self.place.lines, problem)),
        };
        if self.place.lines == 1 && self.line.trim_ascii().contains(&b'\r') {
            return refuse("its lines end in CR alone; save the file with LF or CRLF line ends");
        }
        if length > MAX_LINE_BYTES {
            return refuse("the line is over the limit of 1 MiB; put one sentence on each line");
        }
        match str::from_utf8(&self.line) {
            // Files that were joined keep their byte-order marks.
            Ok(line) if !line.contains('\0') => {
                Ok(Some(line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])))
            }
            _ => {
                refuse("this is not UTF-8 text; save the file as UTF-8, or move it out of the data")
            }
        }
    }
}

/// Gives the text as UTF-8 without a byte-order mark, even if that mark says UTF-16.
pub(crate) fn decoded(bytes: impl Read + Send + 'static) -> Box<dyn Read + Send> {
    Box::new(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rest(mut lines: Lines) -> Result<(Vec<String>, Vec<Place>)> {
        let (mut found, mut places) = (Vec::new(), Vec::new());
        while let Some(line) = lines.next_line()? {
            found.push(line.to_owned());
            places.push(lines.place());
        }
        Ok((found, places))
    }

    #[test]
    fn every_form_gives_the_same_lines_from_its_start_and_from_within() {
        let (clean, file) = ("caf\u{e9}\n\nb c\nd\n", tempfile::NamedTempFile::new().unwrap());
        let marked = format!("\u{feff}{}", clean.replace('\n', "\r\n"));
        let joined = marked.replace("b c", "\u{feff}b c");
        let utf16 = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for form in
            [clean.into(), clean.trim().into(), marked.clone().into_bytes(), utf16, joined.into()]
        {
            std::fs::write::<_, Vec<u8>>(&file, form).unwrap();
            let (lines, places) = rest(Lines::open(file.path()).unwrap()).unwrap();
            assert_eq!(lines, ["caf\u{e9}", "", "b c", "d"]);
            let later = Lines::at(file.path(), places[1], places[3].bytes).unwrap();
            assert_eq!(rest(later).unwrap().0, ["b c", "d"]);
        }
    }

    #[test]
    fn what_is_no_text_is_refused_at_its_line() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let cases: [(&[u8], _); 6] = [
            (b"\x89HDF\r\n\x1a\n", "this is an HDF5 file"),
            (b"\x1f\x8b\x08\r\0\n", "this is a gzip file, which Baton does not read; unpack it"),
            (b"a\ncaf\xe9\n", "line 2: this is not UTF-8"),
            (b"a\0b\0", "line 1: this is not UTF-8"),
            (b"a\rb\r\n", "CR alone"),
            (&[b'a'; 2 << 20], "1 MiB"),
        ];
        for (bytes, cause) in cases {
            std::fs::write(&file, bytes).unwrap();
            let error = rest(Lines::open(file.path()).unwrap()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
