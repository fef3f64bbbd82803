//! What the runtime says through `tracing`, from any thread of this process.

use std::io::{self, Write};
use std::sync::{Mutex, Once};

static SAID: Mutex<Vec<u8>> = Mutex::new(Vec::new());

struct Log;

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        SAID.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Returns the lines with `part` in them that are said during `body`.
pub fn warnings_with(part: &str, body: impl FnOnce()) -> Vec<String> {
    static LISTENING: Once = Once::new();
    LISTENING.call_once(|| tracing_subscriber::fmt().with_writer(|| Log).init());
    let start = SAID.lock().unwrap().len();
    body();
    let said = String::from_utf8(SAID.lock().unwrap()[start..].to_vec()).unwrap();
    said.lines().filter(|line| line.contains(part)).map(str::to_owned).collect()
}
