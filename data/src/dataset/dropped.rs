//! Records the rows that a dataset's tables list, but that the dataset leaves out.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A dropped row lacks a path or a caption, or is a sample or a shard that cannot be used. It is
/// displayed with its table, line and reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DroppedRow {
    // The text is shared, because a large table may drop millions of rows for one reason.
    pub(super) table: Arc<Path>,
    pub(super) line: Option<u64>,
    pub(super) reason: Arc<str>,
    /// It is set if strict loading refuses the dataset for this. An empty cell is only ever reported.
    pub(super) is_fault: bool,
}

impl DroppedRow {
    pub(super) fn fault(file: &Path, line: Option<u64>, reason: impl Into<Arc<str>>) -> Self {
        Self { table: file.into(), line, reason: reason.into(), is_fault: true }
    }

    /// Returns the file that has the row, or the file or shard that is left out.
    pub fn table(&self) -> &Path {
        &self.table
    }

    /// Returns the line on which the row begins, from 1, or `None` if the reason names the row by its
    /// id.
    pub fn line(&self) -> Option<u64> {
        self.line
    }

    /// Says what the row lacks.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for DroppedRow {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let line = self.line.map(|line| format!(", line {line}")).unwrap_or_default();
        write!(formatter, "{}{line}: {}", self.table.display(), self.reason)
    }
}
