//! Splits delimited text into rows, and knows each row's line and how it was written.

use std::io::{self, Read};

use csv::{ReaderBuilder, StringRecord};

use super::{MAX_ROW_BYTES, NOT_UTF8, row_too_long};

const RUNAWAY_QUOTE: &str = "a cell starts with a quote that does not close at its end, and \
    swallows what follows; put the cell in quotes, and double the quotes inside it";

pub(super) struct Rows<R> {
    parser: csv::Reader<Recorder<R>>,
    delimiter: char,
    row: StringRecord,
    /// The row that was read last begins on this line.
    line: u64,
    lines: LineCounter,
}

impl<R: Read> Rows<R> {
    /// Starts to read `text`, whose first line has the number `line`.
    pub fn new(text: R, delimiter: u8, line: u64) -> Self {
        let recorder = Recorder { text, bytes: Vec::new(), claimed: 0 };
        Self {
            parser: parser(delimiter, recorder),
            delimiter: delimiter.into(),
            row: StringRecord::new(),
            line,
            lines: LineCounter { line, after_return: false },
        }
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    pub fn row(&self) -> &StringRecord {
        &self.row
    }

    /// Moves to the next row. It returns false at the end.
    pub fn advance(&mut self) -> Result<bool, String> {
        let start = self.parser.position().byte();
        let result = self.parser.read_record(&mut self.row);
        let length = (self.parser.position().byte() - start) as usize;
        // The parser's own count is short after CRLF and empty lines, which it joins to the row.
        let written = self.parser.get_mut().claim(length);
        let breaks = written.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        let (breaks, written) = written.split_at(breaks);
        self.line = self.lines.pass(breaks);
        self.lines.pass(written);
        if written.len() > MAX_ROW_BYTES {
            return Err(format!("{}, or a quote in it never closes", row_too_long()));
        }
        match result {
            Ok(true) if written.contains(&b'"') => {
                let written = str::from_utf8(written).map_err(|_| NOT_UTF8)?;
                if let Some(cells) = keep_plain_quotes(written, &self.row, self.delimiter)? {
                    self.row = cells;
                }
                Ok(true)
            }
            Ok(is_row) => Ok(is_row),
            Err(error) if error.is_io_error() => Err(error.to_string()),
            Err(_) => Err(NOT_UTF8.to_owned()),
        }
    }
}

pub(super) fn parser<R: Read>(delimiter: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(text)
}

/// Restores a cell such as `"Wow" she said` as it was written, and refuses one whose quote has run
/// over a delimiter or a line. The parser forgives a stray opening quote: it drops it, and reads on
/// to the next quote, however far that is. The result is `None` if the row needs no change.
fn keep_plain_quotes(
    mut written: &str,
    row: &StringRecord,
    delimiter: char,
) -> Result<Option<StringRecord>, &'static str> {
    let ends_cell = [delimiter, '\r', '\n'];
    let mut restored = Vec::new();
    for (place, cell) in row.iter().enumerate() {
        let mut length = cell.len();
        if written.starts_with('"') {
            let quoted = quoted_length(written).ok_or(RUNAWAY_QUOTE)?;
            length = written[quoted..].find(ends_cell).map_or(written.len(), |tail| quoted + tail);
            if !written[quoted..length].trim().is_empty() {
                if cell.contains(ends_cell) {
                    return Err(RUNAWAY_QUOTE);
                }
                restored.push((place, &written[..length]));
            }
        }
        written = written.get(length + 1..).unwrap_or("");
    }
    Ok((!restored.is_empty()).then(|| {
        let mut cells: Vec<_> = row.iter().collect();
        restored.into_iter().for_each(|(place, cell)| cells[place] = cell);
        cells.into()
    }))
}

/// Returns the length from the opening quote that starts `text` to just past the closing one.
fn quoted_length(text: &str) -> Option<usize> {
    let mut length = 0;
    // A doubled quote reads as one quoted stretch that ends where the next begins.
    while text[length..].starts_with('"') {
        length += text[length + 1..].find('"')? + 2;
    }
    Some(length)
}

/// Counts lines, which end with LF, CRLF or CR.
pub(super) struct LineCounter {
    line: u64,
    after_return: bool,
}

impl LineCounter {
    pub const FIRST: Self = Self { line: 1, after_return: false };

    /// Counts these bytes, and returns the number of the line that follows them.
    pub fn pass(&mut self, bytes: &[u8]) -> u64 {
        for &byte in bytes {
            self.line += u64::from(byte == b'\r' || (byte == b'\n' && !self.after_return));
            self.after_return = byte == b'\r';
        }
        self.line
    }
}

/// Keeps what the parser has read until a row claims it, and cuts the text off if a row is too long.
struct Recorder<R> {
    text: R,
    bytes: Vec<u8>,
    claimed: usize,
}

impl<R> Recorder<R> {
    fn claim(&mut self, length: usize) -> &[u8] {
        self.claimed += length;
        &self.bytes[self.claimed - length..self.claimed]
    }
}

impl<R: Read> Read for Recorder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.bytes.drain(..std::mem::take(&mut self.claimed));
        if self.bytes.len() > 2 * MAX_ROW_BYTES {
            return Err(io::Error::other(row_too_long()));
        }
        let length = self.text.read(buffer)?;
        self.bytes.extend_from_slice(&buffer[..length]);
        Ok(length)
    }
}
