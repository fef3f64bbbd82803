//! The one reader of tables with named columns: CSV with any common delimiter, or JSON Lines.
//!
//! Rows stream through, so memory does not grow with the file. Cells stay text, so ids keep their
//! leading zeros.

mod delimited;
mod json_lines;

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{Error, Result};

pub(super) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8";

/// The header must lie within this many bytes of the start.
const HEAD_BYTES: u64 = 64 * 1024;

/// A visitor's answer to a row. A refusal ends the reading, and gains the file's name and the line.
type Accepted = std::result::Result<(), String>;

/// Calls `visit` with the trimmed cells of each row under `columns`, which are in lower case.
///
/// Returns the number of rows that were dropped because one of those cells was empty. A table
/// without one complete row is an error.
pub(super) fn read<const N: usize>(
    path: &Path,
    columns: [&str; N],
    mut visit: impl FnMut([&str; N]) -> Accepted,
) -> Result<usize> {
    let mut head = Vec::new();
    File::open(path)
        .and_then(|file| file.take(HEAD_BYTES).read_to_end(&mut head))
        .map_err(|error| Error::in_file(path, format!("cannot read the table: {error}")))?;

    let (mut complete, mut dropped) = (0_usize, 0);
    let sort_row = |cells: [&str; N]| {
        let cells = cells.map(trim);
        if cells.contains(&"") {
            dropped += 1;
            return Ok(());
        }
        complete += 1;
        visit(cells)
    };
    if trim(&String::from_utf8_lossy(&head)).starts_with('{') {
        json_lines::read(path, columns, sort_row)?;
    } else {
        delimited::read(path, &head, columns, sort_row)?;
    }
    if complete == 0 {
        return Err(Error::in_file(path, format!("no row has all of {}", listed(&columns))));
    }
    Ok(dropped)
}

/// Removes white space and byte-order marks from both ends.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

/// Whether a header cell or key names `column`: ` Page Dir` names `page_dir`.
fn names_column(name: &str, column: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    letters(name).eq(letters(column))
}

fn listed(columns: &[&str]) -> String {
    format!("`{}`", columns.join("`, `"))
}
