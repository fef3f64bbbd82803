//! Turns each item of a dataset into unit-length embeddings.
//!
//! A row of a micro-batch is one window of an item. The item's captions go with its first window,
//! and its windows may reach over several micro-batches and calls.

use anyhow::Result;
use baton_data::{Sample, Skipped, Stream};
use baton_runtime::{Batch, Pipeline};
use baton_stages::frozen;

use super::loading::{Batches, ClipShape};
use crate::{console, forward};

#[derive(Default)]
pub struct Embedded {
    /// Its number in the dataset.
    pub item: usize,
    /// The direction of the mean of its windows.
    pub video: Vec<f32>,
    /// One embedding after the other, for each caption.
    pub texts: Vec<f32>,
}

/// Hands every readable item to `take`, once and in order, with up to `most_captions` of its
/// captions. Returns the files that lax loading left out.
pub fn embed(
    pipeline: &mut Pipeline,
    set: &Batches,
    micro_batches_per_call: usize,
    most_captions: usize,
    mut take: impl FnMut(&Embedded) -> Result<()>,
) -> Result<Vec<Skipped>> {
    let mut calls = Calls {
        stream: set.stream(0, 0..set.len(), micro_batches_per_call),
        shape: set.clip_shape,
        batch_size: set.batch_size,
        most_captions,
        begun: None,
        skipped: Vec::new(),
    };
    let bar = console::bar("embedding", 0, set.len() as u64);
    let mut embedded = Embedded::default();
    let inputs = std::iter::from_fn(|| calls.next(micro_batches_per_call).transpose());
    forward::run(pipeline, frozen::EMBED, inputs, |outputs, rows| {
        for (output, rows) in outputs.iter().zip(rows) {
            let (videos, texts) = (values(output, "video")?, values(output, "text")?);
            let width = videos.len() / rows.len();
            let mut texts = texts.chunks(width);
            for (row, video) in rows.iter().zip(videos.chunks(width)) {
                embedded.item = row.item;
                embedded.texts.extend(texts.by_ref().take(row.captions).flat_map(unit_length));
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

/// Zeros stay as they are.
pub fn unit_length(row: &[f32]) -> impl Iterator<Item = f32> {
    let length = row.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt().max(1e-8);
    row.iter().map(move |&value| (f64::from(value) / length) as f32)
}

/// None for the tower that the model lacks.
pub fn values(output: &Batch, name: &str) -> Result<Vec<f32>> {
    let flat = output.field(name).map(|rows| Vec::try_from(rows.f_reshape([-1])?));
    Ok(flat.transpose()?.unwrap_or_default())
}

struct Row {
    item: usize,
    captions: usize,
    is_last_window: bool,
}

/// Each micro-batch, and the rows of each.
type Call = (Vec<Batch>, Vec<Vec<Row>>);

struct Calls {
    stream: Stream,
    shape: ClipShape,
    batch_size: usize,
    most_captions: usize,
    /// A sample, and how many of its values earlier rows have.
    begun: Option<(Sample, usize)>,
    skipped: Vec<Skipped>,
}

impl Calls {
    fn next(&mut self, micro_batches: usize) -> Result<Option<Call>> {
        let batches = std::iter::from_fn(|| self.micro_batch().transpose());
        let call: Call = batches.take(micro_batches).collect::<Result<_>>()?;
        Ok((!call.0.is_empty()).then_some(call))
    }

    fn micro_batch(&mut self) -> Result<Option<(Batch, Vec<Row>)>> {
        let (mut pixels, mut captions, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        while rows.len() < self.batch_size {
            let Some((mut sample, start)) = self.next_window()? else { break };
            let end = start + self.shape.values();
            let is_last_window = end == sample.frames.len();
            pixels.extend_from_slice(&sample.frames[start..end]);
            sample.captions.truncate(self.most_captions);
            rows.push(Row { item: sample.item, captions: sample.captions.len(), is_last_window });
            captions.append(&mut sample.captions);
            self.begun = (!is_last_window).then_some((sample, end));
        }
        if rows.is_empty() {
            return Ok(None);
        }
        if captions.is_empty() {
            // A text tower needs an input. No row reads its output.
            captions.push(vec![0]);
        }
        Ok(Some((self.shape.micro_batch(&pixels, &captions)?, rows)))
    }

    fn next_window(&mut self) -> Result<Option<(Sample, usize)>> {
        while self.begun.is_none() {
            let Some(loaded) = self.stream.next().transpose()? else { break };
            self.skipped.extend(loaded.skipped);
            self.begun = loaded.sample.map(|sample| (sample, 0));
        }
        Ok(self.begun.take())
    }
}
