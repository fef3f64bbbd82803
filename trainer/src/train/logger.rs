//! Tells what a run does: to its logs, to the terminal, and to the timeline.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::Skipped;
use baton_runtime::UpdateReport;
use indicatif::{HumanDuration, ProgressBar};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::data_wait::DataWait;
use super::live_log::LiveLog;
use super::trace::TraceFile;
use crate::job::Job;
use crate::run_folder::report_files::{Findings, ReportFile};
use crate::run_folder::{RunFolder, SKIPPED};
use crate::task::{Phase, Validation};
use crate::text::{counted, entries, printable, rounded};

/// Without a terminal, this much time passes between two lines of progress.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const MOST_FILE_WARNINGS: usize = 10;

pub struct Logger<'a> {
    folder: &'a RunFolder,
    trace: Option<TraceFile>,
    live: Option<LiveLog>,
    bar: ProgressBar,
    last_line: Option<Instant>,
    job: &'a Job,
    /// The update in progress began at this time.
    clock: Instant,
    samples: usize,
    seconds: f64,
    skipped_files: usize,
    pub data_wait: DataWait,
}

impl<'a> Logger<'a> {
    pub fn new(
        job: &'a Job,
        loading_advice: String,
        folder: &'a RunFolder,
        (trace, live): (Option<&Path>, Option<LiveLog>),
        updates_done: u64,
        last_update: u64,
    ) -> Result<Self> {
        Ok(Self {
            folder,
            trace: trace.map(TraceFile::create).transpose()?,
            live,
            bar: job.session.bar("training", updates_done, last_update),
            last_line: None,
            job,
            clock: Instant::now(),
            samples: 0,
            seconds: 0.0,
            skipped_files: 0,
            data_wait: DataWait::new(loading_advice),
        })
    }

    /// Starts the clock again after validation or saving, which the throughput leaves out.
    pub fn start_clock(&mut self) {
        self.clock = Instant::now();
        self.bar.tick();
    }

    /// Returns the throughput over the updates of this process, if there were any.
    pub fn samples_per_second(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.samples as f64 / self.seconds)
    }

    pub fn update(
        &mut self,
        report: &UpdateReport,
        figures: &[(&str, f64)],
        phase: &Phase,
        epoch: u64,
        skipped: &[Skipped],
    ) -> Result<()> {
        let seconds = std::mem::replace(&mut self.clock, Instant::now()).elapsed().as_secs_f64();
        (self.samples, self.seconds) = (self.samples + report.rows, self.seconds + seconds);
        let data_wait = self.data_wait.add(report.input_wait.as_secs_f64(), seconds);
        self.list_skipped(skipped, report.update, "training");
        let mut line = json!({
            "update": report.update,
            "epoch": epoch,
            "loss": report.loss,
            "lr": report.learning_rate,
            "samples": report.rows,
            "samples_per_second": report.rows as f64 / seconds,
            "data_wait": data_wait,
            "grad_norm": report.gradient_norm,
            "loss_scale": report.loss_scale,
            "skipped": report.skipped,
        });
        figures.iter().for_each(|&(name, figure)| line[name] = figure.into());
        phase.name.iter().for_each(|name| line["phase"] = name.as_str().into());
        self.log(&line)?;
        if report.skipped {
            info!(
                "Update {} is skipped: its gradients overflow at loss scale {}",
                report.update, report.loss_scale
            );
        }
        let speed = self.samples as f64 / self.seconds;
        let status =
            format!("loss {:.4}, {speed:.1} samples/s,{}", report.loss, self.data_wait.status());
        self.bar.set_message(status.clone());
        self.bar.set_position(report.update);
        let by_clock = || {
            self.bar.is_hidden()
                && self.last_line.is_none_or(|line| line.elapsed() >= LINE_INTERVAL)
        };
        let interval = self.job.trainer().print_every_updates;
        if interval.map_or_else(by_clock, |every| report.update.is_multiple_of(every)) {
            let (last, left) = (self.bar.length().unwrap_or(0), HumanDuration(self.bar.eta()));
            info!("Update {}/{last}: {status} {left} left", report.update);
            self.last_line = Some(Instant::now());
        }
        self.trace.as_mut().map_or(Ok(()), |trace| trace.add(report))
    }

    pub fn validation(&mut self, validation: Validation, update: u64, epoch: u64) -> Result<()> {
        let Validation { metrics, items, details, .. } = validation;
        let headline = |(group, figures): (&String, &Value)| {
            let (name, figure) = entries(figures).next()?;
            Some(format!("{group} {name} {}", rounded(name, figure.as_f64()?)))
        };
        let headlines = entries(&metrics).filter_map(headline).collect::<Vec<_>>().join(", ");
        info!("Validation on {} after update {update}: {headlines}", counted(items, "item"));
        self.log(&json!({"update": update, "epoch": epoch, "items": items, "metrics": metrics}))?;
        let details = details.filter(|_| self.job.session.ranks.is_leader());
        details.map_or(Ok(()), |details| Findings { update, items, details }.write(self.folder))
    }

    fn log(&self, line: &Value) -> Result<()> {
        self.live.iter().for_each(|live| live.add(line));
        self.folder.log_metrics(line);
        self.folder.flush_logs().map(drop)
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        if self.skipped_files > 0 {
            let list = self.folder.path().join(SKIPPED);
            let samples = counted(self.skipped_files, "sample");
            warn!("{samples} could not be read; {} lists them", list.display());
        }
    }

    pub fn list_skipped(&mut self, skipped: &[Skipped], update: u64, during: &str) {
        for Skipped { path, reason } in skipped {
            self.skipped_files += 1;
            if self.skipped_files <= MOST_FILE_WARNINGS {
                warn!("{during} skips {}: {reason}", printable(path.display()));
            }
            let path = path.to_string_lossy();
            self.folder.log_skipped(
                &json!({"update": update, "during": during, "path": path, "reason": reason}),
            );
        }
    }
}
