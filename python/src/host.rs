//! What Baton shares with the Python process: exceptions, the log, and its place among the ranks.

use std::io::{self, Write};
use std::sync::Once;

use anyhow::Result;
use baton_runtime::Error;
use baton_torch_dispatch::Randomness;
use baton_trainer::{Ranks, Session};
use parking_lot::Mutex;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

/// A process joins its group once, for all of its pipelines.
static RANKS: Mutex<Option<Ranks>> = Mutex::new(None);

/// Runs `work` without the GIL. Bad input becomes a `ValueError`, an exception from a call back into
/// Python stays what it is, and any other failure is a `RuntimeError`.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    static LOG: Once = Once::new();
    LOG.call_once(|| {
        let plain = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
        let _ = plain.with_writer(Logging).try_init();
    });
    py.detach(work).map_err(|error| {
        error.downcast().unwrap_or_else(|error| {
            // libtorch appends its C++ stack.
            let text = format!("{error:#}");
            let text = in_python(text.split("\nException raised from").next().unwrap_or_default());
            match baton_trainer::error::exit_status(&error) {
                2 => PyValueError::new_err(text),
                _ => PyRuntimeError::new_err(text),
            }
        })
    })
}

/// Rewords the trainer's advice, which names the command's options and a config's keys.
pub fn in_python(message: &str) -> String {
    const NAMES: [(&str, &str); 9] = [
        ("Add --resume", "Give `resume=True`"),
        ("--out", "`out`"),
        ("--devices", "`devices`"),
        ("--device-memory", "`device_memory`"),
        ("--replicas", "`replicas`"),
        ("--threads", "`threads`"),
        ("--accelerator cpu", "`devices=[\"cpu\"]`"),
        ("`batch_size`", "the rows of a micro-batch"),
        ("`pipeline.", "`"),
    ];
    NAMES.iter().fold(message.to_owned(), |text, (theirs, ours)| text.replace(theirs, ours))
}

/// Returns the ranks that a launcher such as torchrun has started.
pub fn ranks() -> Result<Ranks> {
    let mut known = RANKS.lock();
    if known.is_none() {
        let mut session = Session::default();
        session.find_ranks(None)?;
        *known = Some(session.ranks);
    }
    Ok(known.clone().unwrap_or_default())
}

/// Waits for the other ranks to end, or tells them of this one's `failure`.
#[pyfunction]
pub fn leave_ranks(py: Python, failure: Option<String>) -> PyResult<()> {
    let Some(ranks) = RANKS.lock().take() else { return Ok(()) };
    detached(py, || {
        let Some(failure) = failure else { return Ok(ranks.group().finish()?) };
        ranks.group().fail(Error::Failed(format!("rank {}: {failure}", ranks.rank())));
        Ok(())
    })
}

/// Calls `body` with [`Randomness::Steady`].
#[pyfunction]
pub fn steadily<'py>(body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let result = Randomness::Steady.during(|| body.call0());
    result.map_err(|error| PyRuntimeError::new_err(error.to_string()))?
}

/// Sends Baton's messages to Python's logger `baton`.
struct Logging;

/// A message has the level's number in Python, or none if it is another library's.
struct Message(Option<u8>);

impl MakeWriter<'_> for Logging {
    type Writer = Message;

    fn make_writer(&self) -> Message {
        Message(None)
    }

    fn make_writer_for(&self, event: &Metadata) -> Message {
        let level = if *event.level() <= Level::WARN { 30 } else { 20 };
        Message(event.target().starts_with("baton").then_some(level))
    }
}

impl Write for Message {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(bytes);
        let log = |level: u8| {
            Python::try_attach(|py| {
                let logger = py.import("logging")?.call_method1("getLogger", ("baton",))?;
                logger.call_method1("log", (level, "%s", in_python(text.trim()))).map(drop)
            })
        };
        // A handler that fails must not end a run.
        let _ = self.0.map(log);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
