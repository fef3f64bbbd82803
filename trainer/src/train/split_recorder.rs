//! Keeps the run's picture of its split up to date: the measured timetable and the memory peaks.

use std::collections::BTreeSet;

use anyhow::Result;
use baton_runtime::{Pipeline, Span, UpdateReport};

use crate::run_folder::RunFolder;
use crate::run_folder::report_files::{ReportFile, SplitView};
use crate::session::Ranks;
use crate::timetable::{self, Timetable, drawn_columns};
use crate::{files, setup};

/// The first updates warm up, and timing slows a GPU, so one of the first few stands for all.
pub const TRACED_UPDATES: u64 = 3;

pub struct SplitRecorder<'a> {
    ranks: &'a Ranks,
    folder: &'a RunFolder,
    pub view: SplitView,
    pub replayed_passes: u64,
    seen: u64,
    /// This is the update to show, with its rows and this rank's spans.
    sample: Option<(u64, usize, Vec<Span>)>,
    is_sample_new: bool,
}

impl<'a> SplitRecorder<'a> {
    /// Starts recording. What an earlier start has measured stays until this one has measured something.
    pub fn new(ranks: &'a Ranks, folder: &'a RunFolder, view: SplitView) -> Result<Self> {
        ranks.on_leader("the split", || {
            let is_written = files::exists(&folder.path().join(SplitView::FILE))?;
            if is_written { Ok(()) } else { view.write(folder) }
        })?;
        Ok(Self {
            ranks,
            folder,
            view,
            replayed_passes: 0,
            seen: 0,
            sample: None,
            is_sample_new: false,
        })
    }

    pub fn see(&mut self, report: UpdateReport) {
        self.seen += 1;
        // An epoch's last update may be short.
        let is_whole = self.sample.as_ref().is_none_or(|&(_, rows, _)| report.rows >= rows);
        if self.seen <= TRACED_UPDATES && is_whole {
            self.sample = Some((report.update, report.rows, report.timeline));
            self.is_sample_new = true;
        }
    }

    /// Writes the view if it has changed. All ranks call this together, after each call to the devices.
    pub fn refresh(&mut self, pipeline: &Pipeline) -> Result<()> {
        let peaks = |view: &SplitView| Vec::from_iter(view.devices.iter().map(|it| it.peak_bytes));
        let before = peaks(&self.view);
        setup::add_peaks(self.ranks, &mut self.view.devices, pipeline)?;
        self.replayed_passes = setup::replayed_passes(self.ranks, pipeline)?;
        let Some((update, _, spans)) = &self.sample else { return Ok(()) };
        if std::mem::take(&mut self.is_sample_new) {
            self.view.timetable = measured(self.ranks, spans, self.view.timetable.rows.len())?;
            self.view.measured_update = Some(*update);
        } else if before == peaks(&self.view) {
            return Ok(());
        }
        self.ranks.on_leader("the split", || self.view.write(self.folder))
    }
}

/// Joins the ranks' spans into a timetable. Their clocks differ, and are matched at the step, which
/// all begin on the same verdict.
fn measured(ranks: &Ranks, spans: &[Span], devices: usize) -> Result<Timetable> {
    let start = |span: &Span| span.start.as_secs_f64();
    let first = spans.iter().map(start).reduce(f64::min).unwrap_or(0.0);
    let last = spans.iter().map(timetable::end).fold(first, f64::max);
    let verdict = spans.iter().filter(|span| span.action == "step").map(start).fold(last, f64::min);
    let extents = ranks.gather("the timeline's ends", Ok([verdict - first, last - verdict]))?;
    let [before, after] =
        [0, 1].map(|end| extents.iter().map(|ends| ends[end]).fold(0.0, f64::max));
    let own: BTreeSet<_> = spans.iter().map(|span| span.device).collect();
    let mut whole =
        Timetable::new(spans, own, verdict - before..verdict + after, drawn_columns(devices));
    whole.rows = ranks.gather("the timeline", Ok(whole.rows))?.into_iter().flatten().collect();
    Ok(whole)
}
