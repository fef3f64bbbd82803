//! Checks that a dataset's files are there.

use std::path::Path;

use super::{Contents, Dataset};
use crate::storage::{self, Lookup};
use crate::{Error, Result};

const MISSING_FILES_NAMED: usize = 3;

impl Dataset {
    /// Fails if a sample or a shard was left out, or if an item's file does not exist, so that a strict
    /// run stops before it starts.
    pub fn check_files_exist(&self) -> Result<()> {
        let mut faults = self.dropped_rows.iter().filter(|row| row.is_fault);
        if let Some(first) = faults.next() {
            let more = match faults.count() {
                0 => String::new(),
                more => format!(" and the {more} more that `baton check` lists"),
            };
            return Err(Error::new(format!(
                "{first}; mend that{more}, or set `loading: \"lax\"` to go on without"
            )));
        }
        let Contents::Files { folder, items } = &self.contents else { return Ok(()) };
        let (mut lookup, mut named, mut others) = (Lookup::default(), Vec::new(), 0);
        for path in (0..items.len()).map(|item| folder.join(items.path(item))) {
            match lookup.is_file(&path)? {
                true => {}
                false if named.len() < MISSING_FILES_NAMED => {
                    named.push(path.display().to_string())
                }
                false => others += 1,
            }
        }
        if named.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!(
            "{} of the dataset's {} files cannot be found: {}{}; check `data_dir`, or set \
             `loading: \"lax\"` to skip them",
            named.len() + others,
            self.len(),
            named.join(", "),
            if others > 0 { format!(" and {others} more") } else { String::new() },
        )))
    }

    /// Refuses a dataset that was read from `place` and has no item.
    pub(super) fn or_refusal(self, place: &Path) -> Result<Self> {
        match (self.len(), self.dropped_rows.first()) {
            (1.., _) => Ok(self),
            (0, None) => Err(Error::in_file(place, "it has no video or image; check `data_dir`")),
            (0, Some(first)) => Err(Error::in_file(
                place,
                format!("nothing in it can be used. The first fault is in {first}"),
            )),
        }
    }
}

pub(super) fn exists(path: &Path) -> Result<bool> {
    storage::exists(path).map_err(|error| Error::in_file(path, error))
}

/// Returns the first of these that passes a test which may fail.
pub(super) fn first_that<T>(
    candidates: impl IntoIterator<Item = T>,
    mut passes: impl FnMut(&T) -> Result<bool>,
) -> Result<Option<T>> {
    let tested = |it| passes(&it).map(|passed| passed.then_some(it)).transpose();
    candidates.into_iter().find_map(tested).transpose()
}
