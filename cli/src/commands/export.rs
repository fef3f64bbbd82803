//! `baton export` writes a run's weights under the published parameter names.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use baton_recipes::MODELS;
use baton_runtime::{Error, TensorFile};
use baton_trainer::error::OrBadInput;
use baton_trainer::run_folder::Pick;
use baton_trainer::{Outcome, bad_input, files, outputs, run_folder};
use serde_json::json;

/// Exports the weights of `run`, which may also be a checkpoint or a weights file to convert.
pub fn run(run: &Path, best: bool, out: &Path) -> Result<Outcome> {
    let weights = run_folder::weights(run, if best { Pick::Best } else { Pick::Newest })?;
    let names = names(&weights).or_bad_input()?;
    check_output(out, weights.path(), &names)?;
    write(out, |draft| weights.copy_to(draft, &names))?;
    let (source, out, tensors) = (weights.path().display(), out.display(), names.len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": out.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {out}"),
    })
}

/// Replaces `out` with what `copy` writes, and tells a fault of the source from one of `out`.
pub fn write(out: &Path, copy: impl FnOnce(&Path) -> baton_runtime::Result<()>) -> Result<()> {
    let mut unreadable = None;
    let written = files::replace(out, |draft| {
        let copied = copy(draft);
        let is_of_source =
            |error: &Error| matches!(error, Error::File { path, .. } if path != draft);
        unreadable = copied.clone().err().filter(is_of_source);
        Ok(copied?)
    });
    unreadable.map_or(written, |error| Err(error.into())).or_bad_input()
}

/// Fails unless `out` is vacant or an earlier export, and is not the `source` itself.
fn check_output(out: &Path, source: &Path, names: &BTreeMap<String, String>) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_export = |file: TensorFile| {
        let is_published = MODELS.iter().any(|model| (model.is_export)(&file));
        file.is_from_baton() && (is_published || file.shapes().keys().eq(names.keys()))
    };
    if out == source || identity(out).is_some_and(|out| Some(out) == identity(source)) {
        let out = out.display();
        return Err(bad_input!(
            "{out} is the file that is being exported. Give a new file with --out"
        ));
    }
    outputs::guard(out, "--out", "earlier export", || files::tensors(out).is_ok_and(is_export))
}

/// Maps each name in the export to the stored one.
pub fn names(weights: &TensorFile) -> baton_runtime::Result<BTreeMap<String, String>> {
    let unchanged = || Ok(weights.shapes().into_keys().map(|name| (name.clone(), name)).collect());
    MODELS.iter().find_map(|model| (model.export_names)(weights)).unwrap_or_else(unchanged)
}
