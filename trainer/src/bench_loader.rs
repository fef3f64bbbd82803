//! Measures how fast a job's training data loads when no model takes it.

use std::num::NonZeroU16;
use std::time::Instant;

use anyhow::{Result, ensure};
use baton_runtime::Pipeline;
use serde_json::json;

use crate::job::{Job, Use};
use crate::session::Outcome;
use crate::setup::{Purpose, Setup};
use crate::task::{Epoch, Task};
use crate::text::{self, counted};

/// Times the loading of this many `updates`, after one that warms up. A small set goes through
/// several epochs.
pub fn bench_loader(job: &Job, updates: NonZeroU16) -> Result<Outcome> {
    let (ranks, updates) = (&job.session.ranks, usize::from(updates.get()));
    job.join_ranks(json!({"the command": "bench --loader", "--updates": updates}))?;
    let (task, mut pipeline) = (job.open(Use::ResumedRun)?, None);
    let bar = job.session.bar("loading", 0, 1 + updates as u64);
    let (mut start, mut done, mut samples, mut skipped) = (Instant::now(), 0, 0, 0);
    let mut seconds = 0.0;
    for number in 0.. {
        let (epoch, before) = (Epoch { phase: 0, number }, done);
        let rest = match (task.updates_without_pipeline(epoch)?, &mut pipeline) {
            (Some(rest), _) => rest,
            (None, Some(pipeline)) => task.updates(epoch, 0, pipeline)?,
            (None, None) => task.updates(epoch, 0, pipeline.insert(pipeline_of(job, &*task)?))?,
        };
        for inputs in rest.inputs.take(1 + updates - done) {
            let inputs = inputs?;
            if done == 0 {
                start = Instant::now();
            } else {
                samples += inputs.batches.iter().map(|batch| batch.rows()).sum::<usize>();
                skipped += inputs.skipped.len();
            }
            (done, seconds) = (done + 1, start.elapsed().as_secs_f64());
            bar.inc(1);
        }
        ensure!(done > before, "the task's epoch has no samples");
        if done > updates {
            break;
        }
    }
    let seconds = ranks.gather("the time", Ok(seconds))?.into_iter().fold(0.0, f64::max);
    let speed = samples as f64 / seconds;
    let mut text = format!(
        "The loader gives {speed:.1} samples a second: {} for {} in {}, on {}",
        text::seconds(seconds),
        counted(samples, "sample"),
        counted(updates, "update"),
        counted(ranks.size(), "rank"),
    );
    if skipped > 0 {
        text += &format!(". It skipped {}, which `baton check` lists", counted(skipped, "file"));
    }
    let json = json!({
        "samples_per_second": speed,
        "samples": samples,
        "seconds": seconds,
        "updates": updates,
        "skipped_samples": skipped,
    });
    Ok(Outcome { json, text })
}

/// Builds the pipeline from which a task learns what this rank reads.
fn pipeline_of(job: &Job, task: &dyn Task) -> Result<Pipeline> {
    let mut setup = Setup::of_spec(job, task.spec()?, Purpose::Run)?;
    setup.checked_plans()?;
    setup.pipeline(&setup.split)
}
