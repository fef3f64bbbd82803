//! Holds all that a job takes from its surroundings: devices, other ranks, signals and a terminal.

mod console;
mod ending;
mod launch;
mod machine;
mod ranks;
mod signals;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Result, anyhow};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
pub use machine::{Accelerator, Devices, Machine};
pub use ranks::Ranks;
use serde_json::Value;
pub use signals::{Signal, Stopped, or_stopped};

use crate::error::{self, OutputClosed};
use crate::text::printable_lines;

/// Holds what a command has to say when it ends.
#[derive(Debug, Default)]
pub struct Outcome {
    /// Programs read this. The `baton` command prints it under `--json`.
    pub json: Value,
    /// People read this.
    pub text: String,
}

/// A session is where jobs run. Clones share the ranks, the bars and a request to stop.
///
/// The default one runs alone, prints nothing, and installs no logger, signal handler or panic hook.
#[derive(Clone, Default)]
pub struct Session {
    /// It chooses the devices.
    pub machine: Machine,
    /// These are the processes that run each job together.
    pub ranks: Ranks,
    /// Progress bars are drawn here.
    pub progress: Option<MultiProgress>,
    /// With this, [`Self::finish`] prints an outcome's JSON in place of its text.
    pub prints_json: bool,
    /// Only a session that owns its process has one.
    filter: Option<Arc<console::Filter>>,
    signals: Arc<signals::State>,
}

impl Session {
    /// Makes the session of a program that only runs jobs, as the `baton` command does.
    ///
    /// It logs and draws bars on standard error, sets libtorch's threads, keeps freed memory for
    /// reuse, and reports a layer's panic as one error. While it trains, SIGTERM, SIGINT, SIGHUP and
    /// SIGUSR1 stop the run with a checkpoint. A rank ends its process soon after another is lost.
    pub fn owning_the_process() -> Self {
        let (filter, bars) = (Arc::<console::Filter>::default(), MultiProgress::new());
        console::start(filter.clone(), bars.clone());
        baton_torch_ext::memory::keep_freed_pages();
        Self { progress: Some(bars), filter: Some(filter), ..Self::default() }
    }

    /// Makes this process the rank that torchrun or Slurm says it is. Without a launcher, it starts
    /// copies of itself until there are `processes`. The ranks meet when their first job starts.
    pub fn find_ranks(&mut self, processes: Option<usize>) -> Result<()> {
        self.ranks =
            Ranks::of_launch(launch::Launch::read(processes, |name| std::env::var(name).ok())?);
        if let (Some(filter), false) = (&self.filter, self.ranks.is_leader()) {
            filter.only_errors.store(true, Ordering::Relaxed);
            self.progress = None;
        }
        Ok(())
    }

    /// Prints the result, and returns the status for `main`: 2 for bad input, 1 for any other failure,
    /// and 128 plus the number of a signal. One of several ranks ends its process here, with the others.
    pub fn finish(&self, result: Result<Outcome>) -> ExitCode {
        let printed = result.and_then(|outcome| self.print(outcome));
        let ended = printed.map(|()| self.signal().map_or(0, Signal::exit_status));
        match ended {
            _ if !self.ranks.is_alone() => self.ranks.exit(ended),
            Ok(status) => status.into(),
            // This happens in `baton translate | head`, whose reader has all that it wants.
            Err(error) if error.is::<OutputClosed>() => {
                ExitCode::from(128 + signal_hook::consts::SIGPIPE as u8)
            }
            Err(error) => {
                tracing::error!("{error:#}");
                ExitCode::from(error::exit_status(&error))
            }
        }
    }

    pub(crate) fn owns_the_process(&self) -> bool {
        self.filter.is_some()
    }

    pub(crate) fn set_verbosity(&self, verbosity: usize) {
        self.filter.iter().for_each(|filter| filter.verbosity.store(verbosity, Ordering::Relaxed));
    }
}

/// Baton's own commands use these.
#[doc(hidden)]
impl Session {
    /// Prints an outcome, on the leader only.
    pub fn print(&self, Outcome { json, text }: Outcome) -> Result<()> {
        let text = if self.prints_json { json.to_string() } else { printable_lines(&text) };
        if text.is_empty() || !self.ranks.is_leader() { Ok(()) } else { self.write(&(text + "\n")) }
    }

    /// Writes to standard output, which has a command's result and nothing else.
    pub fn write(&self, text: &str) -> Result<()> {
        io::stdout().write_all(text.as_bytes()).map_err(|error| match error.kind() {
            io::ErrorKind::BrokenPipe => OutputClosed.into(),
            _ => anyhow!("cannot write to standard output: {error}"),
        })
    }

    /// Starts a bar that is drawn only on a terminal, and that leaves nothing behind.
    pub fn bar(&self, label: &str, done: u64, total: u64) -> ProgressBar {
        let style =
            ProgressStyle::with_template("{prefix} {wide_bar} {pos}/{len} {msg} {eta} left");
        let bar = self.new_bar(Some(total)).with_style(style.expect("the template is valid"));
        let bar = bar.with_prefix(label.to_owned()).with_position(done);
        bar.reset_eta();
        bar
    }

    /// Starts a spinner for work of unknown length. It goes when it is dropped.
    pub fn spinner(&self, label: &'static str) -> ProgressBar {
        let spinner =
            self.new_bar(None).with_style(ProgressStyle::default_spinner()).with_message(label);
        spinner.enable_steady_tick(Duration::from_millis(200));
        spinner
    }

    fn new_bar(&self, length: Option<u64>) -> ProgressBar {
        let bar = ProgressBar::with_draw_target(length, ProgressDrawTarget::hidden());
        let bar = self.progress.iter().fold(bar, |bar, bars| bars.add(bar));
        bar.with_finish(ProgressFinish::AndClear)
    }
}
