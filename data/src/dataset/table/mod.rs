//! Reads every table with named columns: CSV with any common delimiter, JSON Lines, or a JSON list of
//! objects.
//!
//! Rows stream through, so memory does not grow with the file. Cells stay text, so ids keep their
//! leading zeros.

mod column;
mod delimited;
mod json_lines;
mod json_list;
mod rows;

use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

pub(super) use column::{Column, Need, names_column};

use super::DroppedRow;
use crate::{Error, Result, binary, storage};

pub(super) const NOT_UTF8: &str = "the text is not UTF-8; save the file as UTF-8";

/// The header must lie within this many bytes of the start.
const HEAD_BYTES: u64 = 64 << 10;
const MAX_ROW_BYTES: usize = 1 << 20;
/// This limits a cell that is used, such as a caption.
pub(super) const MAX_CELL_BYTES: usize = 64 << 10;

/// A visitor answers each row with this. A refusal ends the reading, and gains the file's name and line.
type Accepted = std::result::Result<(), String>;

/// Calls `visit` with the trimmed cells of each row under `columns`.
///
/// Returns the rows that were dropped because one of those cells was empty. A table
/// without one complete row is an error.
pub(super) fn read<const N: usize>(
    path: &Path,
    columns: [&str; N],
    mut visit: impl FnMut([&str; N]) -> Accepted,
) -> Result<Vec<DroppedRow>> {
    let columns =
        columns.each_ref().map(|name| Column::new(std::slice::from_ref(name), Need::Required));
    read_columns(path, &columns, |_, cells| visit(cells))
}

/// Works as [`read`] does, with columns that go by several names or may be absent. `visit` also gets
/// the row's line.
pub(super) fn read_columns<const N: usize>(
    path: &Path,
    columns: &[Column; N],
    mut visit: impl FnMut(u64, [&str; N]) -> Accepted,
) -> Result<Vec<DroppedRow>> {
    let (head, rest) = open(path)
        .map_err(|error| Error::in_file(path, format!("cannot read the table: {error}")))?;
    // An archive may hold a table as it is, which would be read with whatever follows it.
    if (head.contains(&0) || head.utf8_chunks().nth(1).is_some())
        && let Some(refusal) = binary::refusal(path, "a CSV or JSON table")
    {
        return Err(Error::in_file(path, refusal));
    }
    let (mut complete, mut dropped) = (0_usize, Vec::new());
    let table = Arc::<Path>::from(path);
    let mut reasons = [const { None }; N];
    let sort_row = |line, cells: [&str; N]| {
        let cells = cells.map(trim);
        if let Some(empty) = (0..N).find(|&at| cells[at].is_empty() && columns[at].is_required()) {
            let reason = || Arc::<str>::from(format!("`{}` is empty", columns[empty].name()));
            let (table, reason) =
                (Arc::clone(&table), reasons[empty].get_or_insert_with(reason).clone());
            dropped.push(DroppedRow { table, line: Some(line), reason, is_fault: false });
            return Ok(());
        }
        if let Some(long) = cells.iter().position(|cell| cell.len() > MAX_CELL_BYTES) {
            let (column, limit) = (columns[long].name(), MAX_CELL_BYTES >> 10);
            return Err(format!("`{column}` is over the limit of {limit} KiB; shorten it"));
        }
        complete += 1;
        visit(line, cells)
    };
    let start = String::from_utf8_lossy(&head);
    if trim(&start).starts_with('{') {
        json_lines::read(path, head.chain(rest), columns, sort_row)?;
    } else if json_list::is_start(&start) {
        json_list::read(path, head.chain(rest), columns, sort_row)?;
    } else {
        delimited::read(path, &head, rest, columns, sort_row)?;
    }
    if complete == 0 {
        let fix = "Give those names to the columns or keys";
        return Err(Error::in_file(path, format!("no row has all of {}. {fix}", listed(columns))));
    }
    Ok(dropped)
}

/// Tells whether a file begins as a JSON list of objects.
pub fn is_json_list(path: &Path) -> bool {
    open(path).is_ok_and(|(head, _)| json_list::is_start(&String::from_utf8_lossy(&head)))
}

/// Returns the first bytes of a text and the rest.
fn open(path: &Path) -> io::Result<(Vec<u8>, impl Read)> {
    let mut text = crate::text::decoded(storage::open(path)?);
    let mut head = Vec::new();
    text.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    Ok((head, text))
}

fn row_too_long() -> String {
    format!("the row is over the limit of {} MiB", MAX_ROW_BYTES >> 20)
}

/// Removes white space and byte-order marks from both ends.
pub(super) fn trim(text: &str) -> &str {
    text.trim_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}')
}

fn listed(columns: &[Column]) -> String {
    let required = columns.iter().filter(|column| column.is_required());
    Vec::from_iter(required.map(Column::to_string)).join(", ")
}
