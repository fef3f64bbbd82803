//! The most temporary memory that each logical device had during one job.
//!
//! A message counts for its receiver from the receive action on, as the buffer for it would. Its
//! size is known only when it arrives, so readings taken before that are completed at the end.
//! This makes a peak the same however the threads happened to be timed.

use super::worker::Worker;
use crate::plan::{Layout, Message};

#[derive(Default)]
pub struct Peaks(Vec<Reading>);

struct Reading {
    logical: usize,
    allocated: u64,
    awaited: Vec<Message>,
}

impl Peaks {
    /// Takes a reading. Call it after each action of that logical device.
    pub fn read(&mut self, worker: &Worker, layout: &Layout, logical: usize) {
        let for_it = |&message: &Message| {
            layout.route(message).is_some_and(|route| route.user.logical == logical)
        };
        let awaited = worker.link.awaited().filter(for_it).collect();
        self.0.push(Reading { logical, allocated: worker.accounts[logical].take_peak(), awaited });
    }

    /// Returns each logical device's peak, which is zero for those of other workers. Every message must
    /// have arrived.
    pub fn finish(self, worker: &Worker) -> Vec<u64> {
        worker.accounts.iter().for_each(|account| _ = account.take_peak());
        let mut peaks = vec![0; worker.accounts.len()];
        for Reading { logical, allocated, awaited } in self.0 {
            let awaited: u64 =
                awaited.into_iter().map(|message| worker.link.arrived_bytes(message)).sum();
            peaks[logical] = peaks[logical].max(allocated + awaited);
        }
        peaks
    }
}
