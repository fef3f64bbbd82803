//! Holds the learning-rate schedules of all models, and reads the `lr_scheduler` block.

use std::f64::consts::PI;

use super::section::{NOT_NEGATIVE, POSITIVE, Section, as_count, as_list};

/// Gives the learning rate of each step of a phase.
#[derive(Debug, Clone)]
pub struct RateSchedule {
    peak: f64,
    curve: Curve,
    /// If this is false, the schedule steps once per epoch.
    pub(crate) steps_every_update: bool,
}

/// Shapes a schedule. Lengths count steps, and a `length` of `None` is the whole phase.
#[derive(Debug, Clone)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Curve {
    /// The rate stays at its peak.
    Constant,
    /// The rate rises linearly from zero and `then` decays, as in `transformers`.
    WarmUp { warm_up: f64, length: Option<f64>, then: Decay },
    /// From step `start` on, each `period` multiplies the rate by `gamma`, down to a `floor`.
    Exponential { gamma: f64, period: f64, start: f64, is_staircase: bool, floor: f64 },
    /// Each milestone multiplies the rate by `gamma`, as in PyTorch's `MultiStepLR`.
    MultiStep { milestones: Vec<usize>, gamma: f64 },
    /// The rate follows a cosine down to a `floor`, as in PyTorch's `CosineAnnealingLR`.
    CosineAnnealing { length: Option<f64>, floor: f64 },
    /// The rate rises over a `share` of the `length`, and then falls as `ramp` says. `offset` is added.
    Ramp { ramp: Ramp, share: f64, length: f64, gamma: f64, period: f64, offset: f64 },
    /// The rate rises over the first steps and falls over the last, and is never zero.
    Trapezoid { warm_up: f64, cool_down: f64, length: f64 },
    /// Each step has its own factor on the peak. The last one holds from there on.
    #[doc(hidden)]
    Table(std::sync::Arc<[f64]>),
}

/// Says what follows the warm-up of [`Curve::WarmUp`].
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Decay {
    /// The rate stays.
    None,
    /// The rate falls to zero in a straight line.
    Linear,
    /// The rate falls to zero along half a cosine.
    Cosine,
}

/// Chooses among DeepSpeed's shapes for [`Curve::Ramp`].
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Ramp {
    /// The rate rises linearly, and each `period` after that multiplies it by `gamma`.
    LinearExponential,
    /// The rate rises with the square, and falls in the same way.
    SquareExponential,
    /// The rate rises with the power of 1.5, and falls to zero with the square.
    Polynomial,
}

#[derive(Clone, Copy)]
enum Kind {
    WarmUp(Decay),
    Step,
    Exponential,
    MultiStep,
    CosineAnnealing,
}

const KINDS: [(&str, Kind); 7] = [
    ("get_constant_schedule_with_warmup", Kind::WarmUp(Decay::None)),
    ("get_linear_schedule_with_warmup", Kind::WarmUp(Decay::Linear)),
    ("get_cosine_schedule_with_warmup", Kind::WarmUp(Decay::Cosine)),
    ("StepLR", Kind::Step),
    ("ExponentialLR", Kind::Exponential),
    ("MultiStepLR", Kind::MultiStep),
    ("CosineAnnealingLR", Kind::CosineAnnealing),
];

impl RateSchedule {
    /// Makes a schedule that steps with every update.
    pub fn new(peak: f64, curve: Curve) -> Self {
        Self { peak, curve, steps_every_update: true }
    }

    #[doc(hidden)]
    pub fn names() -> impl Iterator<Item = &'static str> {
        KINDS.into_iter().map(|(name, _)| name)
    }

    /// Reads a block with the `type` and `args` of a scheduler of PyTorch or `transformers`. Without
    /// one, the rate is constant.
    pub fn read(block: &Section, peak: f64) -> Self {
        let scheduler = block.is_present().then(|| Self::read_scheduler(block, peak));
        scheduler.flatten().unwrap_or(Self::new(peak, Curve::Constant))
    }

    fn read_scheduler(block: &Section, peak: f64) -> Option<Self> {
        block.require(&["type"]);
        let interval = block.choice("interval", &[("epoch", false), ("update", true)]);
        // The type decides which arguments are known.
        block.value("args");
        let kind = block.choice("type", &KINDS)?;
        let args = block.section("args");
        let steps = |key, least| args.count(key, least..=usize::MAX).map(|count| count as f64);
        let gamma = || args.number("gamma", POSITIVE).unwrap_or(0.1);
        let stairs = |period| Curve::Exponential {
            gamma: gamma(),
            period,
            start: 0.0,
            is_staircase: true,
            floor: 0.0,
        };
        let curve = match kind {
            Kind::WarmUp(then) => {
                args.require(&["num_warmup_steps"]);
                let length =
                    if let Decay::None = then { None } else { steps("num_training_steps", 1) };
                Curve::WarmUp { warm_up: steps("num_warmup_steps", 0).unwrap_or(0.0), length, then }
            }
            Kind::Step => {
                args.require(&["step_size"]);
                stairs(steps("step_size", 1).unwrap_or(1.0))
            }
            Kind::Exponential => {
                args.require(&["gamma"]);
                stairs(1.0)
            }
            Kind::MultiStep => {
                args.require(&["milestones"]);
                let milestones = args.parsed("milestones", "a list of whole numbers", |list| {
                    as_list(list, as_count)
                });
                Curve::MultiStep { milestones: milestones.unwrap_or_default(), gamma: gamma() }
            }
            Kind::CosineAnnealing => Curve::CosineAnnealing {
                length: steps("T_max", 1),
                floor: args.number("eta_min", NOT_NEGATIVE).unwrap_or(0.0),
            },
        };
        // A warm-up by epochs would spend the whole first one at a rate of zero.
        let steps_every_update = interval.unwrap_or(matches!(kind, Kind::WarmUp(_)));
        Some(Self { peak, curve, steps_every_update })
    }

    /// Tells whether the number of epochs changes the rates.
    pub fn spans_the_run(&self) -> bool {
        matches!(
            self.curve,
            Curve::WarmUp { length: None, then: Decay::Linear | Decay::Cosine, .. }
                | Curve::CosineAnnealing { length: None, .. }
        )
    }

    /// Returns the learning rate of the update that follows `updates_done` others, in a phase of
    /// `updates` in all.
    pub fn rate(&self, updates_done: u64, updates_per_epoch: u64, updates: u64) -> f64 {
        let per_step = if self.steps_every_update { 1 } else { updates_per_epoch };
        let step = (updates_done / per_step) as f64;
        let whole_run = updates.div_ceil(per_step) as f64;
        let base = self.peak;
        let half_cosine = |share: f64| (1.0 + (PI * share).cos()) / 2.0;
        match self.curve {
            Curve::Constant => base,
            Curve::Table(ref factors) => {
                base * factors.get(step as usize).or(factors.last()).unwrap_or(&1.0)
            }
            Curve::WarmUp { warm_up, .. } if step < warm_up => base * step / warm_up,
            Curve::WarmUp { warm_up, length, then } => {
                let share =
                    ((step - warm_up) / (length.unwrap_or(whole_run) - warm_up).max(1.0)).min(1.0);
                match then {
                    Decay::None => base,
                    Decay::Linear => base * (1.0 - share),
                    Decay::Cosine => base * half_cosine(share),
                }
            }
            Curve::Exponential { gamma, period, start, is_staircase, floor } => {
                let periods = (step - start).max(0.0) / period;
                (base * gamma.powf(if is_staircase { periods.floor() } else { periods })).max(floor)
            }
            Curve::Ramp { ramp, share, length, gamma, period, offset } => {
                let warm_up = share * length;
                let factor = match (ramp, step / length < share) {
                    (Ramp::LinearExponential, true) => step / warm_up,
                    (Ramp::SquareExponential, true) => (step / warm_up).powi(2),
                    (Ramp::Polynomial, true) => (step / warm_up).powf(1.5),
                    (Ramp::Polynomial, false) => (1.0 - step / length).powi(2),
                    // As published: without a warm-up there is no decay.
                    _ if warm_up == 0.0 => 1.0,
                    _ => gamma.powf((step - warm_up) / period),
                };
                base * factor + offset
            }
            Curve::Trapezoid { warm_up, cool_down, length } => {
                let ramp = |steps: f64, over: f64| if steps < over { steps / over } else { 1.0 };
                base * ramp(step + 1.0, warm_up) * ramp((length - step).max(0.0), cool_down)
            }
            Curve::MultiStep { ref milestones, gamma } => {
                base * gamma.powi(milestones.iter().filter(|&&at| at as f64 <= step).count() as i32)
            }
            Curve::CosineAnnealing { length, floor } => {
                floor + (base - floor) * half_cosine(step / length.unwrap_or(whole_run))
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use serde_json::{Value, json};

    use super::*;
    use crate::config::Notes;

    #[test]
    fn learning_rates_follow_their_namesakes() {
        // The run has three epochs of two updates, and a base rate of 8.
        let rates = |block: Value| {
            let notes = RefCell::new(Notes::default());
            let schedule = RateSchedule::read(&Section::root(&block, &notes), 8.0);
            assert_eq!(notes.into_inner().faults, [""; 0]);
            [0, 1, 2, 3, 4, 5].map(|done| (schedule.rate(done, 2, 6) * 1e3).round() / 1e3)
        };
        let per_update = |kind: &str, args: Value| {
            rates(json!({"type": kind, "interval": "update", "args": args}))
        };
        let warm_up = || json!({"num_warmup_steps": 2});
        assert_eq!(
            per_update("get_constant_schedule_with_warmup", warm_up()),
            [0.0, 4.0, 8.0, 8.0, 8.0, 8.0]
        );
        assert_eq!(
            per_update("get_linear_schedule_with_warmup", warm_up()),
            [0.0, 4.0, 8.0, 6.0, 4.0, 2.0]
        );
        assert_eq!(
            per_update("get_cosine_schedule_with_warmup", warm_up()),
            [0.0, 4.0, 8.0, 6.828, 4.0, 1.172]
        );
        assert_eq!(
            per_update("StepLR", json!({"step_size": 3, "gamma": 0.5})),
            [8.0, 8.0, 8.0, 4.0, 4.0, 4.0]
        );
        assert_eq!(
            per_update("MultiStepLR", json!({"milestones": [1, 4]})),
            [8.0, 0.8, 0.8, 0.8, 0.08, 0.08]
        );
        assert_eq!(
            rates(json!({"type": "get_constant_schedule_with_warmup", "args": warm_up()}))[1],
            4.0
        );
        assert_eq!(
            rates(json!({"type": "ExponentialLR", "args": {"gamma": 0.5}})),
            [8.0, 8.0, 4.0, 4.0, 2.0, 2.0]
        );
        assert_eq!(
            rates(json!({"type": "CosineAnnealingLR", "args": {"eta_min": 4}})),
            [8.0, 8.0, 7.0, 7.0, 5.0, 5.0]
        );
    }

    #[test]
    fn a_trapezoid_rises_over_the_warm_up_and_falls_over_the_cool_down() {
        let rates = |warm_up, cool_down| {
            let schedule =
                RateSchedule::new(4.0, Curve::Trapezoid { warm_up, cool_down, length: 7.0 });
            Vec::from_iter((0..7).map(|done| schedule.rate(done, 7, 7)))
        };
        assert_eq!(rates(0.0, 0.0), [4.0; 7]);
        assert_eq!(rates(4.0, 0.0), [1.0, 2.0, 3.0, 4.0, 4.0, 4.0, 4.0]);
        assert_eq!(rates(2.0, 4.0), [2.0, 4.0, 4.0, 4.0, 3.0, 2.0, 1.0]);
    }
}
