//! Adds up the time that the devices wait for data, and says when that is much.

use crate::text::percent;

/// From this share of the time on, the loader is what to make faster.
const STARVED_SHARE: f64 = 0.2;
/// A wait of fewer seconds in all is not worth a word, and one of more than the second not worth delaying.
const WAITS: [f64; 2] = [1.0, 20.0];

/// Tells whether devices that `waited` for so many of their `seconds` are held up by the loader.
pub fn is_starved(waited: f64, seconds: f64) -> bool {
    waited >= WAITS[0] && waited >= STARVED_SHARE * seconds
}

pub struct DataWait {
    advice: String,
    /// These are the seconds of waiting and those of training. They leave out the first update, which
    /// nothing loads ahead for.
    seconds: Option<[f64; 2]>,
    /// This much waiting is not yet booked to an update.
    pending: f64,
    has_warned: bool,
}

impl DataWait {
    pub fn new(advice: String) -> Self {
        Self { advice, seconds: None, pending: 0.0, has_warned: false }
    }

    /// Counts an update that took `seconds` since the last report, and returns the share of waiting in
    /// them. A report comes only once the next inputs have, so a wait may be longer than its own
    /// update's time. The rest goes to the next.
    pub fn add(&mut self, waited: f64, seconds: f64) -> f64 {
        let Some([all_waited, all_seconds]) = self.seconds else {
            self.seconds = Some([0.0; 2]);
            return (waited / seconds).min(1.0);
        };
        let booked = (self.pending + waited).min(seconds);
        self.pending += waited - booked;
        self.seconds = Some([all_waited + booked, all_seconds + seconds]);
        if !self.has_warned
            && all_waited + booked >= WAITS[1]
            && let Some(line) = self.complaint()
        {
            tracing::warn!("{line}");
            self.has_warned = true;
        }
        booked / seconds
    }

    pub fn share(&self) -> Option<f64> {
        self.seconds.filter(|[_, all]| *all > 0.0).map(|[waited, all]| waited / all)
    }

    /// Returns the words for a line of progress, which are none for a wait of under 1%.
    pub fn status(&self) -> String {
        let share = self.share().filter(|&share| share >= 0.01);
        share.map(|share| format!(" {} waiting for data,", percent(share))).unwrap_or_default()
    }

    /// Names the wait and its fix, if the devices starve.
    pub fn complaint(&self) -> Option<String> {
        let ([waited, seconds], share) = self.seconds.zip(self.share())?;
        is_starved(waited, seconds).then(|| {
            format!("the devices waited for data {} of the time. {}", percent(share), self.advice)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(updates: &[(f64, f64)]) -> (Vec<f64>, Option<String>) {
        let mut wait = DataWait::new("Load faster".to_owned());
        (updates.iter().map(|&(waited, all)| wait.add(waited, all)).collect(), wait.complaint())
    }

    #[test]
    fn only_a_lasting_wait_is_named_with_its_fix() {
        assert_eq!(after(&[(9.0, 10.0), (0.0, 1.0), (0.125, 1.0)]), (vec![0.9, 0.0, 0.125], None));
        assert_eq!(after(&[(0.0, 1.0), (0.25, 0.5)]).1, None);
        let line = "the devices waited for data 50% of the time. Load faster".to_owned();
        let (shares, complaint) = after(&[(0.0, 1.0), (3.0, 1.0), (0.0, 5.0)]);
        assert_eq!((shares, complaint), (vec![0.0, 1.0, 0.4], Some(line)));
    }
}
