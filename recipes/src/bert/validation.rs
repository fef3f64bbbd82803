//! Computes losses and accuracies on held-out sequences. Each is a mean over all tokens or pairs, so
//! the size of a micro-batch does not weigh in.

use anyhow::{Context, Result};
use baton_runtime::Pipeline;
use baton_stages::bert;
use baton_stages::bert::Sequence;
use baton_trainer::{Job, forward};
use serde_json::Value;

use super::config::PhaseConfig;

/// `mask_loss` counts only the positions that are shown as `[MASK]`.
const NAMES: [&str; 6] =
    ["loss", "token_loss", "mask_loss", "token_accuracy", "next_loss", "next_accuracy"];

pub fn group(length: usize) -> String {
    format!("length_{length}")
}

/// Lists the metrics that `trainer.monitor` may name.
pub fn metric_names(lengths: &[usize]) -> Vec<String> {
    let names = |&length: &usize| NAMES.map(|name| format!("{}@{name}", group(length)));
    lengths.iter().flat_map(names).collect()
}

pub fn score(
    job: &Job,
    pipeline: &mut Pipeline,
    phase: &PhaseConfig,
    samples: &[Sequence],
    mask_id: u32,
) -> Result<Value> {
    let calls = samples.chunks(phase.engine.rows * job.pipeline.inference_micro_batches_per_call);
    let mut scores: [Vec<f64>; 4] = Default::default();
    let calls = calls.map(|samples| Ok((phase.micro_batches(samples)?, ())));
    let graph = bert::scoring_graph(phase.length);
    forward::run(&job.session, pipeline, &graph, calls, |outputs, ()| {
        for output in outputs {
            for (name, values) in bert::SCORES.into_iter().zip(&mut scores) {
                let score = output.field(name).context("a score is missing")?;
                values.extend(Vec::<f64>::try_from(score)?);
            }
        }
        Ok(())
    })?;
    let shown = samples
        .iter()
        .flat_map(|sample| sample.masks.iter().map(|&(position, _)| sample.ids[position]));
    let hidden: Vec<_> =
        shown.zip(&scores[0]).filter(|&(id, _)| id == mask_id).map(|(_, &loss)| loss).collect();
    let mean = |values: &Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let [token_loss, token_hits, next_loss, next_hits] = scores.each_ref().map(mean);
    let loss = token_loss + next_loss;
    let figures =
        [loss, token_loss, mean(&hidden), 100.0 * token_hits, next_loss, 100.0 * next_hits];
    Ok(NAMES.into_iter().zip(figures).collect())
}
