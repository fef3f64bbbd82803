//! Reads `optimizer`, `lr_policy` and the keys around them.

use baton_runtime::{BiasCorrection, Optimizer};
use baton_trainer::config::{
    BELOW_ONE, Curve, NOT_NEGATIVE, POSITIVE, RateSchedule, SHARE, Section,
};
use tch::Kind;

use super::class;

/// Reads the settings of TensorFlow's Adam. The learning rate is nominal, since the schedule sets it.
pub fn read(root: &Section, precision: Kind) -> Optimizer {
    class(root, "optimizer", &[("Adam", ()), ("AdamOptimizer", ())]);
    let (params, mut adam) = (root.section("optimizer_params"), Optimizer::adamw(1e-3));
    let beta = |key, default| params.number(key, BELOW_ONE).unwrap_or(default);
    adam.betas = (beta("beta1", 0.9), beta("beta2", 0.999));
    adam.epsilon = params.number("epsilon", POSITIVE).unwrap_or(1e-8);
    (adam.weight_decay, adam.bias_correction) = (0.0, BiasCorrection::LearningRate);
    adam.max_gradient_norm = root.number("max_grad_norm", POSITIVE);
    match root.loss_scaling("loss_scaling") {
        Some(scaling) if precision == Kind::Half => adam.loss_scaling = scaling,
        _ => root.without_effect(&["loss_scaling"]),
    }
    adam
}

/// Reads `exp_decay` or `fixed_lr`. It also tells whether `max_steps` stands in for the period, and
/// so changes the rates.
pub fn read_schedule(root: &Section, max_steps: Option<u64>) -> (RateSchedule, bool) {
    let decays = class(root, "lr_policy", &[("exp_decay", true), ("fixed_lr", false)]);
    let params = root.section("lr_policy_params");
    params.require(&["learning_rate"]);
    let peak = params.number("learning_rate", NOT_NEGATIVE).unwrap_or_default();
    if decays != Some(true) {
        params.without_effect(&[
            "min_lr",
            "begin_decay_at",
            "decay_steps",
            "decay_rate",
            "use_staircase_decay",
        ]);
        return (RateSchedule::new(peak, Curve::Constant), false);
    }
    params.require(if max_steps.is_some() {
        &["decay_rate"]
    } else {
        &["decay_rate", "decay_steps"]
    });
    let period = params.steps("decay_steps", 1);
    let curve = Curve::Exponential {
        floor: params.number("min_lr", NOT_NEGATIVE).unwrap_or(0.0),
        start: params.steps("begin_decay_at", 0).unwrap_or(0) as f64,
        period: period.or(max_steps).unwrap_or(1) as f64,
        gamma: params.number("decay_rate", SHARE).unwrap_or(1.0),
        is_staircase: params.flag("use_staircase_decay").unwrap_or(false),
    };
    (RateSchedule::new(peak, curve), period.is_none())
}
