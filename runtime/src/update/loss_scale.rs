//! Loss scaling, which keeps small f16 gradients from vanishing.

use serde::{Deserialize, Serialize};

const LARGEST_SCALE: f64 = (1_u64 << 24) as f64;

/// This is the rule for the factor on the loss. Whatever the rule, an update whose gradients overflow
/// is skipped.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum LossScaling {
    /// The scale is always this factor.
    Static(f64),
    /// Under OpenSeq2Seq's backoff rule the scale starts at 2^24, and is halved on overflow and doubled
    /// after 2,000 updates without one.
    Backoff,
    /// Under OpenSeq2Seq's log-max rule the scale starts at 1, and is set so that the largest gradient
    /// is unlikely to pass 2^16.
    LogMax,
    /// Under DeepSpeed's rule the scale starts at 2^16, and is halved on overflow and doubled after
    /// 1,000 updates without one.
    Dynamic,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ScaleState {
    /// The scale is `None` until a rule that adapts has seen an update.
    scale: Option<f64>,
    updates_since_overflow: u64,
    log_max: LogMaxAverages,
}

/// These are moving averages of x = log2(largest unscaled gradient), before bias correction.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
struct LogMaxAverages {
    count: u64,
    fast_mean: f64,
    slow_mean: f64,
    slow_square: f64,
}

impl ScaleState {
    pub fn current(&self, rule: LossScaling) -> f64 {
        match rule {
            LossScaling::Static(scale) => scale,
            LossScaling::Backoff => self.scale.unwrap_or(LARGEST_SCALE),
            LossScaling::LogMax => self.scale.unwrap_or(1.0),
            LossScaling::Dynamic => self.scale.unwrap_or(65536.0),
        }
    }

    /// Adapts the scale after an update. `largest_gradient` is unscaled, and `None` after an overflow.
    /// Only `LogMax` reads its value.
    pub fn observe(&mut self, rule: LossScaling, largest_gradient: Option<f64>) {
        let scale = self.current(rule);
        let good = largest_gradient.map_or(0, |_| self.updates_since_overflow + 1);
        self.updates_since_overflow = good;
        self.scale = Some(match (rule, largest_gradient) {
            (LossScaling::Static(_), _) => return,
            // Gradients that are all zero say nothing about the range.
            (LossScaling::LogMax, Some(0.0)) => scale,
            (LossScaling::LogMax, largest) => self.log_max.observe(largest.map_or(16.0, f64::log2)),
            (_, None) => (scale / 2.0).max(1.0),
            (LossScaling::Backoff, _) if good.is_multiple_of(2000) => {
                (2.0 * scale).min(LARGEST_SCALE)
            }
            (LossScaling::Dynamic, _) if good > 1 && good % 1000 == 1 => 2.0 * scale,
            _ => scale,
        });
    }
}

impl LogMaxAverages {
    /// Adds `x` to the averages, and returns the next scale.
    fn observe(&mut self, x: f64) -> f64 {
        self.count += 1;
        let count = self.count as f64;
        let average = |average: &mut f64, value: f64, decay: f64| {
            *average = decay * *average + (1.0 - decay) * value;
            *average / (1.0 - decay.powf(count))
        };
        let mean = average(&mut self.fast_mean, x, 0.99);
        let slow_mean = average(&mut self.slow_mean, x, 0.999);
        let slow_square = average(&mut self.slow_square, x * x, 0.999);
        let deviation = (slow_square - slow_mean * slow_mean).max(0.0).sqrt();
        // A normal variable passes its mean by 3.09 deviations once in a thousand.
        (16.0 - mean - 3.09 * deviation).exp2().clamp(1.0, LARGEST_SCALE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after(rule: LossScaling, runs: &[(usize, Option<f64>)]) -> f64 {
        let mut state = ScaleState::default();
        for &(count, largest) in runs {
            (0..count).for_each(|_| state.observe(rule, largest));
        }
        state.current(rule)
    }

    const GOOD: Option<f64> = Some(1.0);

    #[test]
    fn backoff_halves_on_overflow_and_doubles_after_2000_good_updates() {
        let rule = LossScaling::Backoff;
        assert_eq!(after(rule, &[(2000, GOOD)]), LARGEST_SCALE);
        assert_eq!(after(rule, &[(2, None), (1999, GOOD)]), LARGEST_SCALE / 4.0);
        assert_eq!(after(rule, &[(2, None), (2000, GOOD)]), LARGEST_SCALE / 2.0);
        assert_eq!(after(rule, &[(30, None)]), 1.0);
    }

    #[test]
    fn dynamic_doubles_on_the_update_after_1000_good_ones() {
        let rule = LossScaling::Dynamic;
        assert_eq!(after(rule, &[(1000, GOOD)]), 65536.0);
        assert_eq!(after(rule, &[(1001, GOOD)]), 131072.0);
        assert_eq!(after(rule, &[(900, GOOD), (1, None), (1000, GOOD)]), 32768.0);
        assert_eq!(after(rule, &[(900, GOOD), (1, None), (2001, GOOD)]), 131072.0);
    }

    #[test]
    fn log_max_leaves_room_for_the_spread_of_the_largest_gradient() {
        let rule = LossScaling::LogMax;
        assert!((after(rule, &[(5, Some(0.25))]).log2() - 18.0).abs() < 1e-4);
        // x is 0 and then 2: the fast mean is 2 / 1.99, and the deviation all but 1.
        let spread = after(rule, &[(1, Some(1.0)), (1, Some(4.0))]).log2();
        assert!((spread - (16.0 - 2.0 / 1.99 - 3.09)).abs() < 1e-4, "{spread}");
        assert!((after(rule, &[(1, None)]) - 1.0).abs() < 1e-4);
    }

    #[test]
    fn a_static_scale_never_moves() {
        assert_eq!(after(LossScaling::Static(1024.0), &[(3, None), (5000, GOOD)]), 1024.0);
    }
}
