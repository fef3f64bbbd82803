//! `baton embed` writes the text and video embeddings of the inference set.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use baton_data::Item;
use baton_data::storage::drafts::Draft;
use baton_runtime::TensorFile;
use baton_trainer::error::OrBadInput;
use baton_trainer::setup::replayed_passes;
use baton_trainer::text::counted;
use baton_trainer::trained::{Trained, list_skipped};
use baton_trainer::{Outcome, Use, bad_input, files, outputs};
use serde_json::json;
use tch::Tensor;

use super::config::FrozenInTimeConfig;
use super::task::RetrievalTask;
use crate::model::EmbedRequest;

/// A list of items begins with this. A manifest has the other keys too.
const LIST_START: &str = r#"{"row":0,"path":"#;

pub fn run(trained: &Trained, request: &EmbedRequest) -> Result<Outcome> {
    let &EmbedRequest { videos, all_captions, out } = request;
    let (job, ranks) = (&trained.job, &trained.job.session.ranks);
    if videos.is_some() {
        return Err(bad_input!(
            "--videos is for latent diffusion, and {} describes FrozenInTime",
            job.file.display()
        ));
    }
    job.check_paths(Use::Evaluation)?;
    let task =
        RetrievalTask::open(job, Use::Evaluation, if all_captions { usize::MAX } else { 1 })?;
    if !ranks.is_leader() {
        let mut pipeline = trained.pipeline(&task)?;
        task.embed(&mut pipeline, |_| Ok(()))?;
        replayed_passes(ranks, &pipeline)?;
        return Ok(Outcome::default());
    }
    let list_path = out.with_added_extension("items.jsonl");
    check_outputs(out, &list_path)?;
    let dataset = task.inference_set().context("the task has no inference set")?;
    // Made before the work, so that a place that cannot be written is found at once.
    let draft = |file| Draft::of(file).with_context(|| files::cannot_write(file)).or_bad_input();
    let (tensors, list) = (draft(out)?, draft(&list_path)?);
    let unwritable = || files::cannot_write(&list_path);
    let mut lines = BufWriter::new(File::create(list.path()).with_context(unwritable)?);

    let mut pipeline = trained.pipeline(&task)?;
    let width = FrozenInTimeConfig::of(job)?.model.projection_dim;
    let blank = |rows: usize| Tensor::f_empty([rows as i64, width], tch::kind::FLOAT_CPU);
    let captions = |item: baton_data::Result<Item>| anyhow::Ok(item?.captions.len());
    let most_texts = if all_captions {
        dataset.items().map(captions).sum::<Result<_>>()?
    } else {
        dataset.len()
    };
    let (text, video, mut text_rows, mut rows) = (blank(most_texts)?, blank(dataset.len())?, 0, 0);
    let skipped = task.embed(&mut pipeline, |embedded| {
        let own_rows = text_rows..text_rows + embedded.captions.len() as i64;
        let place = text.f_slice(0, own_rows.start, own_rows.end, 1)?;
        place.f_view([-1])?.f_copy_(&Tensor::f_from_slice(&embedded.texts)?)?;
        video.f_get(rows)?.f_copy_(&Tensor::f_from_slice(&embedded.video)?)?;
        let Item { location, captions } = dataset.item(embedded.item)?;
        let path = location.as_ref().map(|it| it.path().to_string_lossy().into_owned());
        let mut line = json!({"row": rows, "path": path, "caption": captions.first()});
        if let Some(segment) = location.and_then(|location| location.segment) {
            [line["start"], line["end"]] = segment.seconds().map(Into::into);
        }
        if all_captions {
            (line["captions"], line["text_rows"]) =
                (json!(captions), json!(Vec::from_iter(own_rows.clone())));
        }
        (rows, text_rows) = (rows + 1, own_rows.end);
        writeln!(lines, "{line}").with_context(unwritable)
    })?;
    let replayed_passes = replayed_passes(ranks, &pipeline)?;
    drop(pipeline);

    let filled = |(name, all, rows): (&str, Tensor, i64)| (name.to_owned(), all.narrow(0, 0, rows));
    let embeddings =
        BTreeMap::from([("text", text, text_rows), ("video", video, rows)].map(filled));
    TensorFile::write(tensors.path(), &embeddings)?;
    lines.flush().with_context(unwritable)?;
    list.finish().with_context(unwritable).or_bad_input()?;
    tensors.finish().with_context(|| files::cannot_write(out)).or_bad_input()?;
    let (out, list) = (out.display().to_string(), list_path.display().to_string());
    let items = counted(rows, "item");
    Ok(Outcome {
        text: format!("Wrote `text` and `video` for {items} to {out}, and their paths to {list}"),
        json: json!({"checkpoint": trained.checkpoint(), "items": rows, "out": out, "list": list, "replayed_passes": replayed_passes, "skipped": list_skipped(&skipped)}),
    })
}

/// Allows earlier embeddings and their list to be replaced, but not weights and manifests, which
/// have the same endings.
fn check_outputs(out: &Path, list: &Path) -> Result<()> {
    let is_embeddings =
        |file: TensorFile| file.is_from_baton() && file.shapes().into_keys().eq(["text", "video"]);
    let (file, items) = ("file of `baton embed`", "list of `baton embed`");
    outputs::guard(out, "--out", file, || files::tensors(out).is_ok_and(is_embeddings))?;
    outputs::guard(list, "--out", items, || files::starts_with(list, LIST_START))
}
