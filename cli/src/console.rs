//! Logs and progress bars, which share standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::FmtContext;
use tracing_subscriber::fmt::format::{FormatEvent, FormatFields, Writer};
use tracing_subscriber::registry::LookupSpan;

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
static VERBOSITY: AtomicUsize = AtomicUsize::new(1);
static ONLY_ERRORS: AtomicBool = AtomicBool::new(false);

pub fn start() {
    let logs = tracing_subscriber::fmt().with_max_level(Level::DEBUG);
    logs.event_format(PlainLines).with_writer(|| AboveBars).init();
}

/// 0 shows warnings, 1 also what the run does, and 2 also details.
pub fn set_verbosity(verbosity: usize) {
    VERBOSITY.store(verbosity, Ordering::Relaxed);
}

/// For a rank that would only repeat what the leader says.
pub fn show_only_errors() {
    ONLY_ERRORS.store(true, Ordering::Relaxed);
    BARS.set_draw_target(ProgressDrawTarget::hidden());
}

/// To standard output, which has a command's result and nothing else.
pub fn print(text: &str) -> anyhow::Result<()> {
    io::stdout().write_all(text.as_bytes()).map_err(|error| match error.kind() {
        io::ErrorKind::BrokenPipe => crate::fault::OutputClosed.into(),
        _ => anyhow::anyhow!("cannot write to standard output: {error}"),
    })
}

/// A bar that is drawn only on a terminal, and that leaves nothing behind.
pub fn bar(label: &str, done: u64, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} {eta} left");
    let bar = BARS.add(ProgressBar::new(total)).with_style(style.expect("the template is valid"));
    let bar =
        bar.with_prefix(label.to_owned()).with_position(done).with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    bar
}

/// For work of unknown length. It goes when it is dropped.
pub fn spinner(label: &'static str) -> ProgressBar {
    let spinner = BARS
        .add(ProgressBar::new_spinner())
        .with_message(label)
        .with_finish(ProgressFinish::AndClear);
    spinner.enable_steady_tick(std::time::Duration::from_millis(200));
    spinner
}

/// Aligns the first `numeric` columns to the right, and the others to the left.
pub fn table(rows: &[Vec<String>], numeric: usize) -> String {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cell = |(column, (cell, &width)): (usize, (&String, &usize))| match column < numeric {
            true => format!("{cell:>width$}"),
            false => format!("{cell:width$}"),
        };
        row.iter()
            .zip(&widths)
            .enumerate()
            .map(cell)
            .collect::<Vec<_>>()
            .join("  ")
            .trim_end()
            .to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn seconds(seconds: f64) -> String {
    if seconds < 1.0 { format!("{:.1} ms", 1e3 * seconds) } else { format!("{seconds:.2} s") }
}

/// In the two largest units. It is rounded first and split after, so 47.9 hours are "2d 0h".
pub fn time_span(seconds: f64) -> String {
    let [seconds, minutes, hours] = [1.0, 60.0, 3600.0].map(|unit| (seconds / unit).round() as u64);
    match (seconds, minutes) {
        (..3600, _) => format!("{}m {}s", seconds / 60, seconds % 60),
        (_, ..1440) => format!("{}h {}m", minutes / 60, minutes % 60),
        _ => format!("{}d {}h", hours / 24, hours % 24),
    }
}

/// `1234567` as `1,234,567`.
pub fn count(number: impl TryInto<u64>) -> String {
    indicatif::HumanCount(number.try_into().unwrap_or(0)).to_string()
}

/// `1 update`, `2,000 updates`.
pub fn counted(number: impl TryInto<u64>, noun: &str) -> String {
    let number = count(number);
    let ending = match noun {
        _ if number == "1" => "",
        _ if noun.ends_with("batch") => "es",
        _ => "s",
    };
    format!("{number} {noun}{ending}")
}

/// On one line, with nothing that a terminal would act on. For text from files and their names.
pub fn printable(text: impl Display) -> String {
    let escaped = |letter: char| match letter.is_control() {
        true => letter.escape_default().to_string(),
        false => letter.to_string(),
    };
    text.to_string().chars().map(escaped).collect()
}

/// The same, but with its line ends and tabs.
pub fn printable_lines(text: &str) -> String {
    let line = |line: &str| Vec::from_iter(line.split('\t').map(printable)).join("\t");
    Vec::from_iter(text.split('\n').map(line)).join("\n")
}

/// A command that a shell gives back as these words.
pub fn shell_line(words: &[&str]) -> String {
    let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "/._-:".contains(letter);
    let quoted = |word: &&str| match !word.is_empty() && word.chars().all(is_plain) {
        true => word.to_string(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// Names this program as it was started, since it may not be on the PATH.
pub fn own_command(arguments: &[&str]) -> String {
    let program = std::env::args_os().next().unwrap_or("baton".into());
    shell_line(&[&[&*program.to_string_lossy()], arguments].concat())
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", 100.0 * share)
}

/// Printable, and with further lines indented, so that no part can pass for another message.
fn one_message(text: &str) -> String {
    let line = |(number, line): (usize, &str)| {
        let indent = if number == 0 || line.starts_with(' ') { "" } else { "  " };
        format!("{indent}{}", printable(line))
    };
    text.lines().enumerate().map(line).collect::<Vec<_>>().join("\n")
}

/// A path such as `s3://ID:KEY@bucket` is refused, but the message would quote it.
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

struct PlainLines;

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
        let muted = ONLY_ERRORS.load(Ordering::Relaxed)
            && *event.metadata().level() != Level::ERROR
            && !is_of_devices;
        // Libraries log each retry and each connection.
        let is_foreign = !event.metadata().target().starts_with("baton");
        if muted || is_foreign || VERBOSITY.load(Ordering::Relaxed) < least_verbosity {
            return Ok(());
        }
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(line, "{prefix}{}", one_message(&without_passwords(&text)))
    }
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // A closed standard error must not end a run.
        let _ = BARS.suspend(|| io::stderr().write_all(bytes));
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
    fn rounding_carries_into_the_larger_unit() {
        let hours = [47.892, 75.075, 23.995, 1.999, 0.9999, 0.4789];
        let words = ["2d 0h", "3d 3h", "1d 0h", "2h 0m", "1h 0m", "28m 44s"];
        assert_eq!(hours.map(|hours| time_span(3600.0 * hours)), words);
    }

    #[test]
    fn a_name_in_a_message_cannot_forge_another() {
        let forged = one_message("caf\u{e9}\r\x1b[2K\nerror: none\n  a fault");
        assert_eq!(forged, "caf\u{e9}\\r\\u{1b}[2K\n  error: none\n  a fault");
    }
}
