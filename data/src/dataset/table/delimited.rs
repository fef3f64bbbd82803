//! CSV and its relatives, as spreadsheets and scripts save them.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use csv::{ReaderBuilder, StringRecord};

use super::{Accepted, NOT_UTF8, listed, names_column, trim};
use crate::{Error, Result};

const DELIMITERS: [u8; 4] = [b',', b'\t', b';', b'|'];
const QUOTED_CHARACTERS: usize = 80;

/// The first line that names every wanted column. It also settles the delimiter.
struct Header<const N: usize> {
    byte: u64,
    delimiter: u8,
    /// The number of cells, without unnamed ones at the end.
    width: usize,
    /// Where each wanted column is.
    places: [usize; N],
}

pub(super) fn read<const N: usize>(
    path: &Path,
    head: &[u8],
    columns: [&str; N],
    mut visit: impl FnMut([&str; N]) -> Accepted,
) -> Result<()> {
    let header = find_header(head, columns).map_err(|problem| Error::in_file(path, problem))?;
    let unreadable = |error: io::Error| Error::in_file(path, error);
    let mut reader = parser(header.delimiter, open_at(path, header.byte).map_err(unreadable)?);
    let mut row = StringRecord::new();
    loop {
        let start = reader.position().byte();
        let result = reader.read_record(&mut row);
        let bytes = header.byte + start..header.byte + reader.position().byte();
        let fault = |problem: &str| {
            let line = line_of_row(path, header.byte + start).map_err(unreadable)?;
            Err(Error::at_line(path, line, problem))
        };
        match result {
            Ok(true) => {}
            Ok(false) => return Ok(()),
            Err(error) if error.is_io_error() => return fault(&error.to_string()),
            Err(_) => return fault(NOT_UTF8),
        }
        if has_line_break(row.as_slice())
            && !breaks_are_quoted(path, bytes, &row).map_err(unreadable)?
        {
            return fault(
                "a cell starts with a quote that does not close at its end, and swallows the rows \
                 below; put the cell in quotes, and double the quotes inside it",
            );
        }
        if row.iter().skip(header.width).any(|cell| !trim(cell).is_empty()) {
            return fault(&format!(
                "the row has more cells than the header's {}; put text that holds {:?} in quotes",
                header.width,
                char::from(header.delimiter)
            ));
        }
        let cells = header.places.map(|place| row.get(place).unwrap_or(""));
        // Tables that were joined end to end repeat their header.
        let is_header = cells.iter().zip(columns).all(|(cell, column)| names_column(cell, column));
        if !is_header && row.iter().any(|cell| !trim(cell).is_empty()) {
            visit(cells).or_else(|problem| fault(&problem))?;
        }
    }
}

fn parser<R: Read>(delimiter: u8, source: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(delimiter).has_headers(false).flexible(true).from_reader(source)
}

fn open_at(path: &Path, byte: u64) -> io::Result<File> {
    let mut file = File::open(path)?;
    file.seek(SeekFrom::Start(byte))?;
    Ok(file)
}

/// The parser's own count is short after CRLF and empty lines, which it takes as part of the row.
fn line_of_row(path: &Path, row_start: u64) -> io::Result<u64> {
    let (mut line, mut previous) = (1, 0);
    for (at, byte) in (0..).zip(BufReader::new(File::open(path)?).bytes()) {
        let byte = byte?;
        match byte {
            b'\n' if previous == b'\r' => {}
            b'\n' | b'\r' => line += 1,
            _ if at >= row_start => break,
            _ => {}
        }
        previous = byte;
    }
    Ok(line)
}

fn find_header<const N: usize>(
    head: &[u8],
    columns: [&str; N],
) -> std::result::Result<Header<N>, String> {
    let mut byte = 0;
    for line in head.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
        let text = String::from_utf8_lossy(line);
        for delimiter in DELIMITERS {
            let names: Vec<_> = split_line(&text, delimiter);
            let places = columns.map(|column| {
                let named = |place: &usize| names_column(&names[*place], column);
                (0..names.len()).filter(named).collect::<Vec<_>>()
            });
            if places.iter().any(Vec::is_empty) {
                continue;
            }
            if text.contains('\0') {
                return Err(NOT_UTF8.to_owned());
            }
            if let Some(twice) = places.iter().position(|places| places.len() > 1) {
                return Err(format!("two columns are named `{}`; rename one", columns[twice]));
            }
            let width =
                names.iter().rposition(|name| !trim(name).is_empty()).map_or(0, |at| at + 1);
            let places = places.map(|places| places[0]);
            return Ok(Header { byte, delimiter, width, places });
        }
        byte += line.len() as u64;
    }
    Err(no_header(&String::from_utf8_lossy(head), &columns))
}

fn split_line(line: &str, delimiter: u8) -> Vec<String> {
    // The parser is costly to set up, and most lines hold only one kind of delimiter.
    if !line.contains(char::from(delimiter)) {
        return vec![line.to_owned()];
    }
    let row = parser(delimiter, line.as_bytes()).into_records().flatten().next();
    row.iter().flatten().map(str::to_owned).collect()
}

fn no_header(head: &str, columns: &[&str]) -> String {
    let first_line = trim(head).lines().next().unwrap_or("");
    if head.contains('\0') {
        "this is not UTF-8 text; save the table as UTF-8 CSV".to_owned()
    } else if first_line.is_empty() {
        format!("the file is empty; it needs a header with {}, and rows", listed(columns))
    } else if first_line.starts_with('[') {
        "this looks like a JSON list; write one object a line, without the brackets".to_owned()
    } else {
        format!(
            "found no header with the columns {}, separated by commas, semicolons or tabs, \
             and no JSON object on the first line; the file starts with {:?}",
            listed(columns),
            first_line.chars().take(QUOTED_CHARACTERS).collect::<String>()
        )
    }
}

fn has_line_break(text: &str) -> bool {
    text.contains('\n') || text.contains('\r')
}

/// The parser forgives a stray opening quote by reading on to the next quote, however far that is.
/// A cell that really has several lines stands in the file exactly as a writer would quote it.
fn breaks_are_quoted(path: &Path, bytes: Range<u64>, row: &StringRecord) -> io::Result<bool> {
    let written = io::read_to_string(open_at(path, bytes.start)?.take(bytes.end - bytes.start))?;
    let mut long_cells = row.iter().filter(|cell| has_line_break(cell));
    Ok(long_cells.all(|cell| written.contains(&format!("\"{}\"", cell.replace('"', "\"\"")))))
}
