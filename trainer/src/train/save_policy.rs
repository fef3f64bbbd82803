//! Decides between two updates whether to go on, to save or to stop. No other place does.

use std::time::Instant;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::config::TrainerConfig;
use crate::job::Job;

/// Says what follows an update. Of the ranks' wishes, the last in this order wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Next {
    Train,
    Save,
    Stop,
    /// A rank has a failure to report.
    Fail,
}

pub struct SavePolicy<'a> {
    job: &'a Job,
    saved_update: u64,
    saved_at: Instant,
}

impl<'a> SavePolicy<'a> {
    pub fn new(job: &'a Job, updates: u64) -> Self {
        Self { job, saved_update: updates, saved_at: Instant::now() }
    }

    /// Decides what to do before an update is handed to the devices. `updates` come before that one,
    /// and the last of them may still be running; a save or a stop waits for it.
    ///
    /// The clock does not ask for a save while the last is being written, which would stall training.
    pub fn next(&self, updates: u64, is_writing: bool, has_failed: bool) -> Result<Next> {
        let session = &self.job.session;
        let TrainerConfig { save_every_updates, save_interval, .. } = *self.job.trainer();
        let by_count = save_every_updates.is_some_and(|every| updates.is_multiple_of(every));
        let by_clock = session.ranks.is_leader()
            && save_interval.is_some_and(|interval| self.saved_at.elapsed() >= interval);

        let wish = if has_failed {
            Next::Fail
        } else if updates > self.saved_update && (by_count || (by_clock && !is_writing)) {
            Next::Save
        } else {
            Next::Train
        };
        let wishes = session.share_signals(wish)?.into_iter();
        Ok(wishes.chain(session.signal().map(|_| Next::Stop)).fold(wish, Next::max))
    }

    pub fn saved(&mut self, updates: u64) {
        (self.saved_update, self.saved_at) = (updates, Instant::now());
    }
}
