//! Makes FrozenInTime a task for the training loop, with its model, its first weights and its data.

use anyhow::{Context, Result};
use baton_data::{Dataset, Skipped};
use baton_runtime::{Model, Pipeline, TensorFile};
use baton_stages::frozen_in_time::Negatives;
use baton_stages::weights::Unread;
use baton_stages::{frozen_in_time, retrieval};
use baton_trainer::error::OrBadInput;
use baton_trainer::fingerprints::TRAINING_SET;
use baton_trainer::{
    DataSummary, Epoch, Job, Phase, Task, TaskSpec, Updates, Use, Validation, bad_input,
};
use serde_json::{Value, json};
use tch::Tensor;

use super::architecture::{Architecture, captions_per_clip, most_captions};
use super::config::{Dialect, FrozenInTimeConfig, METRIC_GROUPS, VALIDATION_LOSS};
use super::embedding::Embedded;
use super::loading::Batches;
use super::{embedding, first_weights, matches};

/// A run keeps the text model's sizes and tokenizer under these names.
pub const KEPT_FILES: [&str; 2] = ["text/config.json", "text/tokenizer.json"];

pub fn open(job: &Job, purpose: Use) -> Result<Box<dyn Task + '_>> {
    Ok(Box::new(RetrievalTask::open(job, purpose, usize::MAX)?))
}

pub fn run_samples(job: &Job) -> Result<Vec<f64>> {
    let FrozenInTimeConfig { training: loader, max_samples_per_epoch, epochs, .. } =
        FrozenInTimeConfig::of(job)?;
    let most = *max_samples_per_epoch;
    let per_epoch = match Dataset::open(&loader.source, loader.split) {
        Ok(dataset) => loader.subsampled(dataset, job.seed).len().min(most),
        Err(error) if most == usize::MAX => {
            return Err(bad_input!("{error}\nOr give --samples"));
        }
        Err(_) => {
            tracing::warn!(
                "the training set cannot be read, so an epoch counts as `max_samples_per_epoch`"
            );
            most
        }
    };
    Ok(vec![per_epoch as f64 * *epochs as f64])
}

/// Warns if each pair is contrasted with no other, which gives a loss of zero and no gradient.
fn warn_of_no_negatives(job: &Job) -> Result<()> {
    let FrozenInTimeConfig { model, training, .. } = FrozenInTimeConfig::of(job)?;
    let in_update = training.batch_size * job.pipeline.micro_batches;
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

pub struct RetrievalTask<'a> {
    job: &'a Job,
    settings: &'a FrozenInTimeConfig,
    architecture: Architecture<'a>,
    training: Option<Batches>,
    inference: Option<Batches>,
    /// At most this many of an item's captions are embedded.
    most_captions: usize,
}

impl<'a> RetrievalTask<'a> {
    /// Fetches the text model's config, and for all but a plan its tokenizer and the datasets. It embeds
    /// up to `most_captions` of each item's captions.
    pub fn open(job: &'a Job, purpose: Use, most_captions: usize) -> Result<Self> {
        let (settings, trains) =
            (FrozenInTimeConfig::of(job)?, !matches!(purpose, Use::Evaluation | Use::Plan));
        if purpose == Use::Evaluation && settings.inference.is_none() {
            return Err(
                job.fault("data_loader.inference", "it is missing, and names the set to run")
            );
        }
        trains.then(|| warn_of_no_negatives(job)).transpose()?;
        let (architecture, mut training, mut inference) = (Architecture::open(job)?, None, None);
        if purpose != Use::Plan {
            let tokenizer = architecture.tokenizer()?;
            let open = |loader| Batches::open(job, loader, tokenizer.clone());
            training = trains.then(|| open(&settings.training)).transpose()?;
            inference = settings.inference.as_ref().map(open).transpose()?;
        }
        Ok(Self { job, settings, architecture, training, inference, most_captions })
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
        let (Some(set), Some(loader)) = (&self.inference, &self.settings.inference) else {
            return Ok(Vec::new());
        };
        let skipped = embedding::embed(self.job, pipeline, set, self.most_captions, take)?;
        if skipped.len() == set.len() {
            let (key, path, reason) = (&loader.key, skipped[0].path.display(), &skipped[0].reason);
            return Err(bad_input!(
                "no video of `{key}` can be read. The first is {path}: {reason}"
            ));
        }
        Ok(skipped)
    }

    fn samples_per_epoch(&self) -> Option<usize> {
        Some(self.training.as_ref()?.len().min(self.settings.max_samples_per_epoch))
    }
}

impl Task for RetrievalTask<'_> {
    /// A set that is not open counts as full-sized.
    fn spec(&self) -> Result<TaskSpec> {
        let Self { job, settings, architecture, training, inference, .. } = self;
        let usual = |set: &Option<Batches>| {
            set.as_ref().map(|set| set.mean_tokens..=set.mean_tokens).or(job.usual_tokens.clone())
        };
        let (samples, optimizer) = (self.samples_per_epoch(), &settings.optimizer);
        let update = architecture.training(&usual(training), samples.unwrap_or(usize::MAX))?;
        let mut phase = Phase::new(update, optimizer.adamw.clone(), optimizer.schedule.clone());
        (phase.epochs, phase.epoch_samples) = (settings.epochs, samples);
        let (items, captions) = match inference {
            Some(set) => (set.len(), Some(most_captions(set.dataset()).min(self.most_captions))),
            None => (usize::MAX, captions_per_clip(settings)),
        };
        let mut spec = TaskSpec::new(architecture.model()?, vec![phase]);
        let scoring = architecture.inference(&usual(inference), items, captions.unwrap_or(1))?;
        spec.inference.push(scoring);
        spec.validates = settings.inference.is_some();
        Ok(spec)
    }

    fn with_batch(&self, samples: usize, rows: usize) -> Option<serde_json::Value> {
        self.settings.with_batch(self.job, samples, rows)
    }

    fn find_weights(&self, model: &Model, file: Option<&TensorFile>) -> Result<Unread> {
        let Some(file) = file else { return first_weights::find(self.job, model) };
        frozen_in_time::weights::find_checkpoint(model, file, self.settings.inflation)
            .or_bad_input()
    }

    fn data(&self) -> Result<DataSummary> {
        let Self { settings, architecture, training, .. } = self;
        let mut data = DataSummary::default();
        let size = training.as_ref().map_or(0, Batches::len);
        data.sizes.push(("the size of the training set".to_owned(), size));
        let contents = training.iter().map(|set| set.dataset().fingerprint().to_string());
        data.fingerprints.extend(contents.map(|it| (TRAINING_SET.to_owned(), it)));
        if let Some((set, loader)) = self.inference.as_ref().zip(settings.inference.as_ref()) {
            let monitor = self.job.trainer().monitor.as_ref();
            let is_by_loss = monitor.is_some_and(|monitor| monitor.group == VALIDATION_LOSS[0]);
            let scoring = json!([
                [loader.frames, loader.transform.center_crop],
                loader.window_stride,
                [loader.transform.norm_mean, loader.transform.norm_std],
                settings.ties == retrieval::Ties::Published,
                is_by_loss.then_some((settings.validation_loss_pairs, settings.model.temperature)),
            ]);
            data.validation_fingerprint =
                Some(set.dataset().fingerprint().with(scoring.to_string()).to_string());
        }
        let path = &architecture.text_config;
        let sizes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let kept = [sizes, architecture.tokenizer_file()?.json];
        data.files = KEPT_FILES.map(String::from).into_iter().zip(kept).collect();
        Ok(data)
    }

    fn updates(&self, epoch: Epoch, from: usize, pipeline: &Pipeline) -> Result<Updates<'_>> {
        let reads = pipeline.reads(frozen_in_time::TRAIN, frozen_in_time::CLIPS)?;
        let training = self.training.as_ref().zip(self.samples_per_epoch());
        let (set, end) = training.context("the task has no training set")?;
        let updates = set.updates(epoch.number, from..end, self.job.pipeline.micro_batches, &reads);
        Ok(Updates::new(end, updates))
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
            Ok(())
        })?;
        let (config, width) = (self.settings, self.architecture.sizes.projection_dim);
        let [text, video] = [texts, videos].map(|rows| Tensor::from_slice(&rows).view([-1, width]));
        let scores = retrieval::score(&text, &video, &caption_counts, config.ties)?;
        let mut metrics = json!({});
        let directions = [scores.text_to_video, scores.video_to_text];
        for (group, figures) in METRIC_GROUPS.into_iter().zip(directions) {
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
        let mut validation = Validation::new(metrics, items.len());
        let queries = matches::of_some_captions(set.dataset(), &items, &text, &video)?;
        validation.details = (!queries.is_empty()).then(|| json!({"queries": queries}));
        validation.skipped = skipped;
        Ok(Some(validation))
    }
}
