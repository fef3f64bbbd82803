//! Reads CSV and its relatives, as spreadsheets and scripts save them.

use std::io::Read;
use std::path::Path;

use super::rows::{LineCounter, Rows, parser};
use super::{Accepted, Column, NOT_UTF8, Need, listed, names_column, trim};
use crate::{Error, Result};

const DELIMITERS: [u8; 4] = [b',', b'\t', b';', b'|'];
const QUOTED_CHARACTERS: usize = 80;

/// The header is the first line that names every wanted column. It also settles the delimiter.
struct Header<const N: usize> {
    byte: usize,
    delimiter: u8,
    /// The header has this many cells, without unnamed ones at the end.
    width: usize,
    /// These are the indices of the wanted columns.
    places: [Option<usize>; N],
}

/// Calls `visit` with each row's line and cells. The text is `head` and then `rest`.
pub(super) fn read<const N: usize>(
    path: &Path,
    head: &[u8],
    rest: impl Read,
    columns: &[Column; N],
    mut visit: impl FnMut(u64, [&str; N]) -> Accepted,
) -> Result<()> {
    let header = find_header(head, columns).map_err(|problem| Error::in_file(path, problem))?;
    let (title, from_header) = head.split_at(header.byte);
    let mut lines = LineCounter::FIRST;
    let mut rows = Rows::new(from_header.chain(rest), header.delimiter, lines.pass(title));
    let mut read_rows = || -> Accepted {
        while rows.advance()? {
            let row = rows.row();
            if row.iter().skip(header.width).any(|cell| !trim(cell).is_empty()) {
                return Err(format!(
                    "the row has more cells than the header's {}; put text that holds {:?} in \
                     quotes, with no space before them",
                    header.width,
                    char::from(header.delimiter)
                ));
            }
            let cells =
                header.places.map(|place| place.and_then(|place| row.get(place)).unwrap_or(""));
            // Tables that were joined end to end repeat their header.
            let mut required = cells.iter().zip(columns).filter(|(_, it)| it.is_required());
            let is_header = required.all(|(cell, column)| names_column(cell, column.name()));
            if !is_header && row.iter().any(|cell| !trim(cell).is_empty()) {
                visit(rows.line(), cells)?;
            }
        }
        Ok(())
    };
    read_rows().map_err(|problem| Error::at_line(path, rows.line(), problem))
}

fn find_header<const N: usize>(
    head: &[u8],
    columns: &[Column; N],
) -> std::result::Result<Header<N>, String> {
    let mut byte = 0;
    for line in head.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
        let text = String::from_utf8_lossy(line);
        for delimiter in DELIMITERS {
            let names: Vec<_> = split_line(&text, delimiter);
            let is_there = |column: &Column| names.iter().any(|name| column.goes_by(name));
            if !columns.iter().all(|column| !column.is_required() || is_there(column)) {
                continue;
            }
            let places = columns.each_ref().map(|it| it.places(names.iter().map(String::as_str)));
            if text.contains('\0') {
                return Err(NOT_UTF8.to_owned());
            }
            if let Some(twice) =
                (0..N).find(|&at| places[at].len() > 1 && columns[at].need != Need::Noticed)
            {
                return Err(format!(
                    "two columns are named `{}`; rename one",
                    columns[twice].name()
                ));
            }
            let width =
                names.iter().rposition(|name| !trim(name).is_empty()).map_or(0, |at| at + 1);
            let places = places.map(|places| places.first().copied());
            return Ok(Header { byte, delimiter, width, places });
        }
        byte += line.len();
    }
    Err(no_header(&String::from_utf8_lossy(head), columns))
}

fn split_line(line: &str, delimiter: u8) -> Vec<String> {
    // The parser is costly to set up, and most lines hold only one kind of delimiter.
    if !line.contains(char::from(delimiter)) {
        return vec![line.to_owned()];
    }
    let row = parser(delimiter, line.as_bytes()).into_records().flatten().next();
    row.iter().flatten().map(str::to_owned).collect()
}

fn no_header(head: &str, columns: &[Column]) -> String {
    let first_line = trim(head).lines().next().unwrap_or("");
    if head.contains('\0') {
        "this is not UTF-8 text; save the table as UTF-8 CSV".to_owned()
    } else if first_line.is_empty() {
        format!("the file is empty; it needs a header with {}, and rows", listed(columns))
    } else if first_line.starts_with('[') {
        format!("this looks like a JSON list; its entries must be objects with {}", listed(columns))
    } else {
        format!(
            "found no header with the columns {}, separated by commas, semicolons or tabs, \
             and no JSON object on the first line; the file starts with {:?}",
            listed(columns),
            first_line.chars().take(QUOTED_CHARACTERS).collect::<String>()
        )
    }
}
