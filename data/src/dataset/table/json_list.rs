//! Reads one JSON list of objects, as `json.dump` and pandas' `orient="records"` write it.

use std::cell::Cell;
use std::fmt;
use std::io::{self, BufReader, Read};
use std::path::Path;

use serde::Deserializer;
use serde::de::{self, DeserializeSeed, SeqAccess, Visitor};
use serde_json::Value;

use super::json_lines::{Members, cells};
use super::{Accepted, Column, MAX_ROW_BYTES, row_too_long, trim};
use crate::{Error, Result};

/// Tells whether the text begins as a list of objects. A bracket is not enough, since a title above a
/// CSV header may begin with one too.
pub(super) fn is_start(text: &str) -> bool {
    trim(text).strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['{', ']']))
}

pub(super) fn read<const N: usize>(
    path: &Path,
    text: impl Read,
    columns: &[Column; N],
    mut visit: impl FnMut(u64, [&str; N]) -> Accepted,
) -> Result<()> {
    let (place, mut refusal) = (Place { line: 1.into(), row_bytes: 0.into() }, None);
    let take = |line, members: Vec<(String, Value)>| {
        let taken = cells(&members, columns)
            .and_then(|cells| visit(line, cells.each_ref().map(|cell| cell.as_ref())));
        refusal = taken.err().map(|problem| Error::at_line(path, line, problem));
        refusal.is_none()
    };
    let mut parser = serde_json::Deserializer::from_reader(Counted(BufReader::new(text), &place));
    let parsed = parser.deserialize_seq(Rows(take, &place)).and_then(|()| parser.end());
    refusal.map_or(Ok(()), Err)?;
    parsed.map_err(|error| match error.is_io() {
        true => Error::at_line(path, place.line.get(), io::Error::from(error)),
        false => Error::in_file(
            path,
            format!("invalid JSON: {error}; write one list of objects in UTF-8, and null for NaN"),
        ),
    })
}

/// Tracks how far the parser has read. The parser takes one byte at a time.
struct Place {
    line: Cell<u64>,
    row_bytes: Cell<usize>,
}

struct Counted<'a, R>(R, &'a Place);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let (length, Place { line, row_bytes }) = (self.0.read(bytes)?, self.1);
        line.update(|line| line + bytes[..length].iter().filter(|&&it| it == b'\n').count() as u64);
        row_bytes.update(|before| before + length);
        if row_bytes.get() > MAX_ROW_BYTES {
            return Err(io::Error::other(row_too_long()));
        }
        Ok(length)
    }
}

/// Gives each object, with its first line, to a function that says whether to go on.
struct Rows<'a, F>(F, &'a Place);

impl<'de, F: FnMut(u64, Vec<(String, Value)>) -> bool> Visitor<'de> for Rows<'_, F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> std::result::Result<(), A::Error> {
        while let Some((line, members)) = list.next_element_seed(self.1)? {
            if !self.0(line, members) {
                return Err(de::Error::custom("the row is refused"));
            }
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for &Place {
    type Value = (u64, Vec<(String, Value)>);

    fn deserialize<D: Deserializer<'de>>(
        self,
        parser: D,
    ) -> std::result::Result<Self::Value, D::Error> {
        self.row_bytes.set(0);
        Ok((self.line.get(), parser.deserialize_map(Members)?))
    }
}
