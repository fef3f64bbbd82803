//! Writes the measured timeline, in the Trace Event format that Perfetto opens.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_runtime::UpdateReport;
use serde_json::json;

use crate::error::OrBadInput;
use crate::{files, outputs, run_folder};

/// This many events take about 200 MB, which is as much as a browser opens with ease.
const MOST_EVENTS: usize = 1_000_000;
const OPENING: &str = concat!(
    "{\"traceEvents\": [\n",
    r#"{"ph":"M","name":"process_name","pid":1,"args":{"name":"baton"}}"#
);
const ENDING: &str = "\n]}\n";

/// The file is whole JSON after every update: the next one writes over its ending.
pub struct TraceFile {
    path: PathBuf,
    file: File,
    ending_at: u64,
    events: usize,
    named_devices: BTreeSet<usize>,
}

impl TraceFile {
    /// Fails unless `path` is vacant or an earlier trace, and is no file that the `run` will write.
    /// It is called before any work.
    pub fn check_target(path: &Path, run: &Path) -> Result<()> {
        run_folder::refuse_files_of(run, path, "--trace")?;
        outputs::guard_in_place(path, "--trace", "trace of Baton's", || {
            files::starts_with(path, OPENING)
        })
    }

    pub fn create(path: &Path) -> Result<Self> {
        let file = File::create(path)
            .with_context(|| format!("--trace {}", path.display()))
            .or_bad_input()?;
        let mut trace = Self {
            path: path.to_owned(),
            file,
            ending_at: 0,
            events: 0,
            named_devices: BTreeSet::new(),
        };
        trace.append(OPENING.to_owned())?;
        Ok(trace)
    }

    pub fn add(&mut self, report: &UpdateReport) -> Result<()> {
        if self.events >= MOST_EVENTS {
            return Ok(());
        }
        let mut text = String::new();
        for span in &report.timeline {
            // Viewers treat thread 0 as special.
            let thread = span.device + 1;
            if self.named_devices.insert(span.device) {
                let name = json!({"name": format!("device {}", span.device)});
                let event = json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": thread, "args": name});
                text += &format!(",\n{event}");
            }
            let with_layer = span.layer.as_ref().map(|layer| format!("{} {layer}", span.action));
            let name = with_layer.unwrap_or_else(|| span.action.to_owned());
            let event = json!({
                "ph": "X",
                "name": name,
                "cat": span.action,
                "pid": 1,
                "tid": thread,
                "ts": span.start.as_nanos() as f64 / 1e3,
                "dur": span.duration.as_nanos() as f64 / 1e3,
                "args": {"update": report.update, "micro_batch": span.micro_batch.map(|index| index + 1)},
            });
            text += &format!(",\n{event}");
        }
        self.events += report.timeline.len();
        if self.events >= MOST_EVENTS {
            tracing::warn!("the timeline ends with update {}, at a million events", report.update);
        }
        self.append(text)
    }

    fn append(&mut self, text: String) -> Result<()> {
        let at = self.ending_at;
        self.ending_at += text.len() as u64;
        let written = self.file.write_all_at((text + ENDING).as_bytes(), at);
        written.with_context(|| format!("cannot write {}", self.path.display()))
    }
}
