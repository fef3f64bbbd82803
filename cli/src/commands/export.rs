//! `baton export` writes a run's weights under the published parameter names.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use baton_recipes::MODELS;
use baton_runtime::TensorFile;
use baton_stages::weights::Weights;
use baton_trainer::error::OrBadInput;
use baton_trainer::run_folder::Pick;
use baton_trainer::{Outcome, bad_input, files, outputs, run_folder};
use serde_json::json;

/// Exports the weights of `run`, which may also be a checkpoint or a weights file to convert.
pub fn run(run: &Path, best: bool, out: &Path) -> Result<Outcome> {
    let weights = run_folder::weights(run, if best { Pick::Best } else { Pick::Newest })?;
    let read = |(name, stored): (String, String)| Ok((name, weights.read(&stored)?));
    let tensors: Weights =
        names(&weights).and_then(|names| names.into_iter().map(read).collect()).or_bad_input()?;
    check_output(out, weights.path(), &tensors)?;
    files::replace(out, |draft| Ok(TensorFile::write(draft, &tensors)?)).or_bad_input()?;
    let (source, out, tensors) = (weights.path().display(), out.display(), tensors.len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": out.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {out}"),
    })
}

/// Fails unless `out` is vacant or an earlier export, and is not the `source` itself.
fn check_output(out: &Path, source: &Path, tensors: &Weights) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    let is_export = |file: TensorFile| {
        let is_published = MODELS.iter().any(|model| (model.is_export)(&file));
        file.is_from_baton() && (is_published || file.shapes().keys().eq(tensors.keys()))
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
fn names(weights: &TensorFile) -> baton_runtime::Result<BTreeMap<String, String>> {
    let unchanged = || Ok(weights.shapes().into_keys().map(|name| (name.clone(), name)).collect());
    MODELS.iter().find_map(|model| (model.export_names)(weights)).unwrap_or_else(unchanged)
}
