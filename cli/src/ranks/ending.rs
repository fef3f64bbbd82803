//! How a process of a group ends: together with the others, or soon after one of them is lost.

use std::process::Child;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use baton_runtime::Error;

use super::{GROUP, as_shared, is_by_processes, is_leader};
use crate::fault;

/// How long a rank may go on with work of its own, such as reading a table, after the group failed.
const GRACE: Duration = Duration::from_secs(10);
/// How long the parent waits for its children before it kills them.
const CHILD_GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

static CHILDREN: Mutex<Vec<Child>> = Mutex::new(Vec::new());
/// Held by the thread that ends the process.
static ENDING: Mutex<()> = Mutex::new(());

/// Those that `--processes` started, from rank 1 on.
pub fn children() -> MutexGuard<'static, Vec<Child>> {
    CHILDREN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts a thread that ends the process if a child dies before it has joined, or if the group
/// fails and the main thread does not notice.
pub fn guard() -> Result<()> {
    let guard = || {
        while GROUP.get().is_none() {
            let ended = |(child, rank): (&mut Child, usize)| Some((rank, child.try_wait().ok()??));
            let early = children().iter_mut().zip(1..).find_map(ended);
            if let Some((rank, status)) = early {
                exit(Err(anyhow!("rank {rank} ended before it joined, with {status}")));
            }
            sleep(POLL);
        }
        let failure = loop {
            // It returns at once when the group has finished well.
            match GROUP.wait().failure(Duration::from_secs(3600)) {
                Some(failure) => break failure,
                None => sleep(POLL),
            }
        };
        sleep(GRACE);
        exit(Err(failure.into()))
    };
    thread::Builder::new().name("guard".to_owned()).spawn(guard)?;
    Ok(())
}

/// Ends a process that is one of several, with that status or error.
pub fn exit(outcome: Result<u8>) -> ! {
    let _only_this_thread = ENDING.lock();
    let group = GROUP.get().cloned().unwrap_or_default();
    let status = outcome.and_then(|status| Ok(group.finish().map(|()| status)?));
    let status = status.unwrap_or_else(|error| {
        // The parent shares its terminal with its children, and speaks for them.
        let is_child = is_by_processes() && !is_leader();
        let parent_is_lost =
            matches!(group.failure(Duration::ZERO), Some(Error::Lost { rank: 0, .. }));
        if !is_child || parent_is_lost || GROUP.get().is_none() {
            tracing::error!("{error:#}");
        }
        group.fail(as_shared(&error));
        fault::exit_status(&error)
    });
    let deadline = Instant::now() + CHILD_GRACE;
    for child in children().iter_mut() {
        while child.try_wait().is_ok_and(|status| status.is_none()) && Instant::now() < deadline {
            sleep(POLL);
        }
        let _ = child.kill().and_then(|()| child.wait());
    }
    // Threads may still be inside libtorch, whose destructors a usual exit would run under them.
    signal_hook::low_level::exit(status.into())
}
