//! The three published learning-rate schedules.

use crate::config::section::{NOT_NEGATIVE, POSITIVE, SHARE, Section};

#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    curve: Curve,
    peak: f64,
    offset: f64,
    pub steps: u64,
    warm_up_share: f64,
    decay_rate: f64,
    decay_steps: f64,
}

/// The warm-up, then the decay.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Curve {
    LinearExponential,
    SquareExponential,
    Polynomial,
}

const CURVES: [(&str, Curve); 3] =
    [("LE", Curve::LinearExponential), ("EE", Curve::SquareExponential), ("EP", Curve::Polynomial)];

impl Schedule {
    pub fn read(phase: &Section) -> Self {
        let curve = phase.choice("lr_schedule", &CURVES).unwrap_or(Curve::LinearExponential);
        phase.require(&["learning_rate", "total_training_steps", "warmup_proportion"]);
        match curve {
            Curve::Polynomial => phase.without_effect(&["decay_rate", "decay_step"]),
            _ => phase.require(&["decay_rate", "decay_step"]),
        }
        Self {
            curve,
            peak: phase.number("learning_rate", NOT_NEGATIVE).unwrap_or_default(),
            offset: phase.number("lr_offset", NOT_NEGATIVE).unwrap_or(0.0),
            steps: phase.steps("total_training_steps", 1).unwrap_or(1),
            warm_up_share: phase.number("warmup_proportion", 0.0..=1.0).unwrap_or_default(),
            decay_rate: phase.number("decay_rate", SHARE).unwrap_or(1.0),
            decay_steps: phase.number("decay_step", POSITIVE).unwrap_or(1.0),
        }
    }

    /// Of the update that follows this many of the phase.
    pub fn rate(&self, step: u64) -> f64 {
        let (step, steps) = (step as f64, self.steps as f64);
        let warm_up = self.warm_up_share * steps;
        let factor = match (self.curve, step / steps < self.warm_up_share) {
            (Curve::LinearExponential, true) => step / warm_up,
            (Curve::SquareExponential, true) => (step / warm_up).powi(2),
            (Curve::Polynomial, true) => (step / warm_up).powf(1.5),
            (Curve::Polynomial, false) => (1.0 - step / steps).powi(2),
            // As published: without a warm-up there is no decay.
            _ if warm_up == 0.0 => 1.0,
            _ => self.decay_rate.powf((step - warm_up) / self.decay_steps),
        };
        self.peak * factor + self.offset
    }
}
