//! The `optimizer` block.

use std::sync::Arc;

use baton_runtime::{LossScaling, Optimizer};

use super::Dialect;
use super::learning_rate::RateSchedule;
use super::section::{BELOW_ONE, NOT_NEGATIVE, POSITIVE, Section, as_choice};

const LOSS_SCALINGS: [(&str, LossScaling); 3] = [
    ("Backoff", LossScaling::Backoff),
    ("LogMax", LossScaling::LogMax),
    ("dynamic", LossScaling::Dynamic),
];

pub struct OptimizerConfig {
    learning_rate: f64,
    schedule: Option<RateSchedule>,
    /// With a constant learning rate.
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
        let expected = "a number above 0, \"Backoff\", \"LogMax\" or \"dynamic\"";
        let loss_scaling = args.parsed("loss_scaling", expected, |value| match value.as_f64() {
            Some(scale) => (scale > 0.0).then_some(LossScaling::Static(scale)),
            None => as_choice(value, &LOSS_SCALINGS),
        });
        adamw.loss_scaling = loss_scaling.unwrap_or(adamw.loss_scaling);
        Self { learning_rate, schedule: RateSchedule::read(&root.section("lr_scheduler")), adamw }
    }

    pub fn build(&self, updates_per_epoch: u64, epochs: u64) -> Optimizer {
        let mut optimizer = self.adamw.clone();
        if let Some(schedule) = self.schedule.clone() {
            let base = self.learning_rate;
            optimizer.learning_rate = Arc::new(move |progress| {
                schedule.rate(base, progress.updates(), updates_per_epoch, epochs)
            });
        }
        optimizer
    }

    /// Whether the number of epochs changes the learning rates.
    pub fn spans_the_run(&self) -> bool {
        self.schedule.as_ref().is_some_and(RateSchedule::spans_the_run)
    }
}
