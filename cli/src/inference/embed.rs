//! `baton embed`.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use baton_runtime::TensorFile;
use serde_json::json;
use tch::Tensor;

use super::trained::Trained;
use crate::Outcome;
use crate::args::InferenceArguments;
use crate::console::counted;
use crate::fault::{OrBadInput, bad_input};
use crate::frozen::FrozenTask;

pub fn run(arguments: &InferenceArguments, out: &Path) -> Result<Outcome> {
    let trained = Trained::for_dataset(arguments, "embed")?;
    let task = FrozenTask::for_inference(&trained.config, 1)?;
    if !crate::ranks::is_leader() {
        task.embed(&mut trained.pipeline(&task, &arguments.machine)?, |_| Ok(()))?;
        return Ok(Outcome::default());
    }
    check_output(out)?;
    let dataset = task.inference_set().context("the task has no inference set")?;
    // Made before the work, so that a place that cannot be written is found at once.
    let (list_path, unwritable) =
        (out.with_extension("items.jsonl"), || format!("cannot write {}", out.display()));
    let [tensors, list] = [out, &list_path].map(super::draft_of);
    let (tensors, list) = (tensors?, list?);
    let mut lines = BufWriter::new(list.as_file());

    let mut pipeline = trained.pipeline(&task, &arguments.machine)?;
    let shape = [dataset.len() as i64, trained.config.frozen.model.projection_dim];
    let blank = || Tensor::f_empty(shape, tch::kind::FLOAT_CPU);
    let (text, video, mut rows) = (blank()?, blank()?, 0);
    let skipped = task.embed(&mut pipeline, |embedded| {
        text.f_get(rows)?.f_copy_(&Tensor::f_from_slice(&embedded.texts)?)?;
        video.f_get(rows)?.f_copy_(&Tensor::f_from_slice(&embedded.video)?)?;
        rows += 1;
        let path = dataset.path(embedded.item).map(|path| path.to_string_lossy().into_owned());
        let line = json!({"path": path, "caption": dataset.captions(embedded.item).next()});
        writeln!(lines, "{line}").with_context(unwritable)
    })?;
    drop(pipeline);

    let filled = |(name, tensor): (&str, Tensor)| (name.to_owned(), tensor.narrow(0, 0, rows));
    TensorFile::write(
        tensors.path(),
        &BTreeMap::from([("text", text), ("video", video)].map(filled)),
    )?;
    lines
        .into_inner()
        .map_err(|error| error.into_error())
        .and_then(fs::File::sync_all)
        .with_context(unwritable)?;
    list.persist(&list_path)
        .and_then(|_| tensors.persist(out))
        .with_context(unwritable)
        .or_bad_input()?;
    let (out, list) = (out.display().to_string(), list_path.display().to_string());
    Ok(Outcome {
        text: format!(
            "Wrote `text` and `video` for {} to {out}, and their paths to {list}",
            counted(rows, "item")
        ),
        json: json!({"checkpoint": trained.checkpoint(), "items": rows, "out": out, "list": list, "skipped": super::list_skipped(&skipped)}),
    })
}

/// Earlier embeddings may be replaced. Weights, which have the same ending, may not.
fn check_output(out: &Path) -> Result<()> {
    let is_embeddings = |file: TensorFile| file.shapes().into_keys().eq(["text", "video"]);
    let is_empty = out.metadata().is_ok_and(|file| file.is_file() && file.len() == 0);
    if out.exists() && !is_empty && !TensorFile::open(out).is_ok_and(is_embeddings) {
        return Err(bad_input!(
            "{} exists and holds no embeddings. Give a new file with --out",
            out.display()
        ));
    }
    Ok(())
}
