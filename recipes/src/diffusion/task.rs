//! Makes either diffusion model a task for the training loop.
//!
//! A run is one endless epoch, since an update may begin in one pass over the data and end in the next.

use std::sync::Once;

use anyhow::{Context, Result};
use baton_runtime::{Optimizer, Pipeline};
use baton_stages::diffusion::{PREDICT, ScalingBaseline, loss_terms};
use baton_trainer::fingerprints::TRAINING_SET;
use baton_trainer::text::{counted, printable};
use baton_trainer::{
    DataSummary, Epoch, Inputs, Job, Phase, Task, TaskSpec, Updates, Use, Validation, Workload,
    forward,
};
use serde_json::{Value, json};
use tracing::warn;

use super::NAME;
use super::config::{DiffusionConfig, HeldOut, Loader, METRIC_GROUP, METRICS, Source};
use super::network::Prepared;
use crate::diffusion::data::{Example, Examples};

struct DiffusionTask<'a> {
    job: &'a Job,
    diffusion: &'a DiffusionConfig,
    /// It is `None` for an evaluation.
    training: Option<Examples>,
    held_out: Option<Examples>,
}

pub fn open(job: &Job, purpose: Use) -> Result<Box<dyn Task + '_>> {
    let diffusion = job.model::<DiffusionConfig>(NAME)?;
    diffusion.announce_backend();
    let (Loader { source, held_out, prefetch, .. }, form) =
        (&diffusion.loader, diffusion.network.form());
    let trains = purpose != Use::Evaluation;
    let all = || match source {
        Source::Folder(folder) => Examples::open(folder, form),
        Source::Generated(count) => Ok(Examples::generated(*count, form)),
    };
    let fault = |what: &str| job.fault(&diffusion.loader_key("held_out_examples"), what);
    let (training, held_out) = match held_out {
        _ if purpose == Use::Plan => (None, None),
        Some(HeldOut::Examples(count)) => {
            let all = all()?;
            let none_left = || {
                fault(&format!("it is {count}, which leaves none of the {} to train on", all.len()))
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
    for set in training.iter().chain(&held_out).filter(|_| purpose == Use::Check) {
        let examples = set.training(0, false, 0, *prefetch).take(set.len());
        for example in job.session.bar("checking", 0, set.len() as u64).wrap_iter(examples) {
            warn_if_cut(&example?);
        }
    }
    Ok(Box::new(DiffusionTask { job, diffusion, training, held_out }))
}

impl Task for DiffusionTask<'_> {
    fn spec(&self) -> Result<TaskSpec> {
        let (Self { job, diffusion, held_out, .. }, mut adam) = (self, Optimizer::adamw(0.0));
        adam.weight_decay = 0.0;
        let mut phase = Phase::new(diffusion.update(job), adam, diffusion.schedule.clone());
        phase.steps = diffusion.steps;
        let mut spec = TaskSpec::new(diffusion.network.model()?, vec![phase]);
        spec.inference
            .push(diffusion.scoring(job, held_out.as_ref().map_or(usize::MAX, Examples::len)));
        spec.validates = diffusion.loader.held_out.is_some();
        Ok(spec)
    }

    fn with_batch(&self, samples: usize, rows: usize) -> Option<serde_json::Value> {
        self.diffusion.with_batch(self.job, samples, rows)
    }

    fn data(&self) -> Result<DataSummary> {
        let mut data = DataSummary::default();
        if let Some(set) = &self.training {
            data.sizes.push(("the size of the training set".to_owned(), set.len()));
            data.fingerprints.push((TRAINING_SET.to_owned(), set.fingerprint()?.to_string()));
        }
        if let Some(set) = &self.held_out {
            data.sizes.push(("the size of the held-out set".to_owned(), set.len()));
            data.validation_fingerprint = Some(set.fingerprint()?.to_string());
        }
        Ok(data)
    }

    fn updates(&self, _: Epoch, from: usize, _: &Pipeline) -> Result<Updates<'_>> {
        let DiffusionConfig { network, loader, .. } = self.diffusion;
        let set = self.training.as_ref().context("the task has no training set")?;
        let mut stream = set.training(self.job.seed, loader.shuffle, from, loader.prefetch);
        let (size, parts) = (loader.batch_size, self.job.pipeline.micro_batches);
        let mut micro_batch = move |part: usize| {
            let rows = (part + 1) * size / parts - part * size / parts;
            let examples = stream.by_ref().take(rows);
            let examples = examples.map(|example| network.prepare(example.inspect(warn_if_cut)?));
            let examples = examples.collect::<Result<Vec<_>>>()?;
            network.batch(&examples, &examples)
        };
        let ranks = &self.job.session.ranks;
        let inputs = move || ranks.agree("the samples", (0..parts).map(&mut micro_batch).collect());
        let updates = std::iter::repeat_with(inputs).map(|batches| batches.map(Inputs::new));
        Ok(Updates::new(usize::MAX, updates))
    }

    /// Each example is scored twice with the same noise: with its own image or prompt, and with another's.
    fn validate(&self, _: Option<usize>, pipeline: &mut Pipeline) -> Result<Option<Validation>> {
        let Some(set) = &self.held_out else { return Ok(None) };
        let Workload { rows, micro_batches, .. } = self.diffusion.scoring(self.job, set.len());
        let (network, mut stream) =
            (self.diffusion.network, set.scoring(self.diffusion.loader.prefetch));
        let session = &self.job.session;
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
                let batches =
                    parts.map(|(examples, conditions)| network.batch(examples, conditions));
                batches.collect::<Result<Vec<_>>>()
            };
            anyhow::Ok([call(&own)?, call(&others)?])
        };
        let calls = (0..set.len().div_ceil(rows * micro_batches)).flat_map(|_| {
            match session.ranks.agree("the held-out samples", two_calls()) {
                Ok(calls) => calls
                    .into_iter()
                    .enumerate()
                    .map(|(kind, batches)| Ok((batches.clone(), (kind, batches))))
                    .collect(),
                Err(error) => vec![Err(error)],
            }
        });
        let mut totals = [(0.0, 0.0); 2];
        forward::run(session, pipeline, PREDICT, calls, |outputs, (kind, batches)| {
            for (batch, outputs) in batches.iter().zip(&outputs) {
                let (sum, values) = loss_terms(batch, outputs)?;
                totals[kind] = (totals[kind].0 + sum, totals[kind].1 + values);
            }
            Ok(())
        })?;
        let [loss, shuffled] = totals.map(|(sum, values)| sum / values);
        let figures = Value::from_iter(METRICS.into_iter().zip([loss, shuffled, baseline.loss()]));
        Ok(Some(Validation::new(json!({METRIC_GROUP: figures}), set.len())))
    }
}

/// Warns of the first example that was cut, and of no later one.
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
