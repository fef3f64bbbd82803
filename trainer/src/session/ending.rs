//! Ends a process of a group together with the others, or soon after one of them is lost.

use std::process::Child;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use baton_runtime::Error;

use super::ranks::{Member, Ranks};
use crate::error;

/// After the group has failed, a rank may go on this long with work of its own, such as reading a table.
const GRACE: Duration = Duration::from_secs(10);
/// The parent waits this long for its children before it kills them.
const CHILD_GRACE: Duration = Duration::from_secs(3);
const POLL: Duration = Duration::from_millis(20);

impl Member {
    pub fn children(&self) -> MutexGuard<'_, Vec<Child>> {
        self.children.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ranks {
    /// Starts a thread that ends the process if a child dies before it has joined, or if the group
    /// fails and the main thread does not notice.
    pub(super) fn guard(&self, member: Arc<Member>) -> Result<()> {
        let ranks = self.clone();
        let guard = move || {
            while member.group.get().is_none() {
                let ended =
                    |(child, rank): (&mut Child, usize)| Some((rank, child.try_wait().ok()??));
                let early = member.children().iter_mut().zip(1..).find_map(ended);
                if let Some((rank, status)) = early {
                    ranks.exit(Err(anyhow!("rank {rank} ended before it joined, with {status}")));
                }
                sleep(POLL);
            }
            let failure = loop {
                // It returns at once when the group has finished well.
                match member.group.wait().failure(Duration::from_secs(3600)) {
                    Some(failure) => break failure,
                    None => sleep(POLL),
                }
            };
            sleep(GRACE);
            ranks.exit(Err(failure.into()))
        };
        thread::Builder::new().name("guard".to_owned()).spawn(guard)?;
        Ok(())
    }

    /// Ends a process that is one of several, with that status or error.
    pub(super) fn exit(&self, outcome: Result<u8>) -> ! {
        let (member, group) = (self.0.as_ref().expect("there are several ranks"), self.group());
        let _only_this_thread = member.ending.lock();
        let status = outcome.and_then(|status| Ok(group.finish().map(|()| status)?));
        let status = status.unwrap_or_else(|error| {
            // The parent shares its terminal with its children, and speaks for them.
            let is_child = self.is_by_processes() && !self.is_leader();
            let parent_is_lost =
                matches!(group.failure(Duration::ZERO), Some(Error::Lost { rank: 0, .. }));
            if !is_child || parent_is_lost || member.group.get().is_none() {
                tracing::error!("{error:#}");
            }
            group.fail(self.as_shared(&error));
            error::exit_status(&error)
        });
        let deadline = Instant::now() + CHILD_GRACE;
        for child in member.children().iter_mut() {
            while child.try_wait().is_ok_and(|status| status.is_none()) && Instant::now() < deadline
            {
                sleep(POLL);
            }
            let _ = child.kill().and_then(|()| child.wait());
        }
        // Threads may still be inside libtorch, whose destructors a usual exit would run under them.
        signal_hook::low_level::exit(status.into())
    }
}
