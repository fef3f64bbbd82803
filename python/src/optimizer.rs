//! Reads an optimizer, as `baton/_optimizers.py` describes it.

use std::collections::HashMap;
use std::sync::Arc;

use baton_runtime::{LossScaling, Momentum, Optimizer};
use serde::Deserialize;

#[derive(Deserialize)]
pub struct Description {
    rule: Rule,
    max_grad_norm: Option<f64>,
    scales_the_loss: bool,
    /// Each parameter has a factor on the learning rate, and its weight decay.
    groups: HashMap<String, (f64, f64)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Rule {
    Adam { betas: (f64, f64), eps: f64, trust_ratio: Option<(f64, f64)> },
    Sgd { momentum: f64, nesterov: bool },
}

impl Description {
    /// The caller sets the learning rate.
    pub fn optimizer(self) -> Optimizer {
        let mut optimizer = Optimizer::adamw(0.0);
        match self.rule {
            Rule::Adam { betas, eps, trust_ratio } => {
                (optimizer.betas, optimizer.epsilon) = (betas, eps);
                optimizer.trust_ratio = trust_ratio.map(|(least, most)| least..=most);
            }
            Rule::Sgd { momentum, nesterov } => {
                let kind = if nesterov { Momentum::Nesterov } else { Momentum::Classical };
                optimizer.momentum = Some(kind(momentum));
            }
        }
        optimizer.weight_decay = 1.0;
        optimizer.group_factors =
            Arc::new(move |name| self.groups.get(name).copied().unwrap_or_default());
        optimizer.max_gradient_norm = self.max_grad_norm;
        if self.scales_the_loss {
            optimizer.loss_scaling = LossScaling::Dynamic;
        }
        optimizer
    }
}
