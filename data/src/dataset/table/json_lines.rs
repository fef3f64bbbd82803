//! Reads a table that has one JSON object on each line.

use std::borrow::Cow;
use std::fmt;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use serde::Deserializer;
use serde::de::{MapAccess, Visitor};
use serde_json::Value;

use super::{Accepted, Column, MAX_ROW_BYTES, NOT_UTF8, Need, row_too_long, trim};
use crate::{Error, Result};

const QUOTED_CHARACTERS: usize = 20;

pub(super) fn read<const N: usize>(
    path: &Path,
    text: impl Read,
    columns: &[Column; N],
    mut visit: impl FnMut(u64, [&str; N]) -> Accepted,
) -> Result<()> {
    let (mut text, mut bytes) = (BufReader::new(text), Vec::new());
    for number in 1.. {
        let fault = |problem: String| Error::at_line(path, number, problem);
        bytes.clear();
        let length = text.by_ref().take(MAX_ROW_BYTES as u64 + 1).read_until(b'\n', &mut bytes);
        match length.map_err(|error| fault(error.to_string()))? {
            0 => break,
            1..=MAX_ROW_BYTES => {}
            _ => return Err(fault(row_too_long())),
        }
        let line = trim(str::from_utf8(&bytes).map_err(|_| fault(NOT_UTF8.to_owned()))?);
        if !line.is_empty() {
            let members = members(line).map_err(fault)?;
            let cells = cells(&members, columns).map_err(fault)?;
            visit(number, cells.each_ref().map(|cell| cell.as_ref())).map_err(fault)?;
        }
    }
    Ok(())
}

pub(super) fn cells<'a, const N: usize>(
    members: &'a [(String, Value)],
    columns: &[Column; N],
) -> std::result::Result<[Cow<'a, str>; N], String> {
    let mut cells = [const { Cow::Borrowed("") }; N];
    for (cell, column) in cells.iter_mut().zip(columns) {
        let places = column.places(members.iter().map(|(key, _)| key.as_str()));
        let mut named = places.into_iter().map(|place| &members[place]);
        match named.next() {
            Some((_, Value::String(text))) => *cell = Cow::Borrowed(text),
            Some((_, Value::Number(number))) => *cell = Cow::Owned(number.to_string()),
            Some((_, Value::Null)) | None => {}
            Some(_) if column.need == Need::Noticed => {}
            Some((key, _)) => {
                return Err(format!("`{key}` is not a string; write one in each row"));
            }
        }
        if named.next().is_some() && column.need != Need::Noticed {
            let column = column.name();
            return Err(format!("two keys are named `{column}`; write one in each row"));
        }
    }
    Ok(cells)
}

/// Parses an object's members into a list, since a map would keep only the last of two equal keys.
fn members(line: &str) -> std::result::Result<Vec<(String, Value)>, String> {
    let mut parser = serde_json::Deserializer::from_str(line);
    let members =
        parser.deserialize_map(Members).and_then(|members| parser.end().map(|()| members));
    members.map_err(|error| {
        let rest = &line[line.floor_char_boundary(error.column().saturating_sub(1))..];
        let fix = match rest.starts_with("NaN") || rest.starts_with("Infinity") {
            true => "JSON has no such number, so write null",
            false if line == "{" => {
                "this is one object over many lines. Give a list of objects, or one on each line"
            }
            false => "write one whole object a line, with no comma after its last value",
        };
        let rest: String = rest.chars().take(QUOTED_CHARACTERS).collect();
        format!("invalid JSON at column {}, at {rest:?}; {fix}", error.column())
    })
}

pub(super) struct Members;

impl<'de> Visitor<'de> for Members {
    type Value = Vec<(String, Value)>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(
        self,
        mut object: A,
    ) -> std::result::Result<Self::Value, A::Error> {
        std::iter::from_fn(|| object.next_entry().transpose()).collect()
    }
}
