//! Finds a rank that has stalled. One that has died needs no watch: its connections close.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use serde::{Deserialize, Serialize};

/// A rank that has missed this many beats is taken to be the cause of a standstill.
const SUSPECT_AFTER: u32 = 3;

/// A pulse tracks what the threads of one process are doing.
#[derive(Default)]
pub struct Pulse {
    steps: AtomicU64,
    workers: AtomicUsize,
    waiters: AtomicUsize,
}

/// A beat is a pulse as the other ranks hear it.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Beat {
    steps: u64,
    working: bool,
    waiting: bool,
}

impl Pulse {
    /// Notes that something got done.
    pub fn step(&self) {
        self.steps.fetch_add(1, Ordering::Relaxed);
    }

    /// Notes that `body` is a device's job, which must get on. A GPU's thread that waits for another
    /// rank does so inside CUDA, where nothing else shows it.
    pub fn working<T>(&self, body: impl FnOnce() -> T) -> T {
        counted(&self.workers, body)
    }

    /// Notes that `body` waits for another rank.
    pub fn waiting<T>(&self, body: impl FnOnce() -> T) -> T {
        counted(&self.waiters, body)
    }

    pub fn beat(&self) -> Beat {
        let [working, waiting] =
            [&self.workers, &self.waiters].map(|count| count.load(Ordering::Relaxed) > 0);
        Beat { steps: self.steps.load(Ordering::Relaxed), working, waiting }
    }
}

fn counted<T>(count: &AtomicUsize, body: impl FnOnce() -> T) -> T {
    count.fetch_add(1, Ordering::Relaxed);
    let result = body();
    count.fetch_sub(1, Ordering::Relaxed);
    result
}

/// A watch looks for a rank that has stalled. Time is counted in this process's own beats, so that a
/// job that was suspended as a whole goes on when it wakes.
pub struct Watch {
    ranks: Vec<Seen>,
    /// This is the timeout, in beats.
    patience: u32,
}

#[derive(Clone, Default)]
struct Seen {
    last: Beat,
    silent_for: u32,
    still_for: u32,
}

impl Watch {
    pub fn new(size: usize, patience: u32) -> Self {
        Self { ranks: vec![Seen::default(); size], patience }
    }

    /// Notes a frame from a rank. Any frame shows that the rank lives. All but a beat also show that it
    /// gets on.
    pub fn hear(&mut self, rank: usize, beat: Option<Beat>) {
        let seen = &mut self.ranks[rank];
        seen.silent_for = 0;
        if beat.is_none_or(|beat| beat.steps != seen.last.steps) {
            seen.still_for = 0;
        }
        seen.last = beat.unwrap_or(seen.last);
    }

    /// Advances the time by one beat. Returns the rank to blame, if one has been silent for the whole
    /// timeout, or if for that long some have waited or been in a job, and none has got on.
    pub fn tick(&mut self) -> Option<usize> {
        for seen in &mut self.ranks {
            (seen.silent_for, seen.still_for) = (seen.silent_for + 1, seen.still_for + 1);
        }
        let ranks = || self.ranks.iter();
        let silence = ranks().any(|seen| seen.silent_for > self.patience);
        let standstill = ranks().all(|seen| seen.still_for > self.patience)
            && ranks().any(|seen| seen.last.waiting || seen.last.working);
        let guilt = |&rank: &usize| {
            let Seen { last, silent_for, still_for } = self.ranks[rank];
            (if silent_for > SUSPECT_AFTER { silent_for } else { 0 }, !last.waiting, still_for)
        };
        (0..self.ranks.len()).max_by_key(guilt).filter(|_| silence || standstill)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the tick at which a rank is blamed, and that rank. `beat` is `None` for a silent rank.
    fn blame(beat: impl Fn(usize, u64) -> Option<(u64, bool)>) -> Option<(u64, usize)> {
        let mut watch = Watch::new(3, 10);
        (0..100).find_map(|time| {
            for rank in 0..3 {
                if let Some((steps, waiting)) = beat(rank, time) {
                    watch.hear(rank, Some(Beat { steps, working: false, waiting }));
                }
            }
            Some((time, watch.tick()?))
        })
    }

    #[test]
    fn the_silent_rank_is_blamed_and_else_the_one_that_waits_for_nobody() {
        assert_eq!(
            blame(|rank, time| (rank != 1 || time < 5).then_some((time, true))),
            Some((14, 1))
        );
        assert_eq!(blame(|rank, time| Some((time.min(5), rank != 1))), Some((15, 1)));
    }

    #[test]
    fn a_job_that_gets_on_nowhere_is_a_stall_though_nobody_is_seen_to_wait() {
        let (mut watch, stuck) =
            (Watch::new(2, 10), Beat { steps: 0, working: true, waiting: false });
        let tick = |_: &u32| {
            (0..2).for_each(|rank| watch.hear(rank, Some(stuck)));
            watch.tick().is_some()
        };
        assert_eq!((0..100).find(tick), Some(10));
    }

    #[test]
    fn nobody_is_blamed_while_one_rank_gets_on_or_none_waits() {
        assert_eq!(
            blame(|rank, time| Some(if rank == 2 { (time, false) } else { (0, true) })),
            None
        );
        assert_eq!(blame(|_, _| Some((0, false))), None);
    }
}
