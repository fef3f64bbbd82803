//! SIGTERM, SIGINT, SIGHUP and SIGUSR1 ask a run to stop with a checkpoint, and end any other command.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};

use anyhow::Result;
use baton_data::storage::drafts;
use serde::Serialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use signal_hook::low_level::{emulate_default_handler, exit, signal_name};
use tracing::warn;

use super::{Outcome, Session};

type Farewell = Box<dyn Fn(Signal) -> Outcome + Send>;

#[derive(Default)]
pub struct State {
    received: OnceLock<Signal>,
    /// All ranks know of this one.
    shared: OnceLock<Signal>,
    /// While a run starts it has written nothing, so a signal prints this and ends the process at once.
    farewell: Mutex<Option<Farewell>>,
    is_watched: AtomicBool,
}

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

impl Session {
    /// Asks the run to stop with a checkpoint, as SIGINT does. Any thread may call it.
    pub fn request_stop(&self) {
        let _ = self.signals.received.set(Signal(SIGINT));
    }

    /// Makes a session for work that is to be finished even after a stop.
    #[doc(hidden)]
    pub fn without_stop(&self) -> Self {
        Self { signals: Default::default(), ..self.clone() }
    }

    /// Fails, at the same point on all ranks, once a stop has been asked for. A long
    /// [`validation`](crate::Task::validate) calls it now and then, and passes the error on.
    pub fn check_for_stop(&self) -> Result<()> {
        self.share_signals(())?;
        self.signal().map_or(Ok(()), |_| Err(Stopped.into()))
    }

    /// Returns the first signal. Among several ranks, only [`Self::share_signals`] changes the answer,
    /// so all act on it at the same point.
    pub(crate) fn signal(&self) -> Option<Signal> {
        if self.ranks.is_alone() { self.signals.received.get() } else { self.signals.shared.get() }
            .copied()
    }

    /// Lets all ranks know of a signal that any of them has had, and gathers a value in the same exchange.
    pub(crate) fn share_signals<T: Serialize + DeserializeOwned>(&self, own: T) -> Result<Vec<T>> {
        let State { received, shared, .. } = &*self.signals;
        let all = self.ranks.gather("signals", Ok((received.get().map(|signal| signal.0), own)))?;
        if let Some((rank, signal)) =
            all.iter().enumerate().find_map(|(rank, it)| Some((rank, Signal(it.0?))))
            && shared.set(signal).is_ok()
            && received.get().is_none()
        {
            warn!("{} to rank {rank}: stopping with a checkpoint", signal.name());
        }
        Ok(all.into_iter().map(|(_, value)| value).collect())
    }

    /// Starts listening, in a session that owns its process. Until [`Self::begin_writing`], a signal
    /// prints the `farewell` and ends a lone process.
    pub(crate) fn watch_signals(
        &self,
        farewell: impl Fn(Signal) -> Outcome + Send + 'static,
    ) -> Result<()> {
        // A rank that left at once would look lost to the others.
        *self.signals.farewell() = self.ranks.is_alone().then(|| Box::new(farewell) as _);
        if !self.owns_the_process() || self.signals.is_watched.swap(true, Ordering::Relaxed) {
            return Ok(());
        }
        let mut signals =
            Signals::new([SIGTERM, SIGINT, SIGUSR1].into_iter().chain(not_ignored([SIGHUP])))?;
        let session = self.clone();
        std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
            let mut interrupted = false;
            for signal in signals.forever().map(Signal) {
                // The lock is held to the exit, so the run cannot begin to write meanwhile.
                if let Some(farewell) = &*session.signals.farewell() {
                    let _ = session.print(farewell(signal));
                    exit(signal.exit_status().into());
                }
                // Schedulers repeat SIGTERM, so only a person's second Ctrl-C gives up the checkpoint.
                if signal.0 == SIGINT && std::mem::replace(&mut interrupted, true) {
                    warn!("a second SIGINT: the updates since the last checkpoint are lost");
                    exit(signal.exit_status().into());
                }
                if session.signals.received.set(signal).is_ok() {
                    let way_out =
                        if interrupted { ". Press Ctrl-C again to quit without" } else { "" };
                    warn!("{}: stopping with a checkpoint{way_out}", signal.name());
                }
            }
        })?;
        Ok(())
    }

    /// From now on a signal is only noted.
    pub(crate) fn begin_writing(&self) {
        *self.signals.farewell() = None;
    }

    /// For a command that has nothing to save, a signal ends the process as ever, once its
    /// drafts are gone.
    #[doc(hidden)]
    pub fn end_without_drafts() -> Result<()> {
        let mut signals = Signals::new(not_ignored([SIGTERM, SIGINT, SIGHUP]))?;
        std::thread::Builder::new().name("signals".to_owned()).spawn(move || {
            for signal in signals.forever() {
                drafts::give_up_all(|| _ = emulate_default_handler(signal));
            }
        })?;
        Ok(())
    }
}

impl State {
    fn farewell(&self) -> MutexGuard<'_, Option<Farewell>> {
        self.farewell.lock().expect("nothing panics under this lock")
    }
}

/// Leaves out the signals that the process was started to ignore, as by `nohup`.
fn not_ignored<const N: usize>(signals: [i32; N]) -> impl Iterator<Item = i32> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let ignored = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0);
    signals.into_iter().filter(move |signal| ignored >> (signal - 1) & 1 == 0)
}

/// Counts [`Stopped`] as success.
pub fn or_stopped(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is::<Stopped>() { Ok(()) } else { Err(error) })
}
