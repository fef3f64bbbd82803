//! Calls back into Python, for weights, batches and the live log. All of this runs on the caller's thread.

use std::sync::Arc;

use anyhow::{Context, Result};
use baton_runtime::{Batch, Error, Model, Pipeline, UpdateReport};
use baton_stages::weights::Unread;
use pyo3::prelude::*;
use serde_json::{Value, json};
use tracing::warn;

use crate::exceptions::keep_interrupt;
use crate::handover::{self, Layout};
use crate::network::EVALUATE;

/// `read` takes a weight's name, and puts its tensor.
pub fn weights(model: &Model, read: &Arc<Py<PyAny>>) -> Unread {
    let mut weights = Unread::default();
    for (name, _) in model.parameter_shapes() {
        let (read, own_name) = (read.clone(), name.to_owned());
        weights.insert(name, move || {
            let called = Python::attach(|py| {
                read.call1(py, (&own_name,)).map(drop).inspect_err(|it| keep_interrupt(py, it))
            });
            let taken = called.map_err(Into::into).and_then(|()| handover::take());
            let weight = taken.and_then(|mut tensors| tensors.pop().context("it has no value"));
            weight.map_err(|error| Error::Invalid(format!("cannot read `{own_name}`: {error}")))
        });
    }
    weights
}

/// Yields the micro-batches that a Python iterator puts. It yields their layout, and their weight in a
/// mean over all of its items.
pub fn batches(iterator: Py<PyAny>) -> impl Iterator<Item = Result<(Vec<Batch>, f64)>> {
    let next = move || {
        Python::attach(|py| -> PyResult<Option<(Layout, f64)>> {
            iterator.bind(py).try_iter()?.next().map(|item| item?.extract()).transpose()
        })
    };
    std::iter::from_fn(move || next().transpose()).map(|item| {
        let (layout, weight) = item?;
        Ok((handover::take_batches(&layout)?, weight))
    })
}

/// Returns the weighted mean of the batches' losses in evaluation mode, and their rows. A batch's loss is
/// the sum of its micro-batches' results over its rows. `pause` is called between batches.
pub fn mean_loss(
    pipeline: &mut Pipeline,
    iterator: Py<PyAny>,
    pause: impl Fn() -> Result<()>,
) -> Result<(f64, usize)> {
    let (mut sum, mut weights, mut all_rows) = (0.0, 0.0, 0);
    for item in batches(iterator) {
        pause()?;
        let (micro_batches, weight) = item?;
        let rows: usize = micro_batches.iter().map(Batch::rows).sum();
        for outputs in pipeline.forward(EVALUATE, &micro_batches)? {
            let loss = outputs.field("loss").context("the graph gives no loss")?;
            sum += weight * loss.f_double_value(&[])? / rows as f64;
        }
        (weights, all_rows) = (weights + weight, all_rows + rows);
    }
    Ok((sum / weights, all_rows))
}

/// Returns what passes figures to the `logged` method of `feed`. A failure there does not end the run.
pub fn live_log(feed: Py<PyAny>) -> impl Fn(String) + Send {
    move |figures| {
        Python::attach(|py| {
            if let Err(error) = feed.call_method1(py, "logged", (figures,)) {
                keep_interrupt(py, &error);
                warn!("the client of Weights & Biases has failed: {error}");
            }
        })
    }
}

/// Returns the arguments of a `baton.Report` as JSON, in which a number that is not finite is null.
pub fn report(report: &UpdateReport) -> Value {
    json!({
        "update": report.update,
        "rows": report.rows,
        "loss": report.loss,
        "lr": report.learning_rate,
        "grad_norm": report.gradient_norm,
        "skipped": report.skipped,
    })
}
