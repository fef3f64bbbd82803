//! Reads the `optimizer` block.

use baton_runtime::Optimizer;
use baton_trainer::config::{BELOW_ONE, NOT_NEGATIVE, POSITIVE, RateSchedule, Section};

use super::Dialect;

pub const GROUP_RATES: &str = "optimizer.args.group_lr";

#[derive(Debug, Clone)]
pub struct OptimizerConfig {
    pub schedule: RateSchedule,
    pub adamw: Optimizer,
    /// Each entry names some layers, and has a factor on their learning rate.
    pub rate_factors: Vec<(String, f64)>,
    pub decays_norms_and_biases: bool,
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
        adamw.loss_scaling = args.loss_scaling("loss_scaling").unwrap_or(adamw.loss_scaling);
        let groups = args.section("group_lr");
        if learning_rate == 0.0 && !groups.keys().is_empty() {
            args.fault("lr", "must be above 0, since `group_lr` follows its schedule");
        }
        let factor =
            |name| Some((String::from(name), groups.number(name, NOT_NEGATIVE)? / learning_rate));
        Self {
            schedule: RateSchedule::read(&root.section("lr_scheduler"), learning_rate),
            adamw,
            rate_factors: groups.names().into_iter().filter_map(factor).collect(),
            decays_norms_and_biases: args.flag("decay_norms_and_biases").unwrap_or(true),
        }
    }
}
