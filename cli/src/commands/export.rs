//! `baton export`.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use baton_runtime::TensorFile;
use baton_stages::frozen::weights::published_names;
use baton_stages::weights::Weights;
use serde_json::json;

use crate::Outcome;
use crate::fault::{OrBadInput, bad_input};
use crate::run_folder::{self, Pick};
use crate::{files, outputs};

/// `run` may also be a checkpoint or a weights file, which is then converted.
pub fn run(run: &Path, best: bool, out: &Path) -> Result<Outcome> {
    let weights = run_folder::weights(run, if best { Pick::Best } else { Pick::Newest })?;
    let read = |(name, stored): (String, String)| Ok((name, weights.read(&stored)?));
    let tensors: Weights =
        names(&weights).and_then(|names| names.into_iter().map(read).collect()).or_bad_input()?;
    check_output(out, weights.path(), &tensors)?;
    crate::draft::replace(out, |draft| Ok(TensorFile::write(draft, &tensors)?)).or_bad_input()?;
    let (source, out, tensors) = (weights.path().display(), out.display(), tensors.len());
    Ok(Outcome {
        json: json!({"checkpoint": source.to_string(), "out": out.to_string(), "tensors": tensors}),
        text: format!("Wrote the {tensors} tensors of {source} to {out}"),
    })
}

/// Only an earlier export may be replaced, and not by itself.
fn check_output(out: &Path, source: &Path, tensors: &Weights) -> Result<()> {
    let identity = |path: &Path| path.metadata().ok().map(|file| (file.dev(), file.ino()));
    // Baton also writes embeddings, and an index's lone text tower.
    let is_export = |file: TensorFile| {
        let shapes = file.shapes();
        let has = |tower: &str| shapes.keys().any(|name| name.starts_with(tower));
        let is_model = has("text_model.") && has("video_model.");
        file.is_from_baton() && (is_model || shapes.keys().eq(tensors.keys()))
    };
    if out == source || identity(out).is_some_and(|out| Some(out) == identity(source)) {
        let out = out.display();
        return Err(bad_input!(
            "{out} is the file that is being exported. Give a new file with --out"
        ));
    }
    outputs::guard(out, "--out", "earlier export", || files::tensors(out).is_ok_and(is_export))
}

/// Each stored tensor by its name in the export. Only FrozenInTime's trainers wrap it in prefixes.
fn names(weights: &TensorFile) -> baton_runtime::Result<BTreeMap<String, String>> {
    let stored = weights.shapes().into_keys();
    if weights.shapes().keys().any(|name| name.contains("video_model.")) {
        return published_names(weights);
    }
    Ok(stored.map(|name| (name.clone(), name)).collect())
}
