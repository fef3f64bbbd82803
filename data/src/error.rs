use std::fmt::Display;
use std::path::Path;

/// Reports a fault in the user's data or its settings. The message names the file, the place and the
/// fix.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    message: String,
    bad_input: bool,
}

/// Every fallible call in this crate returns this.
pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Returns false for the rare failure that is Baton's own, and that no change to the data would
    /// mend.
    pub fn is_bad_input(&self) -> bool {
        self.bad_input
    }

    /// Makes a fault in the data.
    pub fn new(message: impl Into<String>) -> Self {
        Self { message: message.into(), bad_input: true }
    }

    pub(crate) fn internal(message: impl Into<String>) -> Self {
        Self { message: message.into(), bad_input: false }
    }

    /// Makes a fault that names its file.
    pub fn in_file(path: &Path, problem: impl Display) -> Self {
        Self::new(format!("{}: {problem}", path.display()))
    }

    /// Makes a fault that names its file and its line.
    pub fn at_line(path: &Path, line: u64, problem: impl Display) -> Self {
        Self::new(format!("{}, line {line}: {problem}", path.display()))
    }
}
