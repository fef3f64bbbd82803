//! BERT with its corpora open.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use baton_data::corpus::{Corpus, Masked, Mix, WordPieces, held_out};
use baton_data::{Fingerprint, model_file};
use baton_runtime::{Model, Pipeline, TensorFile};
use baton_stages::bert::{self, weights};
use baton_stages::weights::Weights;
use serde_json::{Map, Value};
use tracing::info;

use super::config::{BertConfig, KEPT_TOKENIZER, LOAD_CHECKPOINT, MODEL_FILE, PhaseConfig, Source};
use super::validation;
use crate::config::{Config, Use};
use crate::console;
use crate::fault::OrBadInput;
use crate::fingerprints::VALIDATION_SET;
use crate::run_folder::{self, Pick};
use crate::setup::Workload;
use crate::train::{Epoch, Inputs, Phase, Task, Validation};

pub struct BertTask<'a> {
    config: &'a Config,
    bert: &'a BertConfig,
    pieces: Arc<WordPieces>,
    /// For each phase. Empty for an evaluation.
    corpora: Vec<Vec<Arc<Corpus>>>,
    /// For each phase. Empty without a validation set.
    held_out: Vec<Vec<Masked>>,
    held_out_text: Option<Fingerprint>,
    open_epoch: RefCell<Option<(Epoch, Arc<Mix>)>>,
}

impl<'a> BertTask<'a> {
    pub fn open(config: &'a Config, bert: &'a BertConfig, purpose: Use) -> Result<Self> {
        if purpose == Use::Evaluation && bert.validation.is_none() {
            return Err(
                config.fault("validation.path", "it is missing, and names the text to score")
            );
        }
        let (pieces, _spinner) =
            (Arc::new(bert.pieces(config)?), console::spinner("reading the text"));
        // Phases often share their text, which is then read once.
        let mut known: HashMap<&Path, Arc<Corpus>> = HashMap::new();
        let mut open = |Source { key, path }: &'a Source, generated_seed| -> Result<_> {
            let Some(path) = path.as_deref() else {
                return Ok(Arc::new(Corpus::generated(generated_seed)));
            };
            if !known.contains_key(path) {
                known.insert(
                    path,
                    Arc::new(Corpus::open(path).map_err(|error| config.fault(key, error))?),
                );
            }
            Ok(known[path].clone())
        };
        let (mut corpora, mut scored, mut held_out_text) = (Vec::new(), Vec::new(), None);
        for phase in &bert.phases {
            if purpose != Use::Evaluation {
                let sources = phase.corpora.iter().zip(1..);
                corpora
                    .push(sources.map(|(source, seed)| open(source, seed)).collect::<Result<_>>()?);
            }
            if let Some(source) = &bert.validation {
                let corpus = open(source, 0)?;
                held_out_text = Some(corpus.fingerprint());
                scored.push(held_out(
                    &corpus,
                    &pieces,
                    phase.sampling(0),
                    bert.validation_samples,
                )?);
            }
        }
        let engines =
            bert.phases.iter().map(|phase| &phase.engine).filter(|_| purpose != Use::Evaluation);
        if let Some((name, engine)) =
            engines.into_iter().find_map(|engine| Some((engine.uncompressed?, engine)))
        {
            let stand_in = if engine.optimizer.trust_ratio.is_some() { "LAMB" } else { "AdamW" };
            info!("{name} runs as uncompressed {stand_in}");
        }
        Ok(Self {
            config,
            bert,
            pieces,
            corpora,
            held_out: scored,
            held_out_text,
            open_epoch: RefCell::default(),
        })
    }

    fn mix(&self, epoch: Epoch) -> Result<Arc<Mix>> {
        // The last epoch's shards go before the next are read.
        let open = self.open_epoch.take().filter(|(open, _)| *open == epoch);
        let (phase, corpora) = (&self.bert.phases[epoch.phase], &self.corpora[epoch.phase]);
        let (sampling, batch) = (phase.sampling(self.config.seed), phase.engine.batch);
        let mix = match open {
            Some((_, mix)) => mix,
            None => Arc::new(Mix::open(corpora, &self.pieces, sampling, epoch.number, batch)?),
        };
        self.open_epoch.replace(Some((epoch, mix.clone())));
        Ok(mix)
    }
}

impl Task for BertTask<'_> {
    fn model(&self) -> Result<Model> {
        self.bert.model(&self.pieces)
    }

    fn first_weights(&self, model: &Model) -> Result<Weights> {
        let (key, file) = match (&self.bert.load_checkpoint, &self.bert.pretrained) {
            (Some(path), _) => (LOAD_CHECKPOINT, run_folder::weights(path, Pick::BestElseNewest)),
            (None, Some(name)) => {
                let path = model_file(name, "model.safetensors").map_err(anyhow::Error::from);
                (MODEL_FILE, path.and_then(|path| Ok(TensorFile::open(&path)?)))
            }
            (None, None) => return Ok(Weights::new()),
        };
        let read = |file: TensorFile| {
            info!("Loading {}", file.path().display());
            self.weights_in(model, &file)
        };
        file.and_then(read).map_err(|error| self.config.fault(key, error))
    }

    fn weights_in(&self, model: &Model, file: &TensorFile) -> Result<Weights> {
        weights::read(model, file).or_bad_input()
    }

    fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        Ok(vec![(KEPT_TOKENIZER.to_owned(), self.pieces.to_json()?.into_bytes())])
    }

    fn data_sizes(&self) -> Vec<(String, Value)> {
        let sources = self.bert.phases.iter().flat_map(|phase| &phase.corpora);
        let size = |(Source { key, .. }, corpus): (&Source, &Arc<Corpus>)| match corpus.sentences()
        {
            Some(sentences) => (format!("the sentences of {key}"), sentences.into()),
            None => (format!("the shards of {key}"), corpus.shards().into()),
        };
        sources.zip(self.corpora.iter().flatten()).map(size).collect()
    }

    fn fingerprints(&self) -> Result<Vec<(String, Fingerprint)>> {
        let sources = self.bert.phases.iter().flat_map(|phase| &phase.corpora);
        let training = sources.zip(self.corpora.iter().flatten());
        let training = training.map(|(source, corpus)| {
            (format!("the contents of {}", source.key), corpus.fingerprint())
        });
        let held_out = self.held_out_text.clone().map(|text| {
            (VALIDATION_SET.to_owned(), text.with(self.bert.validation_samples.to_string()))
        });
        Ok(training.chain(held_out).collect())
    }

    fn check(&self) -> Result<()> {
        Ok(self.corpora.iter().flatten().try_for_each(|corpus| corpus.check(&self.pieces))?)
    }

    fn phases(&self) -> Vec<Phase> {
        let phase = |&PhaseConfig { length, epochs, schedule, ref engine, .. }: &PhaseConfig| {
            let rate = Arc::new(move |step| schedule.rate(step));
            let phase = Phase::new(&bert::training_graph(length), engine.optimizer.clone(), rate);
            Phase { name: Some(format!("length {length}")), epochs, steps: schedule.steps, ..phase }
        };
        self.bert.phases.iter().map(phase).collect()
    }

    fn workloads(&self) -> Result<Vec<Workload>> {
        let of_phases = |count, trains| {
            let phases = self.bert.phases.iter().take(count);
            phases.map(move |phase| phase.workload(self.config, &self.pieces, &None, trains))
        };
        Ok(of_phases(self.corpora.len(), true)
            .chain(of_phases(self.held_out.len(), false))
            .collect())
    }

    fn epoch_samples(&self, epoch: Epoch) -> Result<usize> {
        Ok(self.mix(epoch)?.samples())
    }

    fn updates(
        &self,
        epoch: Epoch,
        positions: Range<usize>,
        _: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + '_>> {
        let phase = &self.bert.phases[epoch.phase];
        let updates = self.mix(epoch)?.updates(positions.start, phase.workers);
        Ok(Box::new(updates.map(|samples| {
            let samples = samples?;
            Ok(Inputs {
                batches: phase.micro_batches(&samples)?,
                positions: samples.len(),
                skipped: Vec::new(),
            })
        })))
    }

    fn validate(&self, only: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let (mut metrics, mut items) = (Map::new(), 0);
        for (index, (phase, samples)) in self.bert.phases.iter().zip(&self.held_out).enumerate() {
            if only.is_none_or(|only| only == index) {
                let per_call = self.config.pipeline.inference_micro_batches_per_call;
                let figures =
                    validation::score(pipeline, phase, samples, self.pieces.mask(), per_call)?;
                metrics.insert(validation::group(phase.length), figures);
                items += samples.len();
            }
        }
        Ok((items > 0).then(|| Validation {
            metrics: metrics.into(),
            items,
            ..Validation::default()
        }))
    }
}
