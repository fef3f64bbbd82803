//! FrozenInTime as a task for the training loop: its model, its first weights and its data.

mod blueprint;
mod clips;
pub mod embedding;
mod family;
mod feed;
mod first_weights;
mod loading;
mod matches;
pub mod published_sizes;

use std::ops::Range;

use anyhow::{Context, Result};
use baton_data::{Dataset, Fingerprint, Skipped};
use baton_runtime::{Model, Pipeline, TensorFile};
use baton_stages::frozen::Negatives;
use baton_stages::weights::Weights;
use baton_stages::{frozen, retrieval};
pub use blueprint::Blueprint;
use blueprint::most_captions;
use embedding::Embedded;
pub use loading::Batches;
use serde_json::{Value, json};
use tch::Tensor;

use crate::config::frozen::{FrozenConfig, METRIC_GROUPS, VALIDATION_LOSS};
use crate::config::{Config, Dialect, Use};
use crate::fault::{OrBadInput, bad_input};
use crate::fingerprints::{TRAINING_SET, VALIDATION_SET};
use crate::setup::Workload;
use crate::train::{Epoch, Inputs, Phase, Task, Validation};

/// Fetches and reads every file that a new run's model is made from.
pub fn fetch_model_files(config: &Config) -> Result<()> {
    let blueprint = Blueprint::open(config)?;
    blueprint.tokenizer()?;
    first_weights::read(config, &blueprint.model()?).map(drop)
}

/// A pair that is contrasted with no other has a loss of zero, and no gradient.
fn warn_of_no_negatives(config: &Config) -> Result<()> {
    let FrozenConfig { model, training, .. } = config.frozen()?;
    let in_update = training.batch_size * config.pipeline.micro_batches;
    let pairs = match model.negatives {
        Negatives::MicroBatch => training.batch_size,
        Negatives::RunInMicroBatch(run) | Negatives::RunInBatch(run) => {
            in_update.min(run.get() as usize)
        }
        _ => in_update,
    };
    if pairs == 1 {
        let other_way =
            if in_update > 1 { ", or set `loss.args.negatives` to \"batch\"" } else { "" };
        tracing::warn!(
            "each pair is contrasted with no other, so the loss is 0 and nothing is learned. Raise \
             `batch_size`{other_way}"
        );
    }
    Ok(())
}

pub struct FrozenTask<'a> {
    config: &'a Config,
    frozen: &'a FrozenConfig,
    blueprint: Blueprint<'a>,
    training: Option<Batches>,
    inference: Option<Batches>,
    /// How many of an item's captions are embedded.
    most_captions: usize,
}

impl<'a> FrozenTask<'a> {
    /// Fetches the text model's config and tokenizer, and opens the datasets.
    pub fn open(config: &'a Config) -> Result<Self> {
        warn_of_no_negatives(config)?;
        Self::with_sets(config, true, usize::MAX)
    }

    /// Leaves the training set alone, and takes up to `most_captions` of each item's captions.
    pub fn for_inference(config: &'a Config, most_captions: usize) -> Result<Self> {
        if config.frozen()?.inference.is_none() {
            return Err(
                config.fault("data_loader.inference", "it is missing, and names the set to run")
            );
        }
        config.check_paths(Use::Evaluation)?;
        Self::with_sets(config, false, most_captions)
    }

    pub fn inference_set(&self) -> Option<&Dataset> {
        self.inference.as_ref().map(Batches::dataset)
    }

    /// Hands over the inference set's items in order, and returns the files that were left out.
    pub fn embed(
        &self,
        pipeline: &mut Pipeline,
        take: impl FnMut(&Embedded) -> Result<()>,
    ) -> Result<Vec<Skipped>> {
        let (Some(set), Some(loader)) = (&self.inference, &self.frozen.inference) else {
            return Ok(Vec::new());
        };
        let per_call = self.config.pipeline.inference_micro_batches_per_call;
        let skipped = embedding::embed(pipeline, set, per_call, self.most_captions, take)?;
        if skipped.len() == set.len() {
            let (key, path, reason) = (&loader.key, skipped[0].path.display(), &skipped[0].reason);
            return Err(bad_input!(
                "no video of `{key}` can be read. The first is {path}: {reason}"
            ));
        }
        Ok(skipped)
    }

    fn with_sets(config: &'a Config, trains: bool, most_captions: usize) -> Result<Self> {
        let (frozen, blueprint) = (config.frozen()?, Blueprint::open(config)?);
        let tokenizer = blueprint.tokenizer()?;
        let open = |loader| Batches::open(loader, tokenizer.clone(), config.seed);
        let training = trains.then(|| open(&frozen.training)).transpose()?;
        let inference = frozen.inference.as_ref().map(open).transpose()?;
        Ok(Self { config, frozen, blueprint, training, inference, most_captions })
    }

    fn samples(&self) -> usize {
        self.training.as_ref().map_or(0, Batches::len)
    }

    fn samples_per_epoch(&self) -> usize {
        self.samples().min(self.frozen.max_samples_per_epoch)
    }
}

impl Task for FrozenTask<'_> {
    fn model(&self) -> Result<Model> {
        self.blueprint.model()
    }

    fn workloads(&self) -> Result<Vec<Workload>> {
        let epoch_samples = self.samples_per_epoch();
        let usual = |set: &Batches| Some(set.mean_tokens..=set.mean_tokens);
        let training =
            self.training.iter().map(|set| self.blueprint.training(&usual(set), epoch_samples));
        let inference = self.inference.iter().map(|set| {
            let captions = most_captions(set.dataset()).min(self.most_captions);
            self.blueprint.inference(&usual(set), set.len(), captions)
        });
        training.chain(inference).collect()
    }

    fn phases(&self) -> Vec<Phase> {
        let (FrozenConfig { training, optimizer, epochs, .. }, samples) =
            (self.frozen, self.samples_per_epoch());
        let updates = samples.div_ceil(training.batch_size * self.config.pipeline.micro_batches);
        let rate = optimizer.rate(updates as u64, *epochs);
        let phase = Phase::new(frozen::TRAIN, optimizer.adamw(), rate);
        vec![Phase { epochs: *epochs, epoch_samples: Some(samples), ..phase }]
    }

    fn first_weights(&self, model: &Model) -> Result<Weights> {
        first_weights::read(self.config, model)
    }

    fn weights_in(&self, model: &Model, file: &TensorFile) -> Result<Weights> {
        frozen::weights::checkpoint(model, file, self.frozen.inflation).or_bad_input()
    }

    fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let path = &self.blueprint.text_config;
        let sizes = std::fs::read(path).with_context(|| path.display().to_string())?;
        Ok(vec![
            ("text/config.json".to_owned(), sizes),
            ("text/tokenizer.json".to_owned(), self.blueprint.tokenizer_file()?.json),
        ])
    }

    fn data_sizes(&self) -> Vec<(String, Value)> {
        vec![("the size of the training set".to_owned(), self.samples().into())]
    }

    fn fingerprints(&self) -> Result<Vec<(String, Fingerprint)>> {
        let training = self.training.iter().map(|set| (TRAINING_SET, set.dataset().fingerprint()));
        let inference = self.inference.iter().zip(&self.frozen.inference).map(|(set, loader)| {
            let (transform, frozen) = (&loader.transform, self.frozen);
            let monitor = self.config.trainer.monitor.as_ref();
            let is_by_loss = monitor.is_some_and(|monitor| monitor.group == VALIDATION_LOSS[0]);
            let scoring = json!([
                [loader.frames, transform.center_crop],
                loader.window_stride,
                [transform.norm_mean, transform.norm_std],
                frozen.ties == retrieval::Ties::Published,
                is_by_loss.then_some((frozen.validation_loss_pairs, frozen.model.temperature)),
            ]);
            (VALIDATION_SET, set.dataset().fingerprint().with(scoring.to_string()))
        });
        Ok(training.chain(inference).map(|(name, it)| (name.to_owned(), it)).collect())
    }

    fn epoch_samples(&self, _: Epoch) -> Result<usize> {
        Ok(self.samples_per_epoch())
    }

    fn updates(
        &self,
        epoch: Epoch,
        positions: Range<usize>,
        pipeline: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + '_>> {
        let reads = pipeline.reads(frozen::TRAIN, frozen::CLIPS)?;
        let micro_batches = self.config.pipeline.micro_batches;
        let updates = self
            .training
            .as_ref()
            .map(|set| set.updates(epoch.number, positions, micro_batches, &reads));
        Ok(Box::new(updates.into_iter().flatten()))
    }

    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some(set) = &self.inference else { return Ok(None) };
        let (mut texts, mut videos, mut items) = (Vec::new(), Vec::new(), Vec::new());
        let (mut caption_counts, mut first_captions) = (Vec::new(), Vec::new());
        let skipped = self.embed(pipeline, |item| {
            items.push(item.item);
            first_captions.push((texts.len() / item.video.len()) as i64);
            caption_counts.push(item.texts.len() / item.video.len());
            texts.extend_from_slice(&item.texts);
            videos.extend_from_slice(&item.video);
            Ok(crate::signals::check()?)
        })?;
        let (config, width) = (self.frozen, self.blueprint.sizes.projection_dim);
        let [text, video] = [texts, videos].map(|rows| Tensor::from_slice(&rows).view([-1, width]));
        let scores = retrieval::score(&text, &video, &caption_counts, config.ties)?;
        let mut metrics = json!({});
        for (group, figures) in
            METRIC_GROUPS.into_iter().zip([scores.text_to_video, scores.video_to_text])
        {
            if config.metrics.contains(&group) {
                let figures = match config.dialect {
                    Dialect::Graphcore => figures,
                    Dialect::Original => figures.with_plain_mean(),
                };
                metrics[group] = Value::from_iter(figures.iter());
            }
        }
        let text = text.f_index_select(0, &Tensor::from_slice(&first_captions))?;
        if let (Some(pairs), [group, name]) = (config.validation_loss_pairs, VALIDATION_LOSS) {
            let temperature = config.model.temperature;
            metrics[group][name] =
                retrieval::validation_loss(&text, &video, pairs, temperature)?.into();
        }
        let queries = matches::of_some_captions(set.dataset(), &items, &text, &video)?;
        Ok(Some(Validation { metrics, items: items.len(), skipped, queries }))
    }
}
