//! Reads the user's own table of paths and captions.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use tokenizers::NormalizedString;

use super::table::{self, Column, Need};
use super::{Columns, Dataset, DroppedRow, Items, first_that, times};
use crate::storage::Lookup;
use crate::{Error, Result, Segment};

/// Reads the manifest. Items are in the order of their first rows.
pub(super) fn open(data_dir: &Path, manifest: &Path, columns: &Columns) -> Result<Dataset> {
    let cuts = columns.segments == Some(true);
    let [path, caption, start, end] = columns.names();
    let of_times = if cuts { Need::Optional } else { Need::Noticed };
    let wanted =
        [(&path, Need::Required), (&caption, Need::Required), (&start, of_times), (&end, of_times)];
    let wanted = wanted.map(|(names, need)| Column::new(names, need));

    // Paths compare by their parts, so `a//b` and `a/./b` are one file.
    let mut files = HashMap::<(PathBuf, Option<Segment>), (usize, Vec<String>)>::new();
    let (table, mut lookup) = (data_dir.join(manifest), Lookup::default());
    let (mut backwards, mut has_times) = (Vec::new(), false);
    let mut dropped_rows = table::read_columns(&table, &wanted, |line, row| {
        let [path, caption, start, end] = row;
        has_times |= !(start.is_empty() && end.is_empty());
        let time = |cell, column: &Column| {
            times::parse(cell).map_err(|why| format!("`{}` is {cell:?}; {why}", column.name()))
        };
        let segment = match cuts.then(|| [time(start, &wanted[2]), time(end, &wanted[3])]) {
            None | Some([Ok(None), Ok(None)]) => None,
            Some([start, end]) => Some(Segment { start: start?.unwrap_or_default(), end: end? }),
        };
        if let Some(empty) = segment.filter(|it| it.end.is_some_and(|end| end <= it.start)) {
            let reason = format!("the segment {empty} does not end after its start");
            backwards.push(DroppedRow::fault(&table, Some(line), reason));
            return Ok(());
        }
        let order = files.len();
        let path = spelling(data_dir, path, &mut lookup).map_err(|error| error.to_string())?;
        let (_, captions) = files.entry((path, segment)).or_insert((order, Vec::new()));
        captions.push(caption.to_owned());
        Ok(())
    })?;
    if cuts && let Some(absent) = wanted[2..].iter().find(|column| !column.was_found()) {
        let fix = "Name yours in `columns`, or set `segments` to false";
        return Err(Error::in_file(&table, format!("`segments` needs the column {absent}. {fix}")));
    }
    dropped_rows.append(&mut backwards);
    dropped_rows.sort_by_key(DroppedRow::line);

    let mut files: Vec<_> = files.into_iter().collect();
    files.sort_unstable_by_key(|(_, (order, _))| *order);
    let mut items = Items::default();
    for ((path, segment), (_, captions)) in files {
        items.push(&path.to_string_lossy(), captions.iter().map(String::as_str));
        items.cut_last(segment);
    }
    let mut dataset =
        Dataset::of_files(data_dir.to_owned(), items, dropped_rows).or_refusal(&table)?;
    let has_both = wanted[2..].iter().all(Column::was_found);
    dataset.unused_times = (has_times && has_both && columns.segments.is_none()).then_some(table);
    Ok(dataset)
}

/// Returns the spelling of a path under which a file exists, or else the written one, with slashes.
/// Windows separates folders with backslashes, and macOS stores an accent apart from its letter.
fn spelling(data_dir: &Path, written: &str, lookup: &mut Lookup) -> Result<PathBuf> {
    let relative =
        |path: &str| Path::new(path).strip_prefix(".").unwrap_or(path.as_ref()).to_owned();
    if (written.is_ascii() && !written.contains('\\')) || lookup.is_file(&data_dir.join(written))? {
        return Ok(relative(written));
    }
    let slashed = written.replace('\\', "/");
    let mut accents = NormalizedString::from(slashed.as_str());
    let spellings = [slashed, accents.nfc().get().to_owned(), accents.nfd().get().to_owned()];
    let found = first_that(&spellings, |path| lookup.is_file(&data_dir.join(path)))?;
    Ok(relative(found.unwrap_or(&spellings[0])))
}
