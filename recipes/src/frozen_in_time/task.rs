//! Makes FrozenInTime a task for the training loop, with its model, its first weights and its data.

use anyhow::{Context, Result};
use baton_data::{Dataset, Skipped, Source};
use baton_runtime::{Model, Pipeline, TensorFile, UpdateReport};
use baton_stages::frozen_in_time::{self, Negatives};
use baton_stages::weights::Unread;
use baton_trainer::error::OrBadInput;
use baton_trainer::fingerprints::TRAINING_SET;
use baton_trainer::text::own_command;
use baton_trainer::{DataSummary, Epoch, Job, Task, TaskSpec, Updates, Use, Validation, bad_input};

use super::architecture::{Architecture, captions_per_clip};
use super::config::{FrozenInTimeConfig, image_text};
use super::embedding::Embedded;
use super::loading::Batches;
use super::mix::Mix;
use super::{first_weights, validation};

/// A run keeps the text model's sizes and tokenizer under these names.
pub const KEPT_FILES: [&str; 2] = ["text/config.json", "text/tokenizer.json"];

pub fn open(job: &Job, purpose: Use) -> Result<Box<dyn Task + '_>> {
    Ok(Box::new(RetrievalTask::open(job, purpose, usize::MAX)?))
}

pub fn run_samples(job: &Job) -> Result<Vec<f64>> {
    let FrozenInTimeConfig { training, max_samples_per_epoch, epochs, .. } =
        FrozenInTimeConfig::of(job)?;
    let most = *max_samples_per_epoch;
    let sizes = training.iter().map(|loader| Ok(loader.dataset(job.seed)?.len()));
    let per_epoch = match sizes.collect::<Result<Vec<_>>>() {
        Ok(sizes) => Mix::of(job, &sizes)?.samples(),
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
    let rows = training.iter().map(|loader| loader.batch_size).min().unwrap_or(1);
    let in_update = rows * job.pipeline.micro_batches;
    let pairs = match model.negatives {
        Negatives::MicroBatch => rows,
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
    /// These have a set for each loader, or none if they are not needed.
    training: Vec<Batches>,
    inference: Vec<Batches>,
    /// At most this many of an item's captions are embedded.
    most_captions: usize,
}

impl<'a> RetrievalTask<'a> {
    /// Fetches the text model's config, and for all but a plan its tokenizer and the datasets. It embeds
    /// up to `most_captions` of each item's captions.
    pub fn open(job: &'a Job, purpose: Use, most_captions: usize) -> Result<Self> {
        let (settings, trains) =
            (FrozenInTimeConfig::of(job)?, !matches!(purpose, Use::Evaluation | Use::Plan));
        if purpose == Use::Evaluation && settings.inference.is_empty() {
            return Err(
                job.fault("data_loader.inference", "it is missing, and names the set to run")
            );
        }
        trains.then(|| warn_of_no_negatives(job)).transpose()?;
        let is_uncaptioned = |source: &Source| {
            matches!(source, Source::ImageDirectory(_) | Source::VideoDirectory(_))
        };
        for loader in settings.training.iter().filter(|it| trains && is_uncaptioned(&it.source)) {
            tracing::warn!(
                "the set of `{}` has no captions, so there is nothing to learn from it",
                loader.key
            );
        }
        let (architecture, mut training, mut inference) =
            (Architecture::open(job)?, Vec::new(), Vec::new());
        if purpose != Use::Plan {
            let tokenizer = architecture.tokenizer()?;
            let open =
                |loader| Batches::open(job, loader, settings.training.len() > 1, tokenizer.clone());
            training =
                settings.training.iter().filter(|_| trains).map(open).collect::<Result<_>>()?;
            inference = settings.inference.iter().map(open).collect::<Result<_>>()?;
        }
        Ok(Self { job, settings, architecture, training, inference, most_captions })
    }

    pub fn inference_set(&self) -> Option<&Dataset> {
        self.inference.first().map(Batches::dataset)
    }

    /// Hands over the inference set's items in order, and returns the files that were left out.
    pub fn embed(
        &self,
        pipeline: &mut Pipeline,
        take: impl FnMut(&Embedded) -> Result<()>,
    ) -> Result<Vec<Skipped>> {
        let Some(set) = self.inference.first() else { return Ok(Vec::new()) };
        validation::embed(self.job, pipeline, set, self.most_captions, take)
    }

    /// Returns the turns of an epoch, if the training sets are open.
    fn mix(&self) -> Result<Option<Mix>> {
        let sizes = Vec::from_iter(self.training.iter().map(Batches::len));
        (!sizes.is_empty()).then(|| Mix::of(self.job, &sizes)).transpose()
    }

    fn updates_for(&self, epoch: Epoch, from: usize, reads: &[bool]) -> Result<Updates<'_>> {
        let mix = self.mix()?.context("the task has no training set")?;
        let micro_batches = self.job.pipeline.micro_batches;
        let of_loader = |loader: usize, positions| {
            self.training[loader].updates(epoch.number, positions, micro_batches, reads)
        };
        Ok(Updates::new(mix.samples(), mix.updates(from, of_loader)?))
    }
}

impl Task for RetrievalTask<'_> {
    /// A set that is not open counts as full-sized.
    fn spec(&self) -> Result<TaskSpec> {
        let Self { job, settings, architecture, training, inference, .. } = self;
        let usual = |sets: &[Batches]| {
            sets.iter()
                .map(|set| set.mean_tokens)
                .max()
                .map(|tokens| tokens..=tokens)
                .or(job.usual_tokens.clone())
        };
        let (mix, model) = (self.mix()?, architecture.model()?);
        let samples = mix.as_ref().map(Mix::samples);
        let mut phase =
            architecture.phase(&model, &usual(training), samples.unwrap_or(usize::MAX))?;
        (phase.epochs, phase.epoch_samples) = (settings.epochs, samples);
        phase.epoch_updates = mix.and_then(|mix| mix.turns());
        let items = inference.iter().map(Batches::len).max().unwrap_or(usize::MAX);
        let captions = match inference.iter().map(|set| set.dataset().most_captions()).max() {
            Some(most) => Some(most.min(self.most_captions)),
            None => captions_per_clip(settings, job.seed),
        };
        let mut spec = TaskSpec::new(model, vec![phase]);
        let scoring = architecture.inference(&usual(inference), items, captions.unwrap_or(1))?;
        spec.inference.push(scoring);
        spec.validates = !settings.inference.is_empty();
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
        let Self { architecture, training, .. } = self;
        let mut data = DataSummary::default();
        data.sizes.push((
            "the size of the training set".to_owned(),
            training.iter().map(Batches::len).sum(),
        ));
        for (number, set) in training.iter().enumerate() {
            let name = if number == 0 {
                TRAINING_SET.to_owned()
            } else {
                format!("the set of loader {number}")
            };
            data.fingerprints.push((name, set.dataset().fingerprint().to_string()));
        }
        data.validation_fingerprint = validation::fingerprint(self.job, &self.inference)?;
        let path = &architecture.text_config;
        let sizes = std::fs::read(path).with_context(|| path.display().to_string())?;
        let kept = [sizes, architecture.tokenizer_file()?.json];
        data.files = KEPT_FILES.map(String::from).into_iter().zip(kept).collect();
        if self.settings.is_image_text {
            let further =
                image_text::further_files(&self.settings.text.model, architecture.sizes.towers)?;
            data.files
                .extend(further.into_iter().map(|(name, bytes)| (format!("text/{name}"), bytes)));
        }
        Ok(data)
    }

    fn updates(&self, epoch: Epoch, from: usize, pipeline: &Pipeline) -> Result<Updates<'_>> {
        let reads = pipeline.reads(frozen_in_time::TRAIN, frozen_in_time::CLIPS)?;
        self.updates_for(epoch, from, &reads)
    }

    /// The first rank of each replica stands in for the one that has the patch embedding.
    fn updates_without_pipeline(&self, epoch: Epoch) -> Result<Option<Updates<'_>>> {
        let (ranks, replicas) = (&self.job.session.ranks, self.job.session.machine.replicas);
        let replicas = replicas.map_or(1, |count| usize::from(count.get()));
        let reads = |replica| replica * ranks.size() / replicas == ranks.rank();
        self.updates_for(epoch, 0, &Vec::from_iter((0..replicas).map(reads))).map(Some)
    }

    fn loading_advice(&self) -> String {
        let (loaders, cores) = (&self.settings.training, num_cpus::get());
        let are_shards = loaders.iter().all(|it| matches!(it.source, Source::WebDataset { .. }));
        let file = self.job.file.to_string_lossy();
        let prepare = own_command(&["prepare", &file, "--out", "shards"]);
        let threads = loaders.iter().find(|loader| loader.workers < cores).map(|loader| {
            format!(
                ", or raise `{}.num_workers` from {} towards {cores}",
                loader.key, loader.workers
            )
        });
        let threads = threads.unwrap_or_default();
        match are_shards {
            true => format!(
                "Give the job more cores{threads}. Shards of large videos load faster after `{prepare}`"
            ),
            false => format!("Train on the shards that `{prepare}` writes{threads}"),
        }
    }

    fn figures(&self, report: &UpdateReport) -> Vec<(&'static str, f64)> {
        let learned = |name: &str| report.loss_parameters.get(name).copied();
        let temperature =
            learned("logit_scale").map_or(self.settings.model.temperature, |it| (-it).exp());
        let bias = learned("logit_bias").map(|bias| ("logit_bias", bias));
        [("temperature", temperature)].into_iter().chain(bias).collect()
    }

    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        validation::run(self.job, pipeline, &self.inference, self.most_captions)
    }
}
