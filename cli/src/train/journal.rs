//! Tells what a run does: to its logs, to the terminal, and to the timeline.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use baton_data::Skipped;
use baton_runtime::UpdateReport;
use indicatif::{HumanDuration, ProgressBar};
use serde_json::{Value, json};
use tracing::{info, warn};

use super::phase::Phase;
use super::task::Validation;
use super::trace::TraceFile;
use crate::console::{self, counted, printable};
use crate::ranks;
use crate::run_folder::exhibits::{Exhibit, Matches};
use crate::run_folder::{RunFolder, SKIPPED};

/// Without a terminal, the time between two lines of progress.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
const MOST_FILE_WARNINGS: usize = 10;

pub struct Journal<'a> {
    folder: &'a RunFolder,
    trace: Option<TraceFile>,
    bar: ProgressBar,
    last_line: Option<Instant>,
    print_every: Option<u64>,
    /// When the update in progress began.
    clock: Instant,
    samples: usize,
    seconds: f64,
    skipped_files: usize,
}

impl<'a> Journal<'a> {
    pub fn new(
        folder: &'a RunFolder,
        trace: Option<&Path>,
        updates_done: u64,
        last_update: u64,
        print_every: Option<u64>,
    ) -> Result<Self> {
        Ok(Self {
            folder,
            trace: trace.map(TraceFile::create).transpose()?,
            bar: console::bar("training", updates_done, last_update),
            last_line: None,
            print_every,
            clock: Instant::now(),
            samples: 0,
            seconds: 0.0,
            skipped_files: 0,
        })
    }

    /// Throughput leaves out validation and saving, so the clock starts again after those.
    pub fn start_clock(&mut self) {
        self.clock = Instant::now();
        self.bar.tick();
    }

    /// Over the updates of this process, if there were any.
    pub fn samples_per_second(&self) -> Option<f64> {
        (self.samples > 0).then(|| self.samples as f64 / self.seconds)
    }

    pub fn update(
        &mut self,
        report: &UpdateReport,
        phase: &Phase,
        epoch: u64,
        skipped: &[Skipped],
    ) -> Result<()> {
        let seconds = std::mem::replace(&mut self.clock, Instant::now()).elapsed().as_secs_f64();
        (self.samples, self.seconds) = (self.samples + report.rows, self.seconds + seconds);
        self.list_skipped(skipped, report.update, "training");
        let mut line = json!({
            "update": report.update,
            "epoch": epoch,
            "loss": report.loss,
            "lr": report.learning_rate,
            "samples": report.rows,
            "samples_per_second": report.rows as f64 / seconds,
            "grad_norm": report.gradient_norm,
            "loss_scale": report.loss_scale,
            "skipped": report.skipped,
        });
        phase.name.iter().for_each(|name| line["phase"] = name.as_str().into());
        self.folder.log_metrics(&line);
        self.folder.flush_logs()?;
        if report.skipped {
            info!(
                "Update {} is skipped: its gradients overflow at loss scale {}",
                report.update, report.loss_scale
            );
        }
        let status = format!(
            "loss {:.4}, {:.1} samples/s,",
            report.loss,
            self.samples as f64 / self.seconds
        );
        self.bar.set_message(status.clone());
        self.bar.set_position(report.update);
        let by_clock = || {
            self.bar.is_hidden()
                && self.last_line.is_none_or(|line| line.elapsed() >= LINE_INTERVAL)
        };
        if self.print_every.map_or_else(by_clock, |every| report.update.is_multiple_of(every)) {
            let (last, left) = (self.bar.length().unwrap_or(0), HumanDuration(self.bar.eta()));
            info!("Update {}/{last}: {status} {left} left", report.update);
            self.last_line = Some(Instant::now());
        }
        self.trace.as_mut().map_or(Ok(()), |trace| trace.add(report))
    }

    pub fn validation(&mut self, validation: Validation, update: u64, epoch: u64) -> Result<()> {
        let Validation { metrics, items, queries, .. } = validation;
        let headline = |(group, figures): (&String, &Value)| {
            let (name, figure) = entries(figures).next()?;
            Some(format!("{group} {name} {}", rounded(name, figure.as_f64()?)))
        };
        let headlines = entries(&metrics).filter_map(headline).collect::<Vec<_>>().join(", ");
        info!("Validation on {} after update {update}: {headlines}", counted(items, "item"));
        self.folder.log_metrics(
            &json!({"update": update, "epoch": epoch, "items": items, "metrics": metrics}),
        );
        self.folder.flush_logs()?;
        match ranks::is_leader() && !queries.is_empty() {
            true => Matches { update, items, queries }.write(self.folder),
            false => Ok(()),
        }
    }

    pub fn finish(&self) {
        self.bar.finish_and_clear();
        if self.skipped_files > 0 {
            let list = self.folder.path().join(SKIPPED);
            warn!(
                "{} could not be read; {} lists them",
                counted(self.skipped_files, "sample"),
                list.display()
            );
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

/// A row for each group of metrics, under a row of names. Other names start another table.
pub fn metrics_table(metrics: &Value) -> String {
    let names = |figures| entries(figures).map(|(name, _)| name.clone());
    let table = |groups: &[(&String, &Value)]| {
        let heads = entries(groups[0].1).map(|(name, _)| name.clone());
        let mut rows = vec![[String::new()].into_iter().chain(heads).collect::<Vec<_>>()];
        for &(group, figures) in groups {
            let cells = entries(figures)
                .map(|(name, figure)| rounded(name, figure.as_f64().unwrap_or(f64::NAN)));
            rows.push([group.clone()].into_iter().chain(cells).collect());
        }
        console::table(&rows, usize::MAX)
    };
    let groups: Vec<_> = entries(metrics).collect();
    groups.chunk_by(|a, b| names(a.1).eq(names(b.1))).map(table).collect::<Vec<_>>().join("\n")
}

pub fn rounded(name: &str, figure: f64) -> String {
    let decimals = if name.contains("loss") { 4 } else { 1 };
    format!("{figure:.decimals$}")
}

fn entries(object: &Value) -> impl Iterator<Item = (&String, &Value)> {
    object.as_object().into_iter().flatten()
}
