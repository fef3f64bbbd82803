//! GNMT with its sentences, for the training loop.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use anyhow::Result;
use baton_data::parallel::{Corpus, Files, Vocabulary};
use baton_data::{Fingerprint, Split};
use baton_runtime::{Model, Pipeline};
use baton_stages::bleu::{Bleu, merge_pieces};
use baton_stages::gnmt::{self, Pair};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::blueprint::{Blueprint, Shapes};
use super::config::{DataLayer, GnmtConfig, Mode, Source};
use super::translator::{Translator, heed_signals};
use super::{BLEU, LOSS, RUN_VOCABULARIES};
use crate::config::{Config, Use};
use crate::console::{self, count, counted, printable};
use crate::fingerprints::{TRAINING_SET, VALIDATION_SET};
use crate::setup::Workload;
use crate::train::{Epoch, Inputs, Phase, Task, Validation};

/// With more of a text's pieces unknown, its vocabulary was likely made for another text.
const SUSPECT_UNKNOWN_SHARE: f64 = 0.1;
/// How many pairs are looked at for a set's usual lengths.
const SAMPLED_PAIRS: usize = 1000;

pub struct GnmtTask<'a> {
    config: &'a Config,
    gnmt: &'a GnmtConfig,
    pub blueprint: Blueprint,
    /// The source's and the target's.
    pub vocabularies: [Vocabulary; 2],
    training: Option<Corpus>,
    validation: Option<(Corpus, &'a Mode)>,
    /// What `baton translate` is about to run.
    pub translation: Option<Shapes>,
}

impl<'a> GnmtTask<'a> {
    pub fn open(config: &'a Config, gnmt: &'a GnmtConfig, purpose: Use) -> Result<Self> {
        if purpose == Use::Evaluation && gnmt.validation.is_none() {
            return Err(config.fault("eval_params", "it is missing, so there is nothing to score"));
        }
        let mut task = Self::without_sentences(config, gnmt)?;
        // The smaller set comes first, so that a fault in it is found at once.
        if let Some(mode) = &gnmt.validation {
            task.validation = Some((task.read(&mode.data, Split::Inference)?, mode));
        }
        if purpose != Use::Evaluation {
            task.training = Some(task.read(&gnmt.training.data, Split::Training)?);
        }
        Ok(task)
    }

    pub fn without_sentences(config: &'a Config, gnmt: &'a GnmtConfig) -> Result<Self> {
        let (blueprint, vocabularies) = Blueprint::open(config, gnmt)?;
        Ok(Self {
            config,
            gnmt,
            blueprint,
            vocabularies,
            training: None,
            validation: None,
            translation: None,
        })
    }

    pub fn training_pairs(&self) -> usize {
        self.training.as_ref().map_or(0, Corpus::len)
    }

    fn training(&self) -> &Corpus {
        self.training.as_ref().expect("it was opened for a run")
    }

    fn read(&self, layer: &DataLayer, split: Split) -> Result<Corpus> {
        if let Some(Source::Reversal(reversal)) = &layer.source {
            return Ok(reversal.generate(self.config.seed, split));
        }
        let paths = [0, 1].map(|side| layer.files()[side].1.clone());
        let files =
            Files { paths, delimiter: layer.delimiter.clone(), max_length: layer.max_length };
        let spinner = console::spinner("reading the sentences");
        let corpus = files.read(&self.vocabularies, split == Split::Inference)?;
        drop(spinner);
        let set = if split == Split::Training { "Training" } else { "Validation" };
        info!(
            "{set} has {}, and leaves out {} over `max_length` ({}) and {} with a blank side",
            counted(corpus.len(), "pair"),
            count(corpus.too_long()),
            layer.max_length,
            count(corpus.one_sided())
        );
        for (path, share) in files.paths.iter().zip(corpus.unknown_shares()) {
            warn_of_unknown_pieces(path.display(), share);
        }
        Ok(corpus)
    }

    fn workload(
        &self,
        graph: &str,
        corpus: &Corpus,
        rows: usize,
        micro_batches: usize,
    ) -> Workload {
        let shapes = Shapes {
            micro_batches: micro_batches.min(corpus.len().div_ceil(rows)),
            rows: rows.min(corpus.len()),
            longest: corpus.longest(),
            usual: [0, 1].map(|side| usual_lengths(corpus, side)),
        };
        self.blueprint.workload(graph, shapes)
    }

    /// The cross-entropy per target token, with teacher forcing.
    fn loss(&self, pipeline: &mut Pipeline, pairs: &[Pair], rows: usize) -> Result<f64> {
        let (mut sum, mut tokens) = (0.0, 0);
        for call in pairs.chunks(rows * self.config.pipeline.inference_micro_batches_per_call) {
            heed_signals()?;
            for scored in gnmt::score(pipeline, &call.chunks(rows).collect::<Vec<_>>())? {
                sum += scored.losses.iter().copied().map(f64::from).sum::<f64>();
                tokens += scored.losses.len();
            }
        }
        Ok(sum / tokens as f64)
    }
}

impl Task for GnmtTask<'_> {
    fn model(&self) -> Result<Model> {
        self.blueprint.model()
    }

    fn files(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let kept = RUN_VOCABULARIES.into_iter().zip(&self.vocabularies);
        Ok(kept.map(|(name, vocabulary)| (name.to_owned(), vocabulary.to_text().into())).collect())
    }

    fn data_sizes(&self) -> Vec<(String, Value)> {
        let sizes = [
            ("the size of the training set", self.training_pairs()),
            (
                "the size of the validation set",
                self.validation.as_ref().map_or(0, |set| set.0.len()),
            ),
            ("the size of the source vocabulary", self.vocabularies[0].size()),
            ("the size of the target vocabulary", self.vocabularies[1].size()),
        ];
        sizes.map(|(what, size)| (what.to_owned(), size.into())).into()
    }

    fn fingerprints(&self) -> Result<Vec<(String, Fingerprint)>> {
        let training = self.training.iter().map(|corpus| (TRAINING_SET, corpus.fingerprint()));
        let validation = self.validation.iter().map(|(corpus, Mode { beam, .. })| {
            let search = json!([beam.width, beam.length_penalty]);
            (VALIDATION_SET, corpus.fingerprint().with(search.to_string()))
        });
        Ok(training.chain(validation).map(|(name, it)| (name.to_owned(), it)).collect())
    }

    fn phases(&self) -> Vec<Phase> {
        let GnmtConfig { optimizer, schedule, max_steps, epochs, .. } = self.gnmt;
        let schedule = *schedule;
        vec![Phase {
            steps: max_steps.unwrap_or(u64::MAX),
            epochs: epochs.unwrap_or(u64::MAX),
            counts_skipped: false,
            epoch_samples: Some(self.training_pairs()),
            ..Phase::new(gnmt::TRAIN, optimizer.clone(), Arc::new(move |step| schedule.rate(step)))
        }]
    }

    fn workloads(&self) -> Result<Vec<Workload>> {
        let pipeline = &self.config.pipeline;
        let training = self.training.iter().map(|corpus| {
            self.workload(gnmt::TRAIN, corpus, self.gnmt.training.rows, pipeline.micro_batches)
        });
        let validation = self.validation.iter().map(|(corpus, mode)| {
            self.workload(gnmt::SCORE, corpus, mode.rows, pipeline.inference_micro_batches_per_call)
        });
        let translation =
            self.translation.clone().map(|shapes| self.blueprint.workload(gnmt::SCORE, shapes));
        Ok(training.chain(validation).chain(translation).collect())
    }

    fn epoch_samples(&self, _: Epoch) -> Result<usize> {
        Ok(self.training_pairs())
    }

    fn updates(
        &self,
        epoch: Epoch,
        positions: Range<usize>,
        _: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + '_>> {
        let (corpus, Mode { rows, data, .. }) = (self.training(), &self.gnmt.training);
        let order = match data.shuffles {
            true => corpus.shuffled(self.config.seed, epoch.number),
            false => (0..corpus.len()).collect(),
        };
        let (size, end) = (rows * self.config.pipeline.micro_batches, positions.end);
        Ok(Box::new(positions.step_by(size).map(move |first| {
            let chosen = &order[first..end.min(first + size)];
            let pairs: Vec<_> = chosen.iter().map(|&pair| corpus.pair(pair)).collect();
            let batches = pairs.chunks(*rows).map(gnmt::batch).collect::<Result<_, _>>()?;
            Ok(Inputs { batches, positions: pairs.len(), skipped: Vec::new() })
        })))
    }

    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some((corpus, mode)) = &self.validation else { return Ok(None) };
        let bar = console::bar("validating", 0, corpus.len() as u64);
        let pairs: Vec<_> = (0..corpus.len()).map(|pair| corpus.pair(pair)).collect();
        let loss = self.loss(pipeline, &pairs, mode.rows)?;
        let translator = Translator {
            sizes: &self.blueprint.sizes,
            beam: mode.beam,
            rows: mode.rows,
            micro_batches: self.config.pipeline.inference_micro_batches_per_call,
        };
        let sources = pairs.into_iter().map(|[source, _]| source).collect();
        let mut bleu = Bleu::default();
        for (pair, translation) in translator.translate(pipeline, sources, &bar)?.iter().enumerate()
        {
            let pieces = self.vocabularies[1].decode(&translation.tokens, " ");
            let reference = corpus.reference(pair).expect("it was read with references");
            bleu.add(&merge_pieces(&pieces), &merge_pieces(reference));
        }
        let metrics = json!({
            (BLEU[0]): {(BLEU[1]): bleu.score(), "length_percent": 100.0 * bleu.length_ratio()},
            (LOSS[0]): {(LOSS[1]): loss, "perplexity": loss.exp()},
        });
        Ok(Some(Validation { metrics, items: corpus.len(), ..Validation::default() }))
    }

    fn example(
        &self,
        _: Epoch,
        position: usize,
        pipeline: &mut Pipeline,
    ) -> Result<Option<String>> {
        let pair = [self.training().pair(position)];
        let guesses = gnmt::score(pipeline, &[&pair])?.remove(0).guesses;
        let text = |side: usize, ids| printable(self.vocabularies[side].decode(ids, " "));
        let [source, target] = [0, 1].map(|side| text(side, &pair[0][side]));
        let guesses = text(1, &guesses);
        Ok(Some(format!(
            "A training pair\nsource:  {source}\ntarget:  {target}\nguesses: {guesses}"
        )))
    }
}

pub fn warn_of_unknown_pieces(text: impl std::fmt::Display, share: f64) {
    if share > SUSPECT_UNKNOWN_SHARE {
        warn!(
            "{:.0}% of the pieces in {} are not in the vocabulary, and count as <UNK>. Is it cut into \
             the same pieces?",
            100.0 * share,
            printable(text)
        );
    }
}

/// From the first decile to the last, of pairs from all over the set.
fn usual_lengths(corpus: &Corpus, side: usize) -> RangeInclusive<usize> {
    let sampled = (0..corpus.len()).step_by(corpus.len().div_ceil(SAMPLED_PAIRS));
    let mut lengths: Vec<_> = sampled.map(|pair| corpus.pair(pair)[side].len()).collect();
    lengths.sort_unstable();
    lengths[lengths.len() / 10]..=lengths[9 * lengths.len() / 10]
}
