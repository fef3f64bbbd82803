use std::fmt::Display;
use std::path::Path;

/// A fault in the user's data or its settings. The message names the file, the place and the fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

/// The result of every fallible call in this crate.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    pub(crate) fn in_file(path: &Path, problem: impl Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }

    pub(crate) fn at_line(path: &Path, line: u64, problem: impl Display) -> Self {
        Self(format!("{}, line {line}: {problem}", path.display()))
    }
}
