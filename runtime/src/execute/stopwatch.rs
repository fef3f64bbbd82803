//! Times work, and notices when other programs took the core meanwhile.

use std::time::Instant;

/// A timing is spoiled if the thread waited for a core for more than this share of it. The wait itself is
/// taken off, but whatever ran meanwhile has also emptied the caches.
const MOST_WAITING: f64 = 0.1;

#[derive(Default, Clone, Copy)]
pub struct Timing {
    pub seconds: f64,
    pub is_spoiled: bool,
}

pub fn timed<T>(work: impl FnOnce() -> T) -> (T, Timing) {
    let (waited_before, start) = (seconds_waited(), Instant::now());
    let result = work();
    let elapsed = start.elapsed().as_secs_f64();
    let waited = seconds_waited() - waited_before;
    // A longer wait fell outside the work.
    let seconds = if waited < elapsed { elapsed - waited } else { elapsed };
    (result, Timing { seconds, is_spoiled: waited > MOST_WAITING * elapsed })
}

/// Returns the mean without the slowest, of the sound timings if there are any. An update adds up many
/// passes, so a median would be too hopeful.
pub fn usual(timings: impl Iterator<Item = Timing> + Clone) -> Timing {
    let is_spoiled = timings.clone().all(|timing| timing.is_spoiled);
    let counted = timings.filter(|timing| timing.is_spoiled == is_spoiled);
    let mut seconds = Vec::from_iter(counted.map(|timing| timing.seconds));
    seconds.sort_by(f64::total_cmp);
    seconds.truncate(seconds.len().saturating_sub(1).max(1));
    Timing { seconds: seconds.iter().sum::<f64>() / seconds.len() as f64, is_spoiled }
}

/// Returns how long this thread has been ready to run without a core. It is zero where the kernel does
/// not tell.
fn seconds_waited() -> f64 {
    let figures = std::fs::read_to_string("/proc/thread-self/schedstat").unwrap_or_default();
    figures.split(' ').nth(1).and_then(|nanoseconds| nanoseconds.parse().ok()).unwrap_or(0.0) / 1e9
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spoiled_timings_count_only_when_there_are_no_others() {
        let of = |timings: &[(f64, bool)]| {
            let usual =
                usual(timings.iter().map(|&(seconds, is_spoiled)| Timing { seconds, is_spoiled }));
            (usual.seconds, usual.is_spoiled)
        };
        assert_eq!(of(&[(1.0, false), (9.0, true), (3.0, false), (4.0, false)]), (2.0, false));
        assert_eq!(of(&[(9.0, true), (8.0, true)]), (8.0, true));
    }
}
