//! One JSON object a line.

use std::borrow::Cow;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind};
use std::path::Path;

use serde_json::{Map, Value};

use super::{Accepted, NOT_UTF8, names_column, trim};
use crate::{Error, Result};

pub(super) fn read<const N: usize>(
    path: &Path,
    columns: [&str; N],
    mut visit: impl FnMut([&str; N]) -> Accepted,
) -> Result<()> {
    let file = File::open(path).map_err(|error| Error::in_file(path, error))?;
    for (number, line) in (1..).zip(BufReader::new(file).lines()) {
        let fault = |problem: String| Error::at_line(path, number, problem);
        let line = line.map_err(|error| match error.kind() {
            ErrorKind::InvalidData => fault(NOT_UTF8.to_owned()),
            _ => fault(error.to_string()),
        })?;
        if trim(&line).is_empty() {
            continue;
        }
        let object: Map<String, Value> = serde_json::from_str(trim(&line)).map_err(|error| {
            fault(format!(
                "invalid JSON at column {}; write one whole object a line",
                error.column()
            ))
        })?;
        let mut cells = [const { Cow::Borrowed("") }; N];
        for (cell, column) in cells.iter_mut().zip(columns) {
            match object.iter().find(|(key, _)| names_column(key, column)) {
                Some((_, Value::String(text))) => *cell = Cow::Borrowed(text),
                Some((_, Value::Number(number))) => *cell = Cow::Owned(number.to_string()),
                Some((_, Value::Null)) | None => {}
                Some((key, _)) => {
                    return Err(fault(format!("`{key}` is not a string; write one a line")));
                }
            }
        }
        visit(cells.each_ref().map(|cell| cell.as_ref())).map_err(fault)?;
    }
    Ok(())
}
