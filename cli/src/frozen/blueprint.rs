//! FrozenInTime without data or weights: all that planning and benchmarking need.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use anyhow::Result;
use baton_data::{Dataset, Source, Tokenizer, model_file};
use baton_runtime::Model;
use baton_stages::frozen;
use baton_torch_ext::random;
use tch::Tensor;

use crate::config::{Config, LoaderConfig};
use crate::fault::bad_input;
use crate::setup::{Example, Workload};

const TEXT_MODEL: &str = "arch.args.text_params.model";

pub struct Blueprint<'a> {
    pub config: &'a Config,
    pub sizes: frozen::Config,
    /// The text model's `config.json`.
    pub text_config: PathBuf,
}

/// How long captions are, in tokens. `None` is the config's `max_length`.
pub type CaptionTokens = Option<RangeInclusive<usize>>;

impl<'a> Blueprint<'a> {
    pub fn open(config: &'a Config) -> Result<Self> {
        let text_config = text_file(config, "config.json")?;
        let mut sizes = config.frozen.model.clone();
        config.frozen.text.size(&mut sizes.text, &text_config)?;
        Ok(Self { config, sizes, text_config })
    }

    pub fn model(&self) -> Result<Model> {
        let mut model =
            frozen::model(&self.sizes).map_err(|error| self.config.fault(TEXT_MODEL, error))?;
        for group in &self.config.frozen.freeze {
            model.freeze(group).map_err(|error| self.config.fault("arch.args.freeze", error))?;
        }
        Ok(model)
    }

    pub fn tower(&self, tower: frozen::Tower) -> Result<Model> {
        frozen::tower(&self.sizes, tower).map_err(|error| self.config.fault(TEXT_MODEL, error))
    }

    pub fn tokenizer_file(&self) -> Result<PathBuf> {
        text_file(self.config, "tokenizer.json")
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let text = &self.sizes.text;
        let tokenizer = Tokenizer::open(&self.tokenizer_file()?, text.max_tokens as usize)?;
        let (tokens, rows) = (tokenizer.vocabulary_size(), text.vocabulary);
        if tokens as i64 > rows {
            let fault =
                format!("its tokenizer has {tokens} tokens, but its `vocab_size` is {rows}");
            return Err(self.config.fault(TEXT_MODEL, fault));
        }
        Ok(tokenizer)
    }

    /// One update, of no more than `samples`.
    pub fn training(&self, tokens: &CaptionTokens, samples: usize) -> Result<Workload> {
        let Config { frozen, pipeline, .. } = self.config;
        self.workload(frozen::TRAIN, &frozen.training, [pipeline.micro_batches, samples, 1], tokens)
    }

    /// One call's micro-batches, of no more than `samples`. Without an inference loader, they have
    /// the shapes of training.
    pub fn inference(
        &self,
        tokens: &CaptionTokens,
        samples: usize,
        captions_per_clip: usize,
    ) -> Result<Workload> {
        let Config { frozen, pipeline, .. } = self.config;
        let loader = frozen.inference.as_ref().unwrap_or(&frozen.training);
        // Each window of a clip is a row.
        let samples = if loader.window_stride.is_some() { usize::MAX } else { samples };
        self.workload(
            frozen::EMBED,
            loader,
            [pipeline.inference_micro_batches_per_call, samples, captions_per_clip],
            tokens,
        )
    }

    /// What `train` would run on full-sized sets.
    pub fn workloads(
        &self,
        tokens: &CaptionTokens,
        captions_per_clip: usize,
    ) -> Result<Vec<Workload>> {
        let mut workloads = vec![self.training(tokens, usize::MAX)?];
        if self.config.frozen.inference.is_some() {
            workloads.push(self.inference(tokens, usize::MAX, captions_per_clip)?);
        }
        Ok(workloads)
    }

    fn workload(
        &self,
        graph: &'static str,
        loader: &LoaderConfig,
        [micro_batches, samples, captions_per_clip]: [usize; 3],
        tokens: &CaptionTokens,
    ) -> Result<Workload> {
        let (longest, vocabulary) =
            (self.sizes.text.max_tokens as usize, self.sizes.text.vocabulary as usize);
        let tokens = tokens.clone().unwrap_or(longest..=longest);
        if *tokens.end() > longest {
            return Err(bad_input!(
                "--caption-tokens goes up to {}, but `max_length` is {longest}",
                tokens.end()
            ));
        }
        let rows = loader.batch_size.min(samples);
        let side = self.sizes.video.image_size;
        let shape = [rows as i64, loader.frames as i64, 3, side, side];
        let generate = move |example: Example| {
            let number = if let Example::Typical(number) = example { number } else { 0 };
            let captions = rows * captions_per_clip;
            let caption = |index: usize| {
                let length = match example {
                    Example::Largest => longest,
                    Example::Typical(_) => tokens.start() + scatter(index, tokens.clone().count()),
                };
                (0..length)
                    .map(|position| scatter(index * longest + position, vocabulary) as u32)
                    .collect()
            };
            let captions: Vec<_> =
                (number * captions..(number + 1) * captions).map(caption).collect();
            let clips = Tensor::f_empty(shape, tch::kind::FLOAT_CPU)?;
            Ok(frozen::batch(&captions, random::uniform(clips, number as u64, -2.0, 2.0)?)?)
        };
        Ok(Workload {
            graph,
            trains: graph == frozen::TRAIN,
            micro_batches: micro_batches.min(samples.div_ceil(rows)),
            rows,
            input_bytes: 4 * shape.iter().product::<i64>() as u64,
            generate: Box::new(generate),
        })
    }
}

/// The most that a clip of the validation set has. `None` if only the set could say, and it is absent.
pub fn captions_per_clip(config: &Config) -> Option<usize> {
    let Some(loader) = &config.frozen.inference else { return Some(1) };
    match &loader.source {
        Source::WebVid { .. } | Source::Synthetic => Some(1),
        Source::MsrVtt { cut, .. } if cut == "jsfusion" => Some(1),
        source => Some(most_captions(&Dataset::open(source, loader.split).ok()?)),
    }
}

pub fn most_captions(dataset: &Dataset) -> usize {
    (0..dataset.len()).map(|item| dataset.captions(item).len()).max().unwrap_or(1)
}

fn text_file(config: &Config, name: &str) -> Result<PathBuf> {
    model_file(&config.frozen.text.model, name).map_err(|error| config.fault(TEXT_MODEL, error))
}

/// A number below `count`. Steps of the golden ratio cover the range evenly, even in a short run.
fn scatter(index: usize, count: usize) -> usize {
    (((index + 1) as f64 * 0.618_033_988_749_895).fract() * count as f64) as usize
}
