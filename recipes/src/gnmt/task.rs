//! Makes GNMT and its sentences a task for the training loop.

use std::ops::RangeInclusive;
use std::sync::Once;

use anyhow::Result;
use baton_data::{Split, storage};
use baton_runtime::Pipeline;
use baton_stages::bleu::{Bleu, merge_pieces};
use baton_stages::gnmt::{self, Beam, Pair};
use baton_trainer::config::remove_key;
use baton_trainer::fingerprints::TRAINING_SET;
use baton_trainer::text::{count, counted, printable};
use baton_trainer::{
    DataSummary, Epoch, Inputs, Job, Phase, Task, TaskSpec, Updates, Use, Validation, bad_input,
};
use serde_json::json;
use tracing::{info, warn};

use super::architecture::{Architecture, Shapes};
use super::config::{DataLayer, GnmtConfig, Mode, Source};
use super::parallel::MARKS;
use super::translator::Translator;
use super::{BLEU, LOSS, NAME, RUN_VOCABULARIES};
use crate::gnmt::parallel::{Corpus, Files, Vocabulary};

/// If a larger share of a text's pieces is unknown, its vocabulary was likely made for another text.
const SUSPECT_UNKNOWN_SHARE: f64 = 0.1;
/// About this many pairs are sampled to find a set's usual lengths.
const SAMPLED_PAIRS: usize = 1000;

pub struct GnmtTask<'a> {
    job: &'a Job,
    gnmt: &'a GnmtConfig,
    pub architecture: Architecture,
    /// The source's comes first, and then the target's. A plan may have none.
    pub vocabularies: Vec<Vocabulary>,
    training: Option<Corpus>,
    validation: Option<(Corpus, &'a Mode)>,
    /// These are the shapes and the beam that `baton translate` is about to run.
    pub translation: Option<(Shapes, Beam)>,
}

pub fn open(job: &Job, purpose: Use) -> Result<Box<dyn Task + '_>> {
    Ok(Box::new(GnmtTask::open(job, purpose)?))
}

pub fn run_samples(job: &Job) -> Result<Vec<f64>> {
    let gnmt = job.model::<GnmtConfig>(NAME)?;
    let batch = (gnmt.training.rows * job.pipeline.micro_batches) as f64;
    let by_steps = gnmt.max_steps.map_or(f64::INFINITY, |steps| steps as f64 * batch);
    let Some(epochs) = gnmt.epochs else { return Ok(vec![by_steps]) };
    let task = GnmtTask::open(job, Use::NewRun)
        .map_err(|error| bad_input!("{error}\nOr give --samples"))?;
    Ok(vec![by_steps.min(task.training().len() as f64 * epochs as f64)])
}

impl<'a> GnmtTask<'a> {
    /// Opens the vocabularies and the corpora. For a plan, it reads no sentences.
    pub fn open(job: &'a Job, purpose: Use) -> Result<Self> {
        let gnmt = job.model::<GnmtConfig>(NAME)?;
        if purpose == Use::Evaluation && gnmt.validation.is_none() {
            return Err(job.fault("eval_params", "it is missing, so there is nothing to score"));
        }
        let mut absent = None;
        for (_, path) in gnmt.vocabulary_files().iter().filter(|_| purpose == Use::Plan) {
            absent = absent.or((!storage::exists(path)?).then_some(path));
        }
        let (architecture, vocabularies) = match absent {
            None => Architecture::open(job, gnmt).map(|(it, both)| (it, both.into()))?,
            Some(path) => {
                let (path, ids) = (path.display(), count(gnmt.model.decoder.vocabulary));
                // `tune` opens a task for each size of micro-batch.
                static SAID: Once = Once::new();
                SAID.call_once(|| {
                    warn!("{path} does not exist, so both vocabularies count as {ids} ids")
                });
                (Architecture { sizes: gnmt.model.clone() }, Vec::new())
            }
        };
        let (training, validation, translation) = Default::default();
        let mut task =
            Self { job, gnmt, architecture, vocabularies, training, validation, translation };
        // The smaller set comes first, so that a fault in it is found at once.
        if let Some(mode) = gnmt.validation.as_ref().filter(|_| purpose != Use::Plan) {
            task.validation = Some((task.read(&mode.data, Split::Inference)?, mode));
        }
        if !matches!(purpose, Use::Evaluation | Use::Plan) {
            task.training = Some(task.read(&gnmt.training.data, Split::Training)?);
        }
        Ok(task)
    }

    fn training(&self) -> &Corpus {
        self.training.as_ref().expect("it was opened for a run")
    }

    fn read(&self, layer: &DataLayer, split: Split) -> Result<Corpus> {
        if let Some(Source::Reversal(reversal)) = &layer.source {
            return Ok(reversal.generate(self.job.seed, split));
        }
        let paths = [0, 1].map(|side| layer.files()[side].1.clone());
        let files =
            Files { paths, delimiter: layer.delimiter.clone(), max_length: layer.max_length };
        let spinner = self.job.session.spinner("reading the sentences");
        let corpus = files.read(self.vocabularies[..].try_into()?, split == Split::Inference)?;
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

    /// Returns the shapes of a mode's work. Without a corpus, they are the largest that the config
    /// allows.
    fn shapes(&self, corpus: Option<&Corpus>, mode: &Mode, micro_batches: usize) -> Shapes {
        if let Some(corpus) = corpus {
            return Shapes {
                micro_batches: micro_batches.min(corpus.len().div_ceil(mode.rows)),
                rows: mode.rows.min(corpus.len()),
                longest: corpus.longest(),
                usual: [0, 1].map(|side| usual_lengths(corpus, side)),
            };
        }
        let longest = mode.data.max_length - MARKS;
        let pieces = |tokens: &usize| tokens.saturating_sub(MARKS).min(longest);
        let usual = match (&self.job.usual_tokens, &mode.data.source) {
            (Some(tokens), _) => pieces(tokens.start())..=pieces(tokens.end()),
            (None, Some(Source::Reversal(reversal))) => reversal.lengths.clone(),
            (None, _) => longest..=longest,
        };
        Shapes {
            micro_batches,
            rows: mode.rows,
            longest: [longest; 2],
            usual: [usual.clone(), usual],
        }
    }

    /// Returns the cross-entropy per target token, with teacher forcing.
    fn loss(&self, pipeline: &mut Pipeline, pairs: &[Pair], rows: usize) -> Result<f64> {
        let (mut sum, mut tokens) = (0.0, 0);
        for call in pairs.chunks(rows * self.job.pipeline.inference_micro_batches_per_call) {
            self.job.session.check_for_stop()?;
            for scored in gnmt::score(pipeline, &call.chunks(rows).collect::<Vec<_>>())? {
                sum += scored.losses.iter().copied().map(f64::from).sum::<f64>();
                tokens += scored.losses.len();
            }
        }
        Ok(sum / tokens as f64)
    }
}

impl Task for GnmtTask<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let Self { job: Job { pipeline, usual_tokens, .. }, gnmt, architecture, .. } = self;
        let most = gnmt.training.data.max_length;
        if let Some(given) = usual_tokens.as_ref().map(|it| *it.end()).filter(|&given| given > most)
        {
            return Err(bad_input!("--tokens goes up to {given}, but `max_length` is {most}"));
        }
        let update = self.shapes(self.training.as_ref(), &gnmt.training, pipeline.micro_batches);
        let update = architecture.workload(gnmt::TRAIN, update);
        let mut phase = Phase::new(update, gnmt.optimizer.clone(), gnmt.schedule.clone());
        [phase.steps, phase.epochs] =
            [gnmt.max_steps, gnmt.epochs].map(|most| most.unwrap_or(u64::MAX));
        (phase.counts_skipped, phase.epoch_samples) =
            (false, self.training.as_ref().map(Corpus::len));
        let (scoring, beam) = self.translation.clone().unwrap_or_else(|| {
            let corpus = self.validation.as_ref().map(|set| &set.0);
            let mode = gnmt.validation.as_ref().unwrap_or(&gnmt.training);
            (self.shapes(corpus, mode, pipeline.inference_micro_batches_per_call), mode.beam)
        });
        let mut spec = TaskSpec::new(architecture.model()?, vec![phase]);
        spec.inference.push(architecture.workload(gnmt::SCORE, scoring.clone()));
        spec.inference.push(architecture.decoding(scoring, beam));
        spec.validates = gnmt.validation.is_some();
        Ok(spec)
    }

    fn with_batch(&self, samples: usize, rows: usize) -> Option<serde_json::Value> {
        let mut document = self.job.document.clone();
        remove_key(&mut document, "num_gpus");
        self.job.pipeline.write_micro_batches(&mut document, samples / rows);
        document["train_params"]["batch_size_per_gpu"] = rows.into();
        samples.is_multiple_of(rows).then_some(document)
    }

    fn data(&self) -> Result<DataSummary> {
        let mut data = DataSummary::default();
        let validation_size = self.validation.as_ref().map_or(0, |set| set.0.len());
        let sizes = [
            ("the size of the training set", self.training.as_ref().map_or(0, Corpus::len)),
            ("the size of the validation set", validation_size),
            ("the size of the source vocabulary", self.vocabularies[0].size()),
            ("the size of the target vocabulary", self.vocabularies[1].size()),
        ];
        data.sizes = sizes.map(|(what, size)| (what.to_owned(), size)).into();
        let training = self.training.iter().map(|corpus| corpus.fingerprint().to_string());
        data.fingerprints.extend(training.map(|it| (TRAINING_SET.to_owned(), it)));
        if let Some((corpus, Mode { beam, .. })) = &self.validation {
            let scoring = json!([beam.width, beam.length_penalty]).to_string();
            data.validation_fingerprint = Some(corpus.fingerprint().with(scoring).to_string());
        }
        let kept = RUN_VOCABULARIES.into_iter().zip(&self.vocabularies);
        data.files =
            kept.map(|(name, vocabulary)| (name.to_owned(), vocabulary.to_text().into())).collect();
        Ok(data)
    }

    fn updates(&self, epoch: Epoch, from: usize, _: &Pipeline) -> Result<Updates<'_>> {
        let (corpus, Mode { rows, data, .. }) = (self.training(), &self.gnmt.training);
        let order = match data.shuffles {
            true => corpus.shuffled(self.job.seed, epoch.number),
            false => (0..corpus.len()).collect(),
        };
        let (size, end) = (rows * self.job.pipeline.micro_batches, corpus.len());
        let inputs = (from..end).step_by(size).map(move |first| {
            let chosen = &order[first..end.min(first + size)];
            let pairs: Vec<_> = chosen.iter().map(|&pair| corpus.pair(pair)).collect();
            Ok(Inputs::new(pairs.chunks(*rows).map(gnmt::batch).collect::<Result<_, _>>()?))
        });
        Ok(Updates::new(end, inputs))
    }

    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some((corpus, mode)) = &self.validation else { return Ok(None) };
        let bar = self.job.session.bar("validating", 0, corpus.len() as u64);
        let pairs: Vec<_> = (0..corpus.len()).map(|pair| corpus.pair(pair)).collect();
        let loss = self.loss(pipeline, &pairs, mode.rows)?;
        let translator = Translator {
            session: &self.job.session,
            sizes: &self.architecture.sizes,
            beam: mode.beam,
            rows: mode.rows,
            micro_batches: self.job.pipeline.inference_micro_batches_per_call,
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
        Ok(Some(Validation::new(metrics, corpus.len())))
    }

    fn example(&self, position: usize, pipeline: &mut Pipeline) -> Result<Option<String>> {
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

/// Returns the lengths from the first decile to the last, of pairs from all over the set.
fn usual_lengths(corpus: &Corpus, side: usize) -> RangeInclusive<usize> {
    let sampled = (0..corpus.len()).step_by(corpus.len().div_ceil(SAMPLED_PAIRS));
    let mut lengths: Vec<_> = sampled.map(|pair| corpus.pair(pair)[side].len()).collect();
    lengths.sort_unstable();
    lengths[lengths.len() / 10]..=lengths[9 * lengths.len() / 10]
}
