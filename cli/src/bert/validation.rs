//! Losses and accuracies on held-out sequences. Each is a mean over all tokens or pairs, so the size
//! of a micro-batch does not weigh in.

use anyhow::{Context, Result};
use baton_data::corpus::Masked;
use baton_runtime::Pipeline;
use baton_stages::bert;
use serde_json::Value;

use super::config::PhaseConfig;
use crate::{forward, signals};

/// `mask_loss` counts only the positions that are shown as `[MASK]`.
const NAMES: [&str; 6] =
    ["loss", "token_loss", "mask_loss", "token_accuracy", "next_loss", "next_accuracy"];

pub fn group(length: usize) -> String {
    format!("length_{length}")
}

/// What `trainer.monitor` may name.
pub fn metric_names(lengths: &[usize]) -> Vec<String> {
    lengths
        .iter()
        .flat_map(|&length| NAMES.map(|name| format!("{}@{name}", group(length))))
        .collect()
}

pub fn score(
    pipeline: &mut Pipeline,
    phase: &PhaseConfig,
    samples: &[Masked],
    mask_id: u32,
    micro_batches_per_call: usize,
) -> Result<Value> {
    let calls = samples.chunks(phase.engine.rows * micro_batches_per_call);
    let mut scores: [Vec<f64>; 4] = Default::default();
    let calls = calls.map(|samples| Ok((phase.micro_batches(samples)?, ())));
    forward::run(pipeline, &bert::scoring_graph(phase.length), calls, |outputs, ()| {
        for output in outputs {
            for (name, values) in bert::SCORES.into_iter().zip(&mut scores) {
                values.extend(Vec::<f64>::try_from(
                    output.field(name).context("a score is missing")?,
                )?);
            }
        }
        Ok(signals::check()?)
    })?;
    let shown = samples
        .iter()
        .flat_map(|sample| sample.masks.iter().map(|&(position, _)| sample.ids[position]));
    let hidden: Vec<_> =
        shown.zip(&scores[0]).filter(|&(id, _)| id == mask_id).map(|(_, &loss)| loss).collect();
    let mean = |values: &Vec<f64>| values.iter().sum::<f64>() / values.len() as f64;
    let [token_loss, token_hits, next_loss, next_hits] = scores.each_ref().map(mean);
    let figures = [
        token_loss + next_loss,
        token_loss,
        mean(&hidden),
        100.0 * token_hits,
        next_loss,
        100.0 * next_hits,
    ];
    Ok(NAMES.into_iter().zip(figures).collect())
}
