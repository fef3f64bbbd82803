//! The `lr_scheduler` block: schedules under their names in PyTorch and in `transformers`.

use std::f64::consts::PI;

use super::section::{NOT_NEGATIVE, POSITIVE, Section, as_count, as_list};

#[derive(Debug, Clone)]
pub struct RateSchedule {
    curve: Curve,
    /// Otherwise it steps once per epoch.
    steps_every_update: bool,
}

/// A `length` of `None` is the whole run.
#[derive(Debug, Clone)]
enum Curve {
    WarmUp { warm_up: f64, length: Option<f64>, then: Decay },
    Step { size: f64, gamma: f64 },
    MultiStep { milestones: Vec<usize>, gamma: f64 },
    CosineAnnealing { length: Option<f64>, floor: f64 },
}

#[derive(Debug, Clone, Copy)]
enum Decay {
    None,
    Linear,
    Cosine,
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
    pub fn names() -> impl Iterator<Item = &'static str> {
        KINDS.into_iter().map(|(name, _)| name)
    }

    pub fn read(block: &Section) -> Option<Self> {
        if !block.is_present() {
            return None;
        }
        block.require(&["type"]);
        let interval = block.choice("interval", &[("epoch", false), ("update", true)]);
        // The type decides which arguments are known.
        block.value("args");
        let kind = block.choice("type", &KINDS)?;
        let args = block.section("args");
        let steps = |key, least| args.count(key, least..=usize::MAX).map(|count| count as f64);
        let gamma = || args.number("gamma", POSITIVE).unwrap_or(0.1);
        let curve = match kind {
            Kind::WarmUp(then) => {
                args.require(&["num_warmup_steps"]);
                let length =
                    if let Decay::None = then { None } else { steps("num_training_steps", 1) };
                Curve::WarmUp { warm_up: steps("num_warmup_steps", 0).unwrap_or(0.0), length, then }
            }
            Kind::Step => {
                args.require(&["step_size"]);
                Curve::Step { size: steps("step_size", 1).unwrap_or(1.0), gamma: gamma() }
            }
            Kind::Exponential => {
                args.require(&["gamma"]);
                Curve::Step { size: 1.0, gamma: gamma() }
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
        Some(Self { curve, steps_every_update })
    }

    /// Whether the number of epochs changes the rates.
    pub fn spans_the_run(&self) -> bool {
        matches!(
            self.curve,
            Curve::WarmUp { length: None, then: Decay::Linear | Decay::Cosine, .. }
                | Curve::CosineAnnealing { length: None, .. }
        )
    }

    /// The learning rate of the update that follows `updates_done` others.
    pub fn rate(&self, base: f64, updates_done: u64, updates_per_epoch: u64, epochs: u64) -> f64 {
        let (step, whole_run) = match self.steps_every_update {
            true => (updates_done as f64, updates_per_epoch as f64 * epochs as f64),
            false => ((updates_done / updates_per_epoch) as f64, epochs as f64),
        };
        let half_cosine = |share: f64| (1.0 + (PI * share).cos()) / 2.0;
        match self.curve {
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
            Curve::Step { size, gamma } => base * gamma.powf((step / size).floor()),
            Curve::MultiStep { ref milestones, gamma } => {
                base * gamma.powi(milestones.iter().filter(|&&at| at as f64 <= step).count() as i32)
            }
            Curve::CosineAnnealing { length, floor } => {
                floor + (base - floor) * half_cosine(step / length.unwrap_or(whole_run))
            }
        }
    }
}
