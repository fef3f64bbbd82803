//! `baton export`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::json;

use crate::Outcome;
use crate::fault::OrBadInput;
use crate::run_folder::{self, Pick};

/// A checkpoint keeps its weights in f32 under the published names, so its file is the export.
pub fn run(run: &Path, best: bool, out: &Path) -> Result<Outcome> {
    let weights = run_folder::weights(run, if best { Pick::Best } else { Pick::Newest })?;
    let mut partial = out.as_os_str().to_owned();
    partial.push(".partial");
    let written = fs::create_dir_all(out.parent().unwrap_or(out))
        .and_then(|()| fs::copy(weights.path(), &partial))
        .and_then(|_| fs::rename(&partial, out));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written.with_context(|| format!("cannot write {}", out.display())).or_bad_input()?;
    let (source, out, tensors) = (weights.path().display(), out.display(), weights.shapes().len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": out.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {out}"),
    })
}
