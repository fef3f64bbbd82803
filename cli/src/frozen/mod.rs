//! FrozenInTime as a task for the training loop: its model, its first weights and its data.

mod first_weights;
mod loading;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_data::{Tokenizer, model_file};
use baton_runtime::{Model, Pipeline};
use baton_stages::{frozen, retrieval};
use loading::Batches;
use serde_json::{Map, Value};
use tch::Tensor;

use crate::config::Config;
use crate::config::frozen::METRIC_GROUPS;
use crate::console;
use crate::fault::bad_input;
use crate::train::{Inputs, Task, Validation};

const TEXT_FILES: [&str; 2] = ["config.json", "tokenizer.json"];
const TEXT_MODEL: &str = "arch.args.text_params.model";

pub struct FrozenTask<'a> {
    config: &'a Config,
    sizes: frozen::Config,
    /// Where each of `TEXT_FILES` is.
    text_files: [PathBuf; 2],
    training: Batches,
    inference: Option<Batches>,
}

impl<'a> FrozenTask<'a> {
    /// Fetches the text model's config and tokenizer, and opens the datasets.
    pub fn open(config: &'a Config) -> Result<Self> {
        let frozen = &config.frozen;
        let [text_config, tokenizer] = TEXT_FILES.map(|name| {
            model_file(&frozen.text.model, name).map_err(|error| config.fault(TEXT_MODEL, error))
        });
        let text_files = [text_config?, tokenizer?];
        let mut sizes = frozen.model.clone();
        frozen.text.size(&mut sizes.text, &text_files[0])?;
        let open = |loader| {
            let tokenizer = Tokenizer::open(&text_files[1], sizes.text.max_tokens as usize)?;
            let (tokens, rows) = (tokenizer.vocabulary_size(), sizes.text.vocabulary);
            if tokens as i64 > rows {
                let fault =
                    format!("its tokenizer has {tokens} tokens, but its `vocab_size` is {rows}");
                return Err(config.fault(TEXT_MODEL, fault));
            }
            Batches::open(loader, tokenizer, config.seed)
        };
        let (training, inference) =
            (open(&frozen.training)?, frozen.inference.as_ref().map(open).transpose()?);
        Ok(Self { config, sizes, text_files, training, inference })
    }
}

impl Task for FrozenTask<'_> {
    fn model(&self) -> Result<Model> {
        let mut model =
            frozen::model(&self.sizes).map_err(|error| self.config.fault(TEXT_MODEL, error))?;
        for group in &self.config.frozen.freeze {
            model.freeze(group).map_err(|error| self.config.fault("arch.args.freeze", error))?;
        }
        Ok(model)
    }

    fn training_graph(&self) -> &str {
        frozen::TRAIN
    }

    fn first_weights(&self, model: &Model) -> Result<Vec<(String, Tensor)>> {
        Ok(first_weights::read(self.config, model)?.into_iter().collect())
    }

    fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let read = |(name, path): (&str, &PathBuf)| {
            let contents = std::fs::read(path).with_context(|| path.display().to_string())?;
            Ok((format!("text/{name}"), contents))
        };
        TEXT_FILES.into_iter().zip(&self.text_files).map(read).collect()
    }

    fn samples(&self) -> usize {
        self.training.len()
    }

    fn micro_batch_rows(&self) -> usize {
        self.config.frozen.training.batch_size
    }

    fn updates(
        &self,
        epoch: u64,
        positions: Range<usize>,
    ) -> Box<dyn Iterator<Item = Result<Inputs>>> {
        let groups = self.training.groups(epoch, positions, self.config.pipeline.micro_batches, 1);
        Box::new(groups.map(|group| Ok(group?.inputs)))
    }

    fn validate(&self, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some(inference) = &self.inference else { return Ok(None) };
        let per_call = self.config.pipeline.inference_micro_batches_per_call;
        let (mut texts, mut videos, mut caption_counts, mut skipped) =
            (vec![], vec![], vec![], vec![]);
        let bar = console::bar("validating", 0, inference.len() as u64);
        for group in inference.groups(0, 0..inference.len(), per_call, usize::MAX) {
            let group = group?;
            if !group.inputs.batches.is_empty() {
                for output in pipeline.forward(frozen::EMBED, &group.inputs.batches)? {
                    texts.extend(output.field("text").map(retrieval::unit_rows));
                    videos.extend(output.field("video").map(retrieval::unit_rows));
                }
            }
            caption_counts.extend(group.caption_counts);
            skipped.extend(group.inputs.skipped);
            bar.inc(group.inputs.positions as u64);
        }
        if let (true, Some(first)) = (videos.is_empty(), skipped.first()) {
            let (path, reason) = (first.path.display(), &first.reason);
            return Err(bad_input!(
                "no video of `data_loader.inference` can be read. The first is {path}: {reason}"
            ));
        }
        let (text, video) = (Tensor::f_cat(&texts, 0)?, Tensor::f_cat(&videos, 0)?);
        let scores = retrieval::score(&text, &video, &caption_counts, self.config.trainer.ties)?;
        let mut metrics = Map::new();
        for (group, figures) in
            METRIC_GROUPS.into_iter().zip([scores.text_to_video, scores.video_to_text])
        {
            if self.config.frozen.metrics.contains(&group) {
                metrics.insert(group.to_owned(), Value::from_iter(figures.iter()));
            }
        }
        Ok(Some(Validation { metrics: metrics.into(), items: caption_counts.len(), skipped }))
    }
}
