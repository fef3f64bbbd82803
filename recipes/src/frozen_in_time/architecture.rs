//! Describes FrozenInTime without data or weights, which is all that planning and benchmarking need.

use std::path::PathBuf;

use anyhow::Result;
use baton_data::{Source, Split, Tokenizer, TokenizerFile, model_file};
use baton_runtime::{Model, TensorFile};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::weights::{Inflation, find_checkpoint};
use baton_stages::weights::Unread;
use baton_torch_ext::random;
use baton_trainer::error::OrBadInput;
use baton_trainer::setup::scatter;
use baton_trainer::{Example, Job, Phase, Workload, bad_input};
use tch::{Kind, Tensor};

use super::config::image_text::{self, Padding};
use super::config::{FrozenInTimeConfig, LoaderConfig};
use super::parts;
use crate::model::Tokens;

pub struct Architecture<'a> {
    pub job: &'a Job,
    pub settings: &'a FrozenInTimeConfig,
    pub sizes: frozen_in_time::Config,
    /// This is the text model's `config.json`.
    pub text_config: PathBuf,
}

impl<'a> Architecture<'a> {
    pub fn open(job: &'a Job) -> Result<Self> {
        let settings = FrozenInTimeConfig::of(job)?;
        let text_config = model_file(&settings.text.model, "config.json")
            .map_err(|error| job.fault(settings.text_model_key(), error))?;
        let mut sizes = settings.model.clone();
        if !settings.is_image_text {
            settings.text.size(&mut sizes, &text_config)?;
        }
        Ok(Self { job, settings, sizes, text_config })
    }

    fn fault(&self, what: impl std::fmt::Display) -> anyhow::Error {
        self.job.fault(self.settings.text_model_key(), what)
    }

    pub fn model(&self) -> Result<Model> {
        let mut model = frozen_in_time::model(&self.sizes).map_err(|error| self.fault(error))?;
        parts::freeze(self.job, &mut model).map(|()| model)
    }

    /// Describes one tower, and finds its weights in a checkpoint's `file`.
    pub fn tower(
        &self,
        tower: frozen_in_time::Tower,
        file: &TensorFile,
    ) -> Result<(Model, Unread)> {
        let model = frozen_in_time::tower(&self.sizes, tower).map_err(|error| self.fault(error))?;
        with_weights(model, file, self.settings.inflation)
    }

    pub fn tokenizer_file(&self) -> Result<TokenizerFile> {
        let source = &self.settings.text.model;
        let file = match self.settings.is_image_text {
            true => image_text::tokenizer(source),
            false => TokenizerFile::of_model(source).map_err(Into::into),
        };
        file.map_err(|error| self.fault(format!("{error:#}")))
    }

    /// Returns the tokenizer, with the id that it pads captions with, if it does.
    pub fn tokenizer_and_padding(&self) -> Result<(Tokenizer, Option<u32>)> {
        let text = &self.sizes.text;
        let tokenizer = Tokenizer::new(&self.tokenizer_file()?, text.max_tokens as usize)?;
        let pad_id = match &self.settings.padding {
            None => None,
            Some(Padding::Id(id)) => Some(*id),
            Some(Padding::Token(token)) => Some(tokenizer.id_of(token).ok_or_else(|| {
                self.fault(format!("its tokenizer lacks its `pad_token`, {token:?}"))
            })?),
        };
        let tokens = tokenizer.vocabulary_size().max(pad_id.map_or(0, |id| id as usize + 1));
        if tokens as i64 > text.vocabulary {
            let rows = text.vocabulary;
            return Err(self.fault(format!(
                "its tokenizer has {tokens} tokens, but its `vocab_size` is {rows}"
            )));
        }
        Ok((pad_id.into_iter().fold(tokenizer, Tokenizer::padded_with), pad_id))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(self.tokenizer_and_padding()?.0)
    }

    /// Describes the training of this `model`, in updates of no more than `samples`.
    pub fn phase(&self, model: &Model, tokens: &Tokens, samples: usize) -> Result<Phase> {
        let (update, optimizer) =
            (self.training(tokens, samples)?, parts::optimizer(self.job, model)?);
        Ok(Phase::new(update, optimizer, self.settings.optimizer.schedule.clone()))
    }

    /// Describes one update, of no more than `samples`.
    fn training(&self, tokens: &Tokens, samples: usize) -> Result<Workload> {
        let counts = [self.job.pipeline.micro_batches, samples, 1];
        let loaders = &self.settings.training;
        Ok(self
            .workload(frozen_in_time::TRAIN, loaders, counts, tokens)?
            .of_at_most(loaders[0].update_samples))
    }

    /// Describes one call's micro-batches, of no more than `samples`. Without an inference loader,
    /// they have the shapes of training.
    pub fn inference(
        &self,
        tokens: &Tokens,
        samples: usize,
        captions_per_clip: usize,
    ) -> Result<Workload> {
        let (loaders, pipeline) = (self.settings.inference_or_training(), &self.job.pipeline);
        // Each window of a clip is a row.
        let samples =
            if loaders.iter().any(|it| it.window_stride.is_some()) { usize::MAX } else { samples };
        let counts = [pipeline.inference_micro_batches_per_call, samples, captions_per_clip];
        self.workload(frozen_in_time::EMBED, loaders, counts, tokens)
    }

    /// Describes work that has the most rows and the most frames of any of the `loaders`.
    fn workload(
        &self,
        graph: &'static str,
        loaders: &[LoaderConfig],
        [micro_batches, samples, captions_per_clip]: [usize; 3],
        tokens: &Tokens,
    ) -> Result<Workload> {
        let (longest, vocabulary) =
            (self.sizes.text.max_tokens as usize, self.sizes.text.vocabulary as usize);
        let tokens = tokens.clone().filter(|_| self.settings.padding.is_none());
        let tokens = tokens.unwrap_or(longest..=longest);
        if *tokens.end() > longest {
            return Err(bad_input!(
                "--caption-tokens goes up to {}, but `max_length` is {longest}",
                tokens.end()
            ));
        }
        let most = |size: fn(&LoaderConfig) -> usize| loaders.iter().map(size).max().unwrap_or(1);
        let rows = most(|loader| loader.batch_size).min(samples);
        let side = self.sizes.video.image_size;
        let shape = [rows as i64, most(|loader| loader.frames) as i64, 3, side, side];
        let sends_bytes = loaders.iter().all(|loader| loader.transform.split == Split::Training);
        let kind =
            if graph == frozen_in_time::TRAIN && sends_bytes { Kind::Uint8 } else { Kind::Float };
        let (low, high) = if kind == Kind::Uint8 { (0.0, 256.0) } else { (-2.0, 2.0) };
        let generate = move |example: Example| {
            let number = if let Example::Typical(number) = example { number } else { 0 };
            let captions = rows * captions_per_clip;
            let caption = |index: usize| {
                let length = match example {
                    Example::Largest => longest,
                    Example::Typical(_) => tokens.start() + scatter(index, tokens.clone().count()),
                };
                let id = |position: usize| scatter(index * longest + position, vocabulary) as u32;
                (0..length).map(id).collect()
            };
            let captions: Vec<_> =
                (number * captions..(number + 1) * captions).map(caption).collect();
            let clips = Tensor::f_empty(shape, tch::kind::FLOAT_CPU)?;
            let clips = random::uniform(clips, number as u64, low, high)?.f_to_kind(kind)?;
            Ok(frozen_in_time::batch(&captions, clips)?)
        };
        let input_bytes = kind.elt_size_in_bytes() as u64 * shape.iter().product::<i64>() as u64;
        let micro_batches = micro_batches.min(samples.div_ceil(rows));
        Ok(Workload::new(graph, [micro_batches, rows], input_bytes, generate))
    }
}

/// Finds all of a model's weights in a checkpoint's `file`, so that none needs to be drawn.
pub fn with_weights(
    mut model: Model,
    file: &TensorFile,
    inflation: Inflation,
) -> Result<(Model, Unread)> {
    model.skip_initialisation();
    let weights = find_checkpoint(&model, file, inflation).or_bad_input()?;
    Ok((model, weights))
}

/// Returns the most captions that a clip of the validation set has. It is `None` if only the set
/// could say, and the set is absent.
pub fn captions_per_clip(settings: &FrozenInTimeConfig, seed: u64) -> Option<usize> {
    let of_one = |loader: &LoaderConfig| match &loader.source {
        Source::WebVid { .. } | Source::ConceptualCaptions { .. } | Source::Synthetic => Some(1),
        Source::MsrVtt { cut, .. } if cut == "jsfusion" => Some(1),
        _ => Some(loader.dataset(seed).ok()?.most_captions()),
    };
    settings.inference.iter().try_fold(1, |most, loader| Some(of_one(loader)?.max(most)))
}
