//! The `optimizer` block.

use std::sync::Arc;

use baton_runtime::{LossScaling, Optimizer};

use super::Dialect;
use super::learning_rate::RateSchedule;
use super::section::{BELOW_ONE, NOT_NEGATIVE, POSITIVE, Section, as_choice};
use crate::train::Rate;

const LOSS_SCALINGS: [(&str, LossScaling); 3] = [
    ("Backoff", LossScaling::Backoff),
    ("LogMax", LossScaling::LogMax),
    ("dynamic", LossScaling::Dynamic),
];

/// The block's `loss_scaling`.
pub fn read_loss_scaling(block: &Section) -> Option<LossScaling> {
    let expected = "a number above 0, \"Backoff\", \"LogMax\" or \"dynamic\"";
    block.parsed("loss_scaling", expected, |value| match value.as_f64() {
        Some(scale) => (scale > 0.0).then_some(LossScaling::Static(scale)),
        None => as_choice(value, &LOSS_SCALINGS),
    })
}

#[derive(Debug)]
pub struct OptimizerConfig {
    learning_rate: f64,
    schedule: Option<RateSchedule>,
    adamw: Optimizer,
}

impl OptimizerConfig {
    pub fn read(root: &Section, dialect: Dialect) -> Self {
        let block = root.section("optimizer");
        block.choice("type", &[("AdamW", ())]);
        let args = block.section("args");
        args.require(&["lr"]);
        args.without_effect(&["accum_type"]);
        let learning_rate = args.number("lr", NOT_NEGATIVE).unwrap_or_default();
        let mut adamw = Optimizer::adamw(learning_rate);
        if dialect == Dialect::Original {
            // Its AdamW is that of `transformers`.
            (adamw.epsilon, adamw.weight_decay) = (1e-6, 0.0);
        }
        adamw.betas = args.numbers::<2>("betas", BELOW_ONE).map_or(adamw.betas, Into::into);
        adamw.epsilon = args.number("eps", POSITIVE).unwrap_or(adamw.epsilon);
        adamw.weight_decay =
            args.number("weight_decay", NOT_NEGATIVE).unwrap_or(adamw.weight_decay);
        adamw.max_gradient_norm = args.number("max_grad_norm", POSITIVE);
        adamw.loss_scaling = read_loss_scaling(&args).unwrap_or(adamw.loss_scaling);
        Self { learning_rate, schedule: RateSchedule::read(&root.section("lr_scheduler")), adamw }
    }

    /// With a constant learning rate.
    pub fn adamw(&self) -> Optimizer {
        self.adamw.clone()
    }

    pub fn rate(&self, updates_per_epoch: u64, epochs: u64) -> Rate {
        let (base, schedule) = (self.learning_rate, self.schedule.clone());
        Arc::new(move |step| {
            schedule
                .as_ref()
                .map_or(base, |curve| curve.rate(base, step, updates_per_epoch, epochs))
        })
    }

    /// Whether the number of epochs changes the learning rates.
    pub fn spans_the_run(&self) -> bool {
        self.schedule.as_ref().is_some_and(RateSchedule::spans_the_run)
    }
}
