//! SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask a run to stop with a checkpoint, and end any other command.

use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use baton_data::storage::drafts;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, exit, signal_name};
use tracing::warn;

use crate::{Outcome, ranks};

static RECEIVED: OnceLock<Signal> = OnceLock::new();
/// The signal that all ranks know of.
static SHARED: OnceLock<Signal> = OnceLock::new();

#[derive(Clone, Copy)]
pub struct Signal(i32);

impl Signal {
    pub fn name(self) -> &'static str {
        signal_name(self.0).unwrap_or("a signal")
    }

    pub fn exit_status(self) -> u8 {
        128 + self.0 as u8
    }
}

/// Unwinds long work after a signal. It is no failure: see [`or_stopped`].
#[derive(Debug, thiserror::Error)]
#[error("stopped by a signal")]
pub struct Stopped;

/// While this lasts nothing has been written, so a signal ends a lone process at once.
pub struct StartUp(Arc<Mutex<bool>>);

impl StartUp {
    /// From now on a signal is only noted.
    pub fn end(self) {
        *self.0.lock().expect("nothing panics under this lock") = false;
    }
}

/// Starts listening. `during_start_up` gives what to print if the process ends that early.
pub fn watch(during_start_up: impl Fn(Signal) -> Outcome + Send + 'static) -> Result<StartUp> {
    let mut signals =
        Signals::new([SIGTERM, SIGINT, SIGUSR1].into_iter().chain(not_ignored([SIGHUP])))?;
    // A rank that left at once would look lost to the others.
    let starting = Arc::new(Mutex::new(ranks::is_alone()));
    let start_up = StartUp(starting.clone());
    std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
        let mut interrupted = false;
        for signal in signals.forever().map(Signal) {
            // The lock is held to the exit, so the run cannot begin to write meanwhile.
            if let Ok(true) = starting.lock().as_deref() {
                let _ = during_start_up(signal).print();
                exit(signal.exit_status().into());
            }
            // Schedulers repeat SIGTERM, so only a person's second Ctrl-C gives up the checkpoint.
            if signal.0 == SIGINT && std::mem::replace(&mut interrupted, true) {
                warn!("a second SIGINT: the updates since the last checkpoint are lost");
                exit(signal.exit_status().into());
            }
            if RECEIVED.set(signal).is_ok() {
                let way_out = if interrupted { ". Press Ctrl-C again to quit without" } else { "" };
                warn!("{}: stopping with a checkpoint{way_out}", signal.name());
            }
        }
    })?;
    Ok(start_up)
}

/// For a command that has nothing to save: a signal ends it as ever, once its drafts are gone.
pub fn end_without_drafts() -> Result<()> {
    let mut signals = Signals::new(not_ignored([SIGTERM, SIGINT, SIGHUP]))?;
    std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
        for signal in signals.forever() {
            drafts::give_up_all(|| _ = emulate_default_handler(signal));
        }
    })?;
    Ok(())
}

/// Without those that the process was started to ignore, as by `nohup`.
fn not_ignored<const N: usize>(signals: [i32; N]) -> impl Iterator<Item = i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    signals.into_iter().filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}

/// The first signal, if there was one. Among several ranks, only [`share`] changes the answer, so
/// all act on it at the same point.
pub fn received() -> Option<Signal> {
    if ranks::is_alone() { RECEIVED.get() } else { SHARED.get() }.copied()
}

/// Lets all ranks know of a signal that any of them has had.
pub fn share() -> Result<()> {
    let all = ranks::gather("signals", Ok(RECEIVED.get().map(|signal| signal.0)))?;
    if let Some((rank, number)) =
        all.into_iter().enumerate().find_map(|(rank, number)| Some((rank, number?)))
        && SHARED.set(Signal(number)).is_ok()
        && RECEIVED.get().is_none()
    {
        warn!("{} to rank {rank}: stopping with a checkpoint", Signal(number).name());
    }
    Ok(())
}

/// For work that can be dropped halfway, such as a validation.
pub fn check() -> Result<(), Stopped> {
    received().map_or(Ok(()), |_| Err(Stopped))
}

/// Counts [`Stopped`] as success.
pub fn or_stopped(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is::<Stopped>() { Ok(()) } else { Err(error) })
}
