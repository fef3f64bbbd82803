//! FrozenInTime as a task for the training loop: its model, its first weights and its data.

mod blueprint;
mod first_weights;
mod loading;

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result};
use baton_data::Tokenizer;
use baton_runtime::{Model, Pipeline};
use baton_stages::{frozen, retrieval};
pub use blueprint::{Blueprint, captions_per_clip};
use blueprint::{TEXT_MODEL, text_file};
use loading::Batches;
use serde_json::{Map, Value};
use tch::Tensor;

use crate::config::Config;
use crate::config::frozen::METRIC_GROUPS;
use crate::console;
use crate::fault::bad_input;
use crate::setup::Workload;
use crate::train::{Inputs, Task, Validation};

pub struct FrozenTask<'a> {
    config: &'a Config,
    blueprint: Blueprint<'a>,
    tokenizer: PathBuf,
    training: Batches,
    inference: Option<Batches>,
}

impl<'a> FrozenTask<'a> {
    /// Fetches the text model's config and tokenizer, and opens the datasets.
    pub fn open(config: &'a Config) -> Result<Self> {
        let frozen = &config.frozen;
        let (blueprint, tokenizer) =
            (Blueprint::open(config)?, text_file(config, "tokenizer.json")?);
        let sizes = &blueprint.sizes;
        let open = |loader| {
            let tokenizer = Tokenizer::open(&tokenizer, sizes.text.max_tokens as usize)?;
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
        Ok(Self { config, blueprint, tokenizer, training, inference })
    }
}

impl Task for FrozenTask<'_> {
    fn model(&self) -> Result<Model> {
        self.blueprint.model()
    }

    fn workloads(&self, epoch_samples: usize) -> Result<Vec<Workload>> {
        let usual = |set: &Batches| Some(set.mean_tokens..=set.mean_tokens);
        let training = self.blueprint.training(&usual(&self.training), epoch_samples);
        let inference =
            |set| self.blueprint.inference(&usual(set), set.len(), set.most_captions_per_clip());
        [training].into_iter().chain(self.inference.as_ref().map(inference)).collect()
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
        [("config.json", &self.blueprint.text_config), ("tokenizer.json", &self.tokenizer)]
            .into_iter()
            .map(read)
            .collect()
    }

    fn samples(&self) -> usize {
        self.training.len()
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
