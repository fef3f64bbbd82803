//! Guards the files that commands are told to write. The checks run before any work.

use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use anyhow::Result;
use baton_data::storage;

use crate::{bad_input, files, run_folder};

/// Fails unless `file`, which `flag` named, is vacant or an earlier output of the same `kind`.
pub fn guard(file: &Path, flag: &str, kind: &str, is_of_kind: impl FnOnce() -> bool) -> Result<()> {
    run_folder::refuse_its_files(file, flag)?;
    // Reading a pipe or a terminal would wait for ever.
    let is_readable = storage::is_remote(file) || file.is_file();
    if files::is_vacant(file) || (is_readable && is_of_kind()) {
        return Ok(());
    }
    Err(bad_input!("{} exists, and is no {kind}. Give a new file with {flag}", file.display()))
}

/// Works like [`guard`] for a local file that is written in place, and so may be a device or a pipe.
pub fn guard_in_place(
    file: &Path,
    flag: &str,
    kind: &str,
    is_of_kind: impl FnOnce() -> bool,
) -> Result<()> {
    files::refuse_remote(file, &format!("the file of {flag}"))?;
    let holds_nothing =
        file.metadata().is_ok_and(|it| it.file_type().is_char_device() || it.file_type().is_fifo());
    if holds_nothing { Ok(()) } else { guard(file, flag, kind, is_of_kind) }
}

/// Fails unless `file` is vacant. It suits an output that cannot be told from the user's own files.
pub fn guard_new(file: &Path, flag: &str) -> Result<()> {
    guard(file, flag, "empty file", || false)
}
