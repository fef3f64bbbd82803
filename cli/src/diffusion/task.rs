//! Either model as a task for the training loop.
//!
//! A run is one endless epoch, since an update may begin in one pass over the data and end in the next.

use std::ops::Range;
use std::sync::{Arc, Once};

use anyhow::{Context, Result};
use baton_data::Fingerprint;
use baton_data::generative::{Example, Examples};
use baton_runtime::{Model, Pipeline};
use baton_stages::diffusion::{PREDICT, ScalingBaseline, TRAIN, loss_terms};
use serde_json::{Value, json};
use tracing::warn;

use super::config::{DiffusionConfig, HeldOut, Loader, METRIC_GROUP, METRICS, Source};
use super::network::Prepared;
use crate::config::{Config, Family, Use};
use crate::console::{self, counted, printable};
use crate::fingerprints::{TRAINING_SET, VALIDATION_SET};
use crate::setup::Workload;
use crate::train::{Epoch, Inputs, Phase, Task, Validation};
use crate::{forward, ranks, signals};

pub struct DiffusionTask<'a> {
    config: &'a Config,
    diffusion: &'a DiffusionConfig,
    /// `None` for an evaluation.
    training: Option<Examples>,
    held_out: Option<Examples>,
}

impl<'a> DiffusionTask<'a> {
    pub fn open(config: &'a Config, diffusion: &'a DiffusionConfig, purpose: Use) -> Result<Self> {
        let (Loader { source, held_out, .. }, form) = (&diffusion.loader, diffusion.network.form());
        let trains = purpose != Use::Evaluation;
        let all = || match source {
            Source::Folder(folder) => Examples::open(folder, form),
            Source::Generated(count) => Ok(Examples::generated(*count, form)),
        };
        let fault = |what: &str| config.fault(&diffusion.loader_key("held_out_examples"), what);
        let (training, held_out) = match held_out {
            Some(HeldOut::Examples(count)) => {
                let all = all()?;
                let none_left = || {
                    fault(&format!(
                        "it is {count}, which leaves none of the {} to train on",
                        all.len()
                    ))
                };
                let [rest, held_out] = all.hold_out(*count).ok_or_else(none_left)?;
                (trains.then_some(rest), Some(held_out))
            }
            Some(HeldOut::Folder(folder)) => {
                (trains.then(all).transpose()?, Some(Examples::open(folder, form)?))
            }
            None if trains => (Some(all()?), None),
            None => {
                return Err(fault(
                    "it is missing. Give it, or `held_out_directory`, to have a set to score",
                ));
            }
        };
        Ok(Self { config, diffusion, training, held_out })
    }
}

impl Task for DiffusionTask<'_> {
    fn model(&self) -> Result<Model> {
        self.diffusion.network.model()
    }

    fn data_sizes(&self) -> Vec<(String, Value)> {
        let sets = [("training", &self.training), ("held-out", &self.held_out)];
        let size = |(name, set): (&str, &Option<Examples>)| {
            Some((format!("the size of the {name} set"), set.as_ref()?.len().into()))
        };
        sets.into_iter().filter_map(size).collect()
    }

    fn fingerprints(&self) -> Result<Vec<(String, Fingerprint)>> {
        let sets = [(TRAINING_SET, &self.training), (VALIDATION_SET, &self.held_out)];
        let sets = sets.into_iter().filter_map(|(name, set)| Some((name, set.as_ref()?)));
        sets.map(|(name, set)| Ok((name.to_owned(), set.fingerprint()?))).collect()
    }

    fn check(&self) -> Result<()> {
        for set in self.training.iter().chain(&self.held_out) {
            let examples =
                set.training(0, false, 0, self.diffusion.loader.prefetch).take(set.len());
            for example in console::bar("checking", 0, set.len() as u64).wrap_iter(examples) {
                warn_if_cut(&example?);
            }
        }
        Ok(())
    }

    fn phases(&self) -> Vec<Phase> {
        let training = self.diffusion.training;
        let rate = Arc::new(move |done| training.rate(done));
        vec![Phase { steps: training.steps, ..Phase::new(TRAIN, self.diffusion.optimizer(), rate) }]
    }

    fn workloads(&self) -> Result<Vec<Workload>> {
        let (config, diffusion) = (self.config, self.diffusion);
        let update = self.training.iter().map(|_| diffusion.update(config, &None));
        let scoring = self.held_out.iter().map(|set| diffusion.scoring(config, &None, set.len()));
        Ok(update.chain(scoring).collect())
    }

    fn epoch_samples(&self, _: Epoch) -> Result<usize> {
        Ok(usize::MAX)
    }

    fn updates(
        &self,
        _: Epoch,
        positions: Range<usize>,
        _: &Pipeline,
    ) -> Result<Box<dyn Iterator<Item = Result<Inputs>> + '_>> {
        let DiffusionConfig { network, loader, .. } = self.diffusion;
        let set = self.training.as_ref().context("the task has no training set")?;
        let mut stream =
            set.training(self.config.seed, loader.shuffle, positions.start, loader.prefetch);
        let (size, parts) = (loader.batch_size, self.config.pipeline.micro_batches);
        let mut micro_batch = move |part: usize| {
            let rows = (part + 1) * size / parts - part * size / parts;
            let examples = stream
                .by_ref()
                .take(rows)
                .map(|example| network.prepare(example.inspect(warn_if_cut)?));
            let examples = examples.collect::<Result<Vec<_>>>()?;
            network.batch(&examples, &examples)
        };
        Ok(Box::new(std::iter::repeat_with(move || {
            let batches = ranks::agree("the samples", (0..parts).map(&mut micro_batch).collect())?;
            Ok(Inputs { batches, positions: size, skipped: Vec::new() })
        })))
    }

    /// Each example is scored twice with the same noise: with its own image or prompt, and with another's.
    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some(set) = &self.held_out else { return Ok(None) };
        let Workload { rows, micro_batches, .. } =
            self.diffusion.scoring(self.config, &None, set.len());
        let (network, mut stream) =
            (self.diffusion.network, set.scoring(self.diffusion.loader.prefetch));
        let mut baseline = ScalingBaseline::default();
        let mut two_calls = || {
            let (mut own, mut others) = (Vec::<Prepared>::new(), Vec::new());
            for pair in stream.by_ref().take(rows * micro_batches) {
                let [example, other] = pair?;
                warn_if_cut(&example);
                own.push(network.prepare(example)?);
                others.push(network.prepare(other)?);
            }
            own.iter().try_for_each(|example| baseline.add(&example.noised))?;
            let call = |conditions: &[Prepared]| {
                let parts = own.chunks(rows).zip(conditions.chunks(rows));
                parts
                    .map(|(examples, conditions)| network.batch(examples, conditions))
                    .collect::<Result<Vec<_>>>()
            };
            anyhow::Ok([call(&own)?, call(&others)?])
        };
        let calls =
            (0..set.len().div_ceil(rows * micro_batches)).flat_map(|_| {
                match ranks::agree("the held-out samples", two_calls()) {
                    Ok(calls) => calls
                        .into_iter()
                        .enumerate()
                        .map(|(kind, batches)| Ok((batches.clone(), (kind, batches))))
                        .collect(),
                    Err(error) => vec![Err(error)],
                }
            });
        let mut totals = [(0.0, 0.0); 2];
        forward::run(pipeline, PREDICT, calls, |outputs, (kind, batches)| {
            for (batch, outputs) in batches.iter().zip(&outputs) {
                let (sum, values) = loss_terms(batch, outputs)?;
                totals[kind] = (totals[kind].0 + sum, totals[kind].1 + values);
            }
            Ok(signals::check()?)
        })?;
        let [loss, shuffled] = totals.map(|(sum, values)| sum / values);
        let figures = Value::from_iter(METRICS.into_iter().zip([loss, shuffled, baseline.loss()]));
        Ok(Some(Validation {
            metrics: json!({METRIC_GROUP: figures}),
            items: set.len(),
            ..Validation::default()
        }))
    }
}

/// Of the first such example alone.
fn warn_if_cut(example: &Example) {
    static ONCE: Once = Once::new();
    if let Some((file, [tokens, latents])) = &example.cut {
        ONCE.call_once(|| {
            warn!(
                "{} has {} and {}, so it is cut to `max_tokens` and `max_latents`, as all such files \
                 are. Raise those in `data_loader` to use them whole",
                printable(file.display()),
                counted(*tokens, "token"),
                counted(*latents, "latent"),
            );
        });
    }
}
