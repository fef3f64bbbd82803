//! The commands that use a trained model: `eval`, `embed`, `index` and `search`.

pub mod embed;
pub mod eval;
mod folder;
pub mod index;
mod index_folder;
pub mod search;
mod trained;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::Skipped;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tracing::warn;

use crate::fault::OrBadInput;

/// A file beside `path` that goes when it is dropped, unless it has been persisted.
fn draft_of(path: &Path) -> Result<NamedTempFile> {
    let folder = path.parent().unwrap_or(path);
    let mut draft = tempfile::Builder::new();
    draft.suffix(".partial").permissions(Permissions::from_mode(0o666));
    let created = fs::create_dir_all(folder).and_then(|()| draft.tempfile_in(folder));
    created.with_context(|| format!("cannot write {}", path.display())).or_bad_input()
}

/// Warns of each file, and returns the list for a command's JSON.
fn list_skipped(skipped: &[Skipped]) -> Value {
    let entry = |Skipped { path, reason }: &Skipped| {
        warn!("left out {}: {reason}", printable(path));
        json!({"path": path.to_string_lossy(), "reason": reason})
    };
    skipped.iter().map(entry).collect()
}

/// On one line, with nothing that a terminal would act on.
fn printable(path: &Path) -> String {
    let escaped = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    path.to_string_lossy().chars().map(escaped).collect()
}
