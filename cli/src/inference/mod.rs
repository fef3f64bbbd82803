//! The commands that use a trained model: `eval`, `embed`, `index` and `search`.

pub mod embed;
pub mod eval;
mod folder;
pub mod index;
mod index_folder;
pub mod search;
pub mod trained;

use baton_data::Skipped;
use serde_json::{Value, json};
use tracing::warn;

use crate::console::printable;

/// Warns of each file, and returns the list for a command's JSON.
pub fn list_skipped(skipped: &[Skipped]) -> Value {
    let entry = |Skipped { path, reason }: &Skipped| {
        warn!("left out {}: {reason}", printable(path.display()));
        json!({"path": path.to_string_lossy(), "reason": reason})
    };
    skipped.iter().map(entry).collect()
}
