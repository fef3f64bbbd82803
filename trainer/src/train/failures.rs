//! Stops a run under `lax` loading when so many files fail that the data must be at fault.

use anyhow::Result;
use baton_data::Skipped;

use crate::bad_input;
use crate::text::{count, printable};

/// The share is of at least this many files, so a few bad ones at the start do not stop a run.
/// Training then counts afresh, so a disk that fails late is noticed as fast as one that fails early.
const FILES_JUDGED: usize = 1000;

pub struct Failures {
    max_share: f64,
    loaded: usize,
    failed: usize,
}

impl Failures {
    pub fn new(max_share: f64) -> Self {
        Self { max_share, loaded: 0, failed: 0 }
    }

    pub fn in_training(&mut self, loaded: usize, skipped: &[Skipped]) -> Result<()> {
        (self.loaded, self.failed) = (self.loaded + loaded, self.failed + skipped.len());
        self.judge("training", self.loaded, self.failed, skipped)?;
        if self.loaded + self.failed >= FILES_JUDGED {
            (self.loaded, self.failed) = (0, 0);
        }
        Ok(())
    }

    pub fn in_validation(&self, loaded: usize, skipped: &[Skipped]) -> Result<()> {
        self.judge("validation", loaded, skipped.len(), skipped)
    }

    fn judge(&self, during: &str, loaded: usize, failed: usize, latest: &[Skipped]) -> Result<()> {
        let tried = loaded + failed;
        match latest.last() {
            Some(last) if failed as f64 > self.max_share * tried.max(FILES_JUDGED) as f64 => {
                Err(bad_input!(
                    "{during} could not read {} of its last {} files, and `trainer.max_failed_share` \
                     is {}. The last was {}: {}. The run's skipped.jsonl lists them all. Mend the data \
                     or raise that share, then add --resume",
                    count(failed),
                    count(tried),
                    self.max_share,
                    printable(last.path.display()),
                    last.reason
                ))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn skipped(count: usize) -> Vec<Skipped> {
        vec![Skipped { path: "a.mp4".into(), reason: "gone".to_owned() }; count]
    }

    #[test]
    fn a_bad_start_and_a_steady_few_pass_and_a_late_outage_does_not() {
        let mut failures = Failures::new(0.1);
        failures.in_training(1, &skipped(9)).unwrap();
        (0..10_000).for_each(|_| failures.in_training(92, &skipped(8)).unwrap());
        assert!((0..3).any(|_| failures.in_training(50, &skipped(50)).is_err()));
    }

    #[test]
    fn a_validation_is_judged_on_its_own() {
        let passes = |loaded, failed| Failures::new(0.1).in_validation(loaded, &skipped(failed));
        assert!(passes(10, 2).is_ok() && passes(900, 100).is_ok() && passes(9000, 1000).is_ok());
        assert!(passes(899, 101).is_err() && passes(9000, 1001).is_err());
    }
}
