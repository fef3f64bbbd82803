//! `optimizer`, `lr_policy` and the keys around them.

use baton_runtime::{BiasCorrection, Optimizer};
use tch::Kind;

use super::class;
use crate::config::read_loss_scaling;
use crate::config::section::{BELOW_ONE, NOT_NEGATIVE, POSITIVE, SHARE, Section};

/// TensorFlow's Adam, at a nominal learning rate.
pub fn read(root: &Section, precision: Kind) -> Optimizer {
    class(root, "optimizer", &[("Adam", ()), ("AdamOptimizer", ())]);
    let (params, mut adam) = (root.section("optimizer_params"), Optimizer::adamw(1e-3));
    let beta = |key, default| params.number(key, BELOW_ONE).unwrap_or(default);
    adam.betas = (beta("beta1", 0.9), beta("beta2", 0.999));
    adam.epsilon = params.number("epsilon", POSITIVE).unwrap_or(1e-8);
    (adam.weight_decay, adam.bias_correction) = (0.0, BiasCorrection::LearningRate);
    adam.max_gradient_norm = root.number("max_grad_norm", POSITIVE);
    match read_loss_scaling(root) {
        Some(scaling) if precision == Kind::Half => adam.loss_scaling = scaling,
        _ => root.without_effect(&["loss_scaling"]),
    }
    adam
}

/// `exp_decay`, of which `fixed_lr` is the case with a factor of one.
#[derive(Debug, Clone, Copy)]
pub struct Schedule {
    base: f64,
    least: f64,
    begin: u64,
    period: u64,
    factor: f64,
    is_staircase: bool,
    /// Whether `max_steps` stands in for the period, and so changes the rates.
    pub spans_the_run: bool,
}

impl Schedule {
    pub fn read(root: &Section, max_steps: Option<u64>) -> Self {
        let decays = class(root, "lr_policy", &[("exp_decay", true), ("fixed_lr", false)]);
        let params = root.section("lr_policy_params");
        params.require(&["learning_rate"]);
        let constant = Self {
            base: params.number("learning_rate", NOT_NEGATIVE).unwrap_or_default(),
            least: 0.0,
            begin: 0,
            period: 1,
            factor: 1.0,
            is_staircase: false,
            spans_the_run: false,
        };
        if decays != Some(true) {
            let keys =
                ["min_lr", "begin_decay_at", "decay_steps", "decay_rate", "use_staircase_decay"];
            params.without_effect(&keys);
            return constant;
        }
        params.require(if max_steps.is_some() {
            &["decay_rate"]
        } else {
            &["decay_rate", "decay_steps"]
        });
        let period = params.steps("decay_steps", 1);
        Self {
            least: params.number("min_lr", NOT_NEGATIVE).unwrap_or(0.0),
            begin: params.steps("begin_decay_at", 0).unwrap_or(0),
            period: period.or(max_steps).unwrap_or(1),
            factor: params.number("decay_rate", SHARE).unwrap_or(1.0),
            is_staircase: params.flag("use_staircase_decay").unwrap_or(false),
            spans_the_run: period.is_none(),
            ..constant
        }
    }

    /// For the update that follows this many applied ones.
    pub fn rate(&self, step: u64) -> f64 {
        let periods = step.saturating_sub(self.begin) as f64 / self.period as f64;
        let periods = if self.is_staircase { periods.floor() } else { periods };
        (self.base * self.factor.powf(periods)).max(self.least)
    }
}
