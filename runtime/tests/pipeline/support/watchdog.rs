use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{process, thread};

/// This is far more time than any test needs, so that only a hang reaches it.
const PATIENCE: Duration = Duration::from_secs(120);

/// A watchdog ends the process, naming the test, unless it is dropped in time.
pub struct Watchdog {
    _alive: Sender<()>,
}

impl Watchdog {
    pub fn start() -> Self {
        let (alive, dropped) = channel();
        let test = thread::current().name().unwrap_or("a test").to_owned();
        thread::spawn(move || {
            if dropped.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Timeout) {
                // `eprintln!` would be captured by the test harness, and lost.
                let _ = writeln!(std::io::stderr(), "{test} hangs");
                process::abort();
            }
        });
        Self { _alive: alive }
    }
}
