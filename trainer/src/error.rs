//! Tells the user's mistakes from failures while running, for the exit status.

use baton_runtime::Error;

/// Marks an error as the user's to mend, in a config, an argument or a file. The exit status is then 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BadInput(pub String);

/// Reports a split that needs more memory than there is.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoRoom(pub String);

#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub struct OutputClosed;

/// Builds a [`BadInput`] error from a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! bad_input {
    ($($format:tt)*) => {
        anyhow::Error::new($crate::error::BadInput(format!($($format)*)))
    };
}

pub trait OrBadInput<T> {
    /// Marks a failure to read something that the user named.
    fn or_bad_input(self) -> anyhow::Result<T>;
}

impl<T, E: Into<anyhow::Error>> OrBadInput<T> for Result<T, E> {
    fn or_bad_input(self) -> anyhow::Result<T> {
        self.map_err(|error| bad_input!("{:#}", error.into()))
    }
}

/// Returns 2 for a bad config or input, and 1 for a failure while running.
pub fn exit_status(error: &anyhow::Error) -> u8 {
    let is_bad_input = |cause: &(dyn std::error::Error + 'static)| {
        cause.is::<BadInput>()
            || cause.is::<NoRoom>()
            || cause.downcast_ref().is_some_and(baton_data::Error::is_bad_input)
            || matches!(cause.downcast_ref(), Some(Error::Invalid(_) | Error::DoesNotFit { .. }))
    };
    if error.chain().any(is_bad_input) && !baton_data::storage::has_given_up() { 2 } else { 1 }
}
