//! Makes BERT and its corpora a task for the training loop.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use baton_data::{Fingerprint, model_weights};
use baton_runtime::{Model, Pipeline, TensorFile};
use baton_stages::bert::{self, Sequence, weights};
use baton_stages::weights::Unread;
use baton_trainer::config::remove_key;
use baton_trainer::error::OrBadInput;
use baton_trainer::run_folder::Pick;
use baton_trainer::{
    DataSummary, Epoch, Inputs, Job, Phase, Task, TaskSpec, Updates, Use, Validation, bad_input,
    run_folder,
};
use serde_json::Map;
use tracing::info;

use super::config::{
    BertConfig, GENERATED, KEPT_TOKENIZER, LOAD_CHECKPOINT, MODEL_FILE, PhaseConfig, Source,
    TOKEN_FILE,
};
use super::{NAME, deepspeed, validation};
use crate::bert::corpus::{Corpus, Mix, WordPieces, held_out};

struct BertTask<'a> {
    trains: bool,
    job: &'a Job,
    bert: &'a BertConfig,
    pieces: Arc<WordPieces>,
    /// Each phase has a list of corpora. There are none for an evaluation.
    corpora: Vec<Vec<Arc<Corpus>>>,
    /// Each phase has its held-out sequences. There are none without a validation set.
    held_out: Vec<Vec<Sequence>>,
    held_out_text: Option<Fingerprint>,
}

pub fn open(job: &Job, purpose: Use) -> Result<Box<dyn Task + '_>> {
    let (bert, trains) = (job.model::<BertConfig>(NAME)?, purpose != Use::Evaluation);
    if !trains && bert.validation.is_none() {
        return Err(job.fault("validation.path", "it is missing, and names the text to score"));
    }
    let pieces = Arc::new(match bert.vocabulary.eq_ignore_ascii_case(GENERATED) {
        true => WordPieces::generated(),
        false => {
            WordPieces::open(&bert.vocabulary).map_err(|error| job.fault(TOKEN_FILE, error))?
        }
    });
    let (corpora, held_out, held_out_text) = Default::default();
    let mut task = BertTask { trains, job, bert, pieces, corpora, held_out, held_out_text };
    if purpose != Use::Plan {
        task.read_text()?;
    }
    if purpose == Use::Check {
        task.corpora.iter().flatten().try_for_each(|corpus| corpus.check(&task.pieces))?;
    }
    Ok(Box::new(task))
}

impl<'a> BertTask<'a> {
    fn read_text(&mut self) -> Result<()> {
        let Self { job, bert, trains, .. } = *self;
        let _spinner = job.session.spinner("reading the text");
        // Phases often share their text, which is then read once.
        let mut known: HashMap<&Path, Arc<Corpus>> = HashMap::new();
        let mut open = |Source { key, path }: &'a Source, generated_seed| -> Result<_> {
            let Some(path) = path.as_deref() else {
                return Ok(Arc::new(Corpus::generated(generated_seed)));
            };
            if !known.contains_key(path) {
                let corpus = Corpus::open(path).map_err(|error| job.fault(key, error))?;
                known.insert(path, Arc::new(corpus));
            }
            Ok(known[path].clone())
        };
        for phase in &bert.phases {
            let sources = phase.corpora.iter().zip(1..).filter(|_| trains);
            self.corpora
                .push(sources.map(|(source, seed)| open(source, seed)).collect::<Result<_>>()?);
            if let Some(source) = &bert.validation {
                let (corpus, most) = (open(source, 0)?, bert.validation_samples);
                self.held_out_text = Some(corpus.fingerprint().with(most.to_string()));
                self.held_out.push(held_out(&corpus, &self.pieces, phase.sampling(0), most)?);
            }
        }
        let mut engines = bert.phases.iter().map(|phase| &phase.engine).filter(|_| trains);
        if let Some((name, engine)) =
            engines.find_map(|engine| Some((engine.uncompressed?, engine)))
        {
            let stand_in = if engine.optimizer.trust_ratio.is_some() { "LAMB" } else { "AdamW" };
            info!("{name} runs as uncompressed {stand_in}");
        }
        Ok(())
    }
}

impl Task for BertTask<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let Self { job, bert, pieces, .. } = self;
        let longest = bert.phases[bert.phases.len() - 1].length;
        let most = job.usual_tokens.as_ref().map(|it| *it.end());
        if let Some(most) = most.filter(|&most| most > longest) {
            return Err(bad_input!(
                "--tokens goes up to {most}, but the longest phase has {longest}"
            ));
        }
        let phase = |given: &PhaseConfig| {
            let update = given.workload(job, pieces, true);
            let mut phase =
                Phase::new(update, given.engine.optimizer.clone(), given.schedule.clone());
            phase.name = Some(format!("length {}", given.length));
            (phase.epochs, phase.steps) = (given.epochs, given.steps);
            phase
        };
        let mut sizes = bert.model.clone();
        sizes.vocabulary = pieces.size().next_multiple_of(8) as i64;
        let phases = bert.phases.iter().filter(|_| self.trains).map(phase).collect();
        let mut spec = TaskSpec::new(bert::model(&sizes)?, phases);
        spec.inference =
            bert.phases.iter().map(|phase| phase.workload(job, pieces, false)).collect();
        spec.validates = bert.validation.is_some();
        Ok(spec)
    }

    fn with_batch(&self, samples: usize, rows: usize) -> Option<serde_json::Value> {
        let (first, mut document) = (&self.bert.phases[0], self.job.document.clone());
        let shared = document.get(deepspeed::BLOCK).cloned().unwrap_or_default();
        let phase = document["mixed_seq_training"].get_mut(first.length.to_string())?;
        phase["micro_batch_size"] = rows.into();
        if samples != first.engine.batch {
            // The phase gets a block of its own, so that the others stay as they are.
            let block = &mut phase[deepspeed::BLOCK];
            if block.is_null() {
                *block = shared;
            }
            remove_key(block, "gradient_accumulation_steps");
            block["train_batch_size"] = samples.div_ceil(self.job.pipeline.micro_batches).into();
        }
        Some(document)
    }

    fn find_weights(&self, model: &Model, file: Option<&TensorFile>) -> Result<Unread> {
        let (key, file) = match (file, &self.bert.load_checkpoint, &self.bert.pretrained) {
            (Some(file), ..) => return weights::find(model, file).or_bad_input(),
            (_, Some(path), _) => {
                (LOAD_CHECKPOINT, run_folder::weights(path, Pick::BestElseNewest))
            }
            (_, _, Some(name)) => {
                let path = model_weights(name).map_err(anyhow::Error::from);
                (MODEL_FILE, path.and_then(|path| Ok(TensorFile::open(&path)?)))
            }
            _ => return Ok(Unread::default()),
        };
        let find = |file: TensorFile| {
            info!("Loading {}", file.path().display());
            self.find_weights(model, Some(&file))
        };
        file.and_then(find).map_err(|error| self.job.fault(key, error))
    }

    fn data(&self) -> Result<DataSummary> {
        let (mut data, phases) = (DataSummary::default(), &self.bert.phases);
        let sources = phases.iter().flat_map(|it| &it.corpora);
        for (Source { key, .. }, corpus) in sources.zip(self.corpora.iter().flatten()) {
            data.sizes.push(match corpus.sentences() {
                Some(sentences) => (format!("the sentences of {key}"), sentences as usize),
                None => (format!("the shards of {key}"), corpus.shards()),
            });
            data.fingerprints
                .push((format!("the contents of {key}"), corpus.fingerprint().to_string()));
        }
        data.validation_fingerprint = self.held_out_text.as_ref().map(Fingerprint::to_string);
        data.files.push((KEPT_TOKENIZER.to_owned(), self.pieces.to_json()?.into_bytes()));
        Ok(data)
    }

    fn updates(&self, epoch: Epoch, from: usize, _: &Pipeline) -> Result<Updates<'_>> {
        let (phase, corpora) = (&self.bert.phases[epoch.phase], &self.corpora[epoch.phase]);
        let sampling = phase.sampling(self.job.seed);
        let mix =
            Arc::new(Mix::open(corpora, &self.pieces, sampling, epoch.number, phase.engine.batch)?);
        let inputs =
            |samples: baton_data::Result<Vec<_>>| Ok(Inputs::new(phase.micro_batches(&samples?)?));
        Ok(Updates::new(mix.samples(), mix.updates(from, phase.workers).map(inputs)))
    }

    fn validate(&self, only: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let (mut metrics, mut items) = (Map::new(), 0);
        for (index, (phase, samples)) in self.bert.phases.iter().zip(&self.held_out).enumerate() {
            if only.is_none_or(|only| only == index) {
                let figures =
                    validation::score(self.job, pipeline, phase, samples, self.pieces.mask())?;
                metrics.insert(validation::group(phase.length), figures);
                items += samples.len();
            }
        }
        Ok((items > 0).then(|| Validation::new(metrics.into(), items)))
    }
}
