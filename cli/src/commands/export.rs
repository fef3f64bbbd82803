//! `baton export`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use baton_runtime::TensorFile;
use baton_stages::frozen::weights::{Weights, published_names};
use serde_json::json;

use crate::Outcome;
use crate::fault::OrBadInput;
use crate::run_folder::{self, Pick};

/// `run` may also be a checkpoint or a weights file, which is then converted.
pub fn run(run: &Path, best: bool, out: &Path) -> Result<Outcome> {
    let weights = run_folder::weights(run, if best { Pick::Best } else { Pick::Newest })?;
    let read = |(name, stored): (String, String)| Ok((name, weights.read(&stored)?));
    let tensors: Weights = published_names(&weights)
        .and_then(|names| names.into_iter().map(read).collect())
        .or_bad_input()?;
    let partial = out.with_added_extension("partial");
    let write = || -> Result<()> {
        fs::create_dir_all(out.parent().unwrap_or(out))?;
        TensorFile::write(&partial, &tensors)?;
        Ok(fs::rename(&partial, out)?)
    };
    let written = write().inspect_err(|_| drop(fs::remove_file(&partial)));
    written.with_context(|| format!("cannot write {}", out.display())).or_bad_input()?;
    let (source, out, tensors) = (weights.path().display(), out.display(), tensors.len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": out.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {out}"),
    })
}
