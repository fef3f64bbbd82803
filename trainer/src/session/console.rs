//! Writes Baton's messages to standard error, above the progress bars.

use std::io::{self, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use indicatif::MultiProgress;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

use crate::text::printable;

#[derive(Default)]
pub struct Filter {
    /// 0 shows warnings, 1 also what the run does, and 2 also details.
    pub verbosity: AtomicUsize,
    /// It is set on a rank that would only repeat what the leader says.
    pub only_errors: AtomicBool,
}

/// Sets the process's subscriber, unless it has one.
pub fn start(filter: Arc<Filter>, bars: MultiProgress) {
    filter.verbosity.store(1, Ordering::Relaxed);
    let logs =
        tracing_subscriber::fmt().with_max_level(Level::DEBUG).event_format(PlainLines(filter));
    drop(logs.with_writer(move || AboveBars(bars.clone())).try_init());
}

/// Makes text printable and indents its further lines, so that no part can pass for another message.
fn one_message(text: &str) -> String {
    let line = |(number, line): (usize, &str)| {
        let indent = if number == 0 || line.starts_with(' ') { "" } else { "  " };
        format!("{indent}{}", printable(line))
    };
    text.lines().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

/// Hides credentials. A path such as `s3://ID:KEY@bucket` is refused, but the message would quote it.
fn without_passwords(text: &str) -> String {
    let mut parts = text.split("://");
    let first = parts.next().unwrap_or_default().to_owned();
    parts.fold(first, |shown, part| {
        let word = part.split(char::is_whitespace).next().unwrap_or_default();
        let has_user = word.split('/').next().is_some_and(|host| host.contains(':'));
        match word.rfind('@').filter(|_| has_user) {
            Some(at) => format!("{shown}://***{}", &part[at..]),
            None => format!("{shown}://{part}"),
        }
    })
}

struct PlainLines(Arc<Filter>);

impl<S, N> FormatEvent<S, N> for PlainLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<S, N>,
        mut line: Writer,
        event: &Event,
    ) -> std::fmt::Result {
        let (least_verbosity, prefix) = match *event.metadata().level() {
            Level::ERROR => (0, "error: "),
            Level::WARN => (0, "warning: "),
            Level::INFO => (1, ""),
            _ => (2, ""),
        };
        // The runtime warns of this process's own devices, which the leader knows nothing of.
        let is_of_devices = ["baton_runtime", "baton_torch_ext"]
            .iter()
            .any(|it| event.metadata().target().starts_with(it));
        let muted = self.0.only_errors.load(Ordering::Relaxed)
            && *event.metadata().level() != Level::ERROR
            && !is_of_devices;
        // Libraries log each retry and each connection.
        let is_foreign = !event.metadata().target().starts_with("baton");
        if muted || is_foreign || self.0.verbosity.load(Ordering::Relaxed) < least_verbosity {
            return Ok(());
        }
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(line, "{prefix}{}", one_message(&without_passwords(&text)))
    }
}

struct AboveBars(MultiProgress);

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A closed standard error must not end a run.
        let _ = self.0.suspend(|| io::stderr().write_all(bytes));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_password_in_an_address_is_not_shown() {
        assert_eq!(
            without_passwords("s3://ID:a/b@lab/x: s3://lab/a@b"),
            "s3://***@lab/x: s3://lab/a@b"
        );
    }

    #[test]
    fn a_name_in_a_message_cannot_forge_another() {
        let forged = one_message("caf\u{e9}\r\x1b[2K\nerror: none\n  a fault");
        assert_eq!(forged, "caf\u{e9}\\r\\u{1b}[2K\n  error: none\n  a fault");
    }
}
