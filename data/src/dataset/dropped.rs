//! What a dataset's tables list but the dataset leaves out.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

/// A row that lacks a path or a caption. It is displayed with its table, line and reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DroppedRow {
    // Shared, because a large table may drop millions for one reason.
    pub(super) table: Arc<Path>,
    pub(super) line: Option<u64>,
    pub(super) reason: Arc<str>,
}

impl DroppedRow {
    /// The file that has the row.
    pub fn table(&self) -> &Path {
        &self.table
    }

    /// Where the row begins, from 1. `None` when the reason names it by its id.
    pub fn line(&self) -> Option<u64> {
        self.line
    }

    /// What it lacks.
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
