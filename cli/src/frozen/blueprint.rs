//! FrozenInTime without data or weights: all that planning and benchmarking need.

use std::path::PathBuf;

use anyhow::Result;
use baton_data::{Dataset, Source, Split, Tokenizer, TokenizerFile, model_file};
use baton_runtime::Model;
use baton_stages::frozen;
use baton_torch_ext::random;
use tch::{Kind, Tensor};

use crate::config::frozen::{FrozenConfig, TEXT_MODEL};
use crate::config::{Config, LoaderConfig, Outline, Tokens};
use crate::fault::bad_input;
use crate::setup::{Example, Workload, scatter};

pub struct Blueprint<'a> {
    pub config: &'a Config,
    pub frozen: &'a FrozenConfig,
    pub sizes: frozen::Config,
    /// The text model's `config.json`.
    pub text_config: PathBuf,
}

impl<'a> Blueprint<'a> {
    pub fn open(config: &'a Config) -> Result<Self> {
        let frozen = config.frozen()?;
        let text_config = model_file(&frozen.text.model, "config.json")
            .map_err(|error| config.fault(TEXT_MODEL, error))?;
        let mut sizes = frozen.model.clone();
        frozen.text.size(&mut sizes.text, &text_config)?;
        Ok(Self { config, frozen, sizes, text_config })
    }

    pub fn model(&self) -> Result<Model> {
        let mut model =
            frozen::model(&self.sizes).map_err(|error| self.config.fault(TEXT_MODEL, error))?;
        for group in &self.frozen.freeze {
            model.freeze(group).map_err(|error| self.config.fault("arch.args.freeze", error))?;
        }
        Ok(model)
    }

    pub fn tower(&self, tower: frozen::Tower) -> Result<Model> {
        frozen::tower(&self.sizes, tower).map_err(|error| self.config.fault(TEXT_MODEL, error))
    }

    pub fn tokenizer_file(&self) -> Result<TokenizerFile> {
        TokenizerFile::of_model(&self.frozen.text.model)
            .map_err(|error| self.config.fault(TEXT_MODEL, error))
    }

    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let text = &self.sizes.text;
        let tokenizer = Tokenizer::new(&self.tokenizer_file()?, text.max_tokens as usize)?;
        let (tokens, rows) = (tokenizer.vocabulary_size(), text.vocabulary);
        if tokens as i64 > rows {
            let fault =
                format!("its tokenizer has {tokens} tokens, but its `vocab_size` is {rows}");
            return Err(self.config.fault(TEXT_MODEL, fault));
        }
        Ok(tokenizer)
    }

    /// One update, of no more than `samples`.
    pub fn training(&self, tokens: &Tokens, samples: usize) -> Result<Workload> {
        let (frozen, pipeline) = (self.frozen, &self.config.pipeline);
        self.workload(frozen::TRAIN, &frozen.training, [pipeline.micro_batches, samples, 1], tokens)
    }

    /// One call's micro-batches, of no more than `samples`. Without an inference loader, they have
    /// the shapes of training.
    pub fn inference(
        &self,
        tokens: &Tokens,
        samples: usize,
        captions_per_clip: usize,
    ) -> Result<Workload> {
        let (frozen, pipeline) = (self.frozen, &self.config.pipeline);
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
    pub fn outline(&self, tokens: &Tokens) -> Result<Outline> {
        let captions = captions_per_clip(self.frozen);
        Ok(Outline {
            model: self.model()?,
            training: vec![self.training(tokens, usize::MAX)?],
            inference: vec![self.inference(tokens, usize::MAX, captions.unwrap_or(1))?],
            validates: self.frozen.inference.is_some(),
            bounds_the_inputs: captions.is_some(),
        })
    }

    fn workload(
        &self,
        graph: &'static str,
        loader: &LoaderConfig,
        [micro_batches, samples, captions_per_clip]: [usize; 3],
        tokens: &Tokens,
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
        let kind = match (graph, loader.transform.split) {
            (frozen::TRAIN, Split::Training) => Kind::Uint8,
            _ => Kind::Float,
        };
        let (low, high) = if kind == Kind::Uint8 { (0.0, 256.0) } else { (-2.0, 2.0) };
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
            let clips = random::uniform(clips, number as u64, low, high)?.f_to_kind(kind)?;
            Ok(frozen::batch(&captions, clips)?)
        };
        Ok(Workload {
            graph: graph.to_owned(),
            trains: graph == frozen::TRAIN,
            micro_batches: micro_batches.min(samples.div_ceil(rows)),
            rows,
            input_bytes: kind.elt_size_in_bytes() as u64 * shape.iter().product::<i64>() as u64,
            generate: Box::new(generate),
        })
    }
}

/// The most that a clip of the validation set has. `None` if only the set could say, and it is absent.
fn captions_per_clip(frozen: &FrozenConfig) -> Option<usize> {
    let Some(loader) = &frozen.inference else { return Some(1) };
    match &loader.source {
        Source::WebVid { .. } | Source::Synthetic => Some(1),
        Source::MsrVtt { cut, .. } if cut == "jsfusion" => Some(1),
        source => Some(most_captions(&Dataset::open(source, loader.split).ok()?)),
    }
}

pub fn most_captions(dataset: &Dataset) -> usize {
    (0..dataset.len()).map(|item| dataset.captions(item).len()).max().unwrap_or(1)
}
