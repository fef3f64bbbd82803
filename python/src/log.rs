//! Sends Baton's messages to Python's logger `baton`.

use std::io::{self, Write};

use pyo3::prelude::*;
use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::exceptions::{in_python, keep_interrupt};

/// The subscriber is this library's own, so other extensions keep theirs.
pub fn start() {
    let plain = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    let _ = plain.with_writer(Logging).try_init();
}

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
        let log = |py: Python, level: u8| {
            let logger = py.import("logging")?.call_method1("getLogger", ("baton",))?;
            logger.call_method1("log", (level, "%s", in_python(text.trim()))).map(drop)
        };
        if let Some(level) = self.0 {
            // A handler that fails must not end a run.
            Python::try_attach(|py| log(py, level).unwrap_or_else(|it| keep_interrupt(py, &it)));
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
