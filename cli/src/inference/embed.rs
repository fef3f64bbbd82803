//! `baton embed`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use baton_runtime::TensorFile;
use serde_json::json;
use tch::Tensor;

use super::trained::Trained;
use crate::Outcome;
use crate::args::InferenceArguments;
use crate::config::Inference;
use crate::console::counted;
use crate::draft::Draft;
use crate::fault::OrBadInput;
use crate::files;
use crate::frozen::FrozenTask;
use crate::outputs;
use crate::setup::replayed_passes;

/// How a list of items begins. A manifest has the other keys too.
const LIST_START: &str = r#"{"row":0,"path":"#;

pub fn run(arguments: &InferenceArguments, videos: Option<&Path>, out: &Path) -> Result<Outcome> {
    let trained = Trained::for_dataset(arguments, Inference::Embed)?;
    if videos.is_some() || trained.config.frozen().is_err() {
        return crate::diffusion::embed::run(&trained, &arguments.machine, videos, out);
    }
    let task = FrozenTask::for_inference(&trained.config, 1)?;
    if !crate::ranks::is_leader() {
        let mut pipeline = trained.pipeline(&task, &arguments.machine)?;
        task.embed(&mut pipeline, |_| Ok(()))?;
        replayed_passes(&pipeline)?;
        return Ok(Outcome::default());
    }
    let list_path = out.with_added_extension("items.jsonl");
    check_outputs(out, &list_path)?;
    let dataset = task.inference_set().context("the task has no inference set")?;
    // Made before the work, so that a place that cannot be written is found at once.
    let (tensors, list) = (Draft::of(out).or_bad_input()?, Draft::of(&list_path).or_bad_input()?);
    let unwritable = || files::cannot_write(&list_path);
    let mut lines = BufWriter::new(File::create(list.path()).with_context(unwritable)?);

    let mut pipeline = trained.pipeline(&task, &arguments.machine)?;
    let shape = [dataset.len() as i64, trained.config.frozen()?.model.projection_dim];
    let blank = || Tensor::f_empty(shape, tch::kind::FLOAT_CPU);
    let (text, video, mut rows) = (blank()?, blank()?, 0);
    let skipped = task.embed(&mut pipeline, |embedded| {
        text.f_get(rows)?.f_copy_(&Tensor::f_from_slice(&embedded.texts)?)?;
        video.f_get(rows)?.f_copy_(&Tensor::f_from_slice(&embedded.video)?)?;
        let path = dataset.path(embedded.item).map(|path| path.to_string_lossy().into_owned());
        let line =
            json!({"row": rows, "path": path, "caption": dataset.captions(embedded.item).next()});
        rows += 1;
        writeln!(lines, "{line}").with_context(unwritable)
    })?;
    let replayed_passes = replayed_passes(&pipeline)?;
    drop(pipeline);

    let filled = |(name, tensor): (&str, Tensor)| (name.to_owned(), tensor.narrow(0, 0, rows));
    TensorFile::write(
        tensors.path(),
        &BTreeMap::from([("text", text), ("video", video)].map(filled)),
    )?;
    lines.flush().with_context(unwritable)?;
    list.finish().and_then(|()| tensors.finish()).or_bad_input()?;
    let (out, list) = (out.display().to_string(), list_path.display().to_string());
    Ok(Outcome {
        text: format!(
            "Wrote `text` and `video` for {} to {out}, and their paths to {list}",
            counted(rows, "item")
        ),
        json: json!({"checkpoint": trained.checkpoint(), "items": rows, "out": out, "list": list, "replayed_passes": replayed_passes, "skipped": super::list_skipped(&skipped)}),
    })
}

/// Earlier embeddings and their list may be replaced. Weights and manifests, which have the same
/// endings, may not.
fn check_outputs(out: &Path, list: &Path) -> Result<()> {
    let is_embeddings =
        |file: TensorFile| file.is_from_baton() && file.shapes().into_keys().eq(["text", "video"]);
    let (file, items) = ("file of `baton embed`", "list of `baton embed`");
    outputs::guard(out, "--out", file, || files::tensors(out).is_ok_and(is_embeddings))?;
    outputs::guard(list, "--out", items, || files::starts_with(list, LIST_START))
}
