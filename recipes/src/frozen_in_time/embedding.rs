//! Turns each item of a dataset into unit-length embeddings.
//!
//! A row of a micro-batch is one window of an item. The item's captions go with its first window,
//! and its windows may reach over several micro-batches and calls.

use anyhow::Result;
use baton_data::Skipped;
use baton_runtime::{Batch, Pipeline};
use baton_stages::frozen_in_time;
use baton_trainer::{Job, forward};

use super::clips::Clips;
use super::feed::{Clip, Feed};
use super::loading::Batches;

#[derive(Default)]
pub struct Embedded {
    /// This is the item's number in the dataset.
    pub item: usize,
    /// This is the direction of the mean of the item's windows.
    pub video: Vec<f32>,
    /// The captions' embeddings follow each other here.
    pub texts: Vec<f32>,
    /// These are those captions' tokens.
    pub captions: Vec<Vec<u32>>,
}

/// Hands every readable item to `take`, once and in order, with up to `most_captions` of its
/// captions. Returns the files that lax loading left out.
pub fn embed(
    job: &Job,
    pipeline: &mut Pipeline,
    set: &Batches,
    most_captions: usize,
    mut take: impl FnMut(&Embedded) -> Result<()>,
) -> Result<Vec<Skipped>> {
    let micro_batches_per_call = job.pipeline.inference_micro_batches_per_call;
    let reads = pipeline.reads(frozen_in_time::EMBED, frozen_in_time::CLIPS)?;
    let mut calls = Calls {
        feed: set.feed(0, 0..set.len(), micro_batches_per_call, &reads)?,
        set,
        most_captions,
        begun: None,
        skipped: Vec::new(),
    };
    let bar = job.session.bar("embedding", 0, set.len() as u64);
    let mut embedded = Embedded::default();
    let inputs = std::iter::from_fn(|| calls.next(micro_batches_per_call).transpose());
    forward::run(&job.session, pipeline, frozen_in_time::EMBED, inputs, |outputs, rows| {
        for (output, rows) in outputs.iter().zip(rows).filter(|(_, rows)| !rows.is_empty()) {
            let (videos, texts) = (values(output, "video")?, values(output, "text")?);
            let width = videos.len() / rows.len();
            let mut texts = texts.chunks(width);
            for (row, video) in rows.into_iter().zip(videos.chunks(width)) {
                embedded.item = row.item;
                embedded
                    .texts
                    .extend(texts.by_ref().take(row.captions.len()).flat_map(unit_length));
                embedded.captions.extend(row.captions);
                embedded.video.resize(width, 0.0);
                embedded.video.iter_mut().zip(video).for_each(|(sum, value)| *sum += value);
                if row.is_last_window {
                    embedded.video = unit_length(&embedded.video).collect();
                    take(&std::mem::take(&mut embedded))?;
                    bar.set_position(row.item as u64 + 1);
                }
            }
        }
        Ok(())
    })?;
    Ok(calls.skipped)
}

/// Scales a row to unit length. A row of zeros stays as it is.
pub fn unit_length(row: &[f32]) -> impl Iterator<Item = f32> {
    let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-8);
    row.iter().map(move |&value| (f64::from(value) / length) as f32)
}

/// Returns an output's values, flattened. It is empty for a tower that the model lacks.
pub fn values(output: &Batch, name: &str) -> Result<Vec<f32>> {
    let flat = output.field(name).map(|rows| Vec::try_from(rows.f_reshape([-1])?));
    Ok(flat.transpose()?.unwrap_or_default())
}

struct Row {
    item: usize,
    captions: Vec<Vec<u32>>,
    is_last_window: bool,
}

/// A call has its micro-batches, and the rows of each.
type Call = (Vec<Batch>, Vec<Vec<Row>>);

struct Calls<'a> {
    feed: Feed,
    set: &'a Batches,
    most_captions: usize,
    /// This is an unfinished clip, with its normalised pixels and the number of windows that earlier
    /// rows have.
    begun: Option<(Clip, Vec<f32>, usize)>,
    skipped: Vec<Skipped>,
}

impl Calls<'_> {
    fn next(&mut self, micro_batches: usize) -> Result<Option<Call>> {
        let batches = std::iter::from_fn(|| self.micro_batch().transpose());
        let call: Call = batches.take(micro_batches).collect::<Result<_>>()?;
        Ok((!call.0.is_empty()).then_some(call))
    }

    /// Puts the next micro-batch together. An item that is left out takes a place too, so that every
    /// rank knows before decoding which micro-batch a position is in.
    fn micro_batch(&mut self) -> Result<Option<(Batch, Vec<Row>)>> {
        let Batches { clip_shape, batch_size, transform, .. } = self.set;
        let mut clips = Clips::new(*clip_shape, self.set.most_rows());
        let (mut captions, mut rows) = (Vec::new(), Vec::new());
        let (mut places, values) = (0, clip_shape.values());
        while places < *batch_size {
            if self.begun.is_none() {
                let Some(fed) = self.feed.next()? else { break };
                self.skipped.extend(fed.skipped);
                // The model would normalise bytes as the training loader does, and this may differ.
                self.begun = fed.clip.map(|mut clip| {
                    let pixels = transform.normalised(std::mem::take(&mut clip.frames));
                    (clip, pixels, 0)
                });
            }
            places += 1;
            let Some((mut clip, pixels, window)) = self.begun.take() else { continue };
            let is_last_window = window + 1 == clip.windows;
            clips.push(pixels.chunks(values).nth(window).unwrap_or_default())?;
            clip.captions.truncate(self.most_captions);
            rows.push(Row { item: clip.item, captions: clip.captions.clone(), is_last_window });
            captions.append(&mut clip.captions);
            self.begun = (!is_last_window).then_some((clip, pixels, window + 1));
        }
        // Each tower needs an input. No row reads the outputs for these.
        if rows.is_empty() {
            clips.push(&vec![0.0_f32; values])?;
        }
        if captions.is_empty() {
            captions.push(vec![0]);
        }
        let batch = clips.with_captions(&captions)?;
        Ok((places > 0).then_some((batch, rows)))
    }
}
