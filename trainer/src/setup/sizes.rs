//! Finds the other sizes of micro-batch that a job could have.

use std::collections::BTreeMap;

use anyhow::Result;
use serde_json::Value;
use tracing::warn;

use super::{Purpose, Setup};
use crate::bad_input;
use crate::job::{Job, Use};
use crate::task::Workload;

/// The search for the largest batch ends at this many rows, or within one part in this many.
const MOST_ROWS: usize = 1 << 16;
const RESOLUTION: usize = 32;

/// Holds a job's config and measured layers, at one size of micro-batch.
#[derive(Clone)]
pub struct Size {
    pub document: Value,
    pub setup: Setup,
}

impl Size {
    pub fn of(job: &Job, purpose: Purpose) -> Result<Self> {
        let setup = Setup::of_spec(job, job.open(Use::Plan)?.spec()?, purpose)?;
        Ok(Self { document: job.document.clone(), setup })
    }

    pub fn work(&self) -> &Workload {
        &self.setup.workloads[0]
    }

    /// Cuts the job's batch into the next two larger numbers of micro-batches and the next two smaller ones,
    /// of those that the devices can share evenly. Sizes with `known` rows are left out.
    pub fn neighbours(&self, job: &Job, known: &[usize]) -> Result<Vec<Self>> {
        let (task, work, devices) =
            (job.open(Use::Plan)?, self.work(), self.setup.split.devices.len());
        let (samples, odd_part) = (work.samples(), devices >> devices.trailing_zeros());
        let counts =
            (0..usize::BITS / 2).map(|power| odd_part << power).filter(|&count| count <= samples);
        let (fewer, more): (Vec<_>, Vec<_>) =
            counts.filter(|&it| it != work.micro_batches).partition(|&it| it < work.micro_batches);
        let cut = |count: usize| {
            let least = samples.div_ceil(count);
            (least..=samples.min(2 * least))
                .find_map(|rows| Some((rows, task.with_batch(samples, rows)?)))
        };
        let counts = fewer.into_iter().rev().take(2).chain(more.into_iter().take(2));
        let mut cuts = BTreeMap::from_iter(counts.filter_map(cut));
        cuts.remove(&work.rows);
        let measured = |(rows, document): (usize, Value)| {
            let size = Self::of_document(job, document);
            size.inspect_err(|error| warn!("micro-batches of {rows} are left out: {error:#}")).ok()
        };
        Ok(cuts
            .into_iter()
            .filter(|(rows, _)| !known.contains(rows))
            .filter_map(measured)
            .collect())
    }

    /// Returns the job with as many micro-batches as this has, and with about the most rows that `fit`.
    pub fn largest(&self, job: &Job, fits: impl Fn(&Self) -> Result<bool>) -> Result<Option<Self>> {
        let (task, Workload { micro_batches, rows, .. }) = (job.open(Use::Plan)?, self.work());
        if task.with_batch(micro_batches * rows, *rows).is_none() {
            return Err(bad_input!(
                "{}: --largest-batch cannot resize a config of this dialect",
                job.file.display()
            ));
        }
        let mut best = fits(self)?.then(|| self.clone());
        let (mut fitting, mut too_many) =
            if best.is_some() { (*rows, None) } else { (0, Some(*rows)) };
        loop {
            let next =
                too_many.map_or(MOST_ROWS.min(2 * fitting), |too_many| (fitting + too_many) / 2);
            if next <= fitting + fitting / RESOLUTION {
                return Ok(best);
            }
            let resized = (fitting + 1..=next)
                .rev()
                .find_map(|rows| task.with_batch(micro_batches * rows, rows));
            match resized.map(|document| Self::of_document(job, document)) {
                None => fitting = next,
                Some(Ok(size)) if fits(&size)? => (fitting, best) = (next, Some(size)),
                Some(Ok(_)) => too_many = Some(next),
                Some(Err(error)) => {
                    warn!("micro-batches of about {next} count as too large: {error:#}");
                    too_many = Some(next);
                }
            }
        }
    }

    fn of_document(job: &Job, document: Value) -> Result<Self> {
        Self::of(&job.with_document(document, Vec::new())?, Purpose::Search)
    }
}
