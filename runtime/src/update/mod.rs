//! What happens between an update's backward pass and the next forward pass.

mod loss_scale;
mod verdict;

use std::ops::RangeInclusive;
use std::sync::Arc;

use baton_torch_ext::adamw::Step;
pub use loss_scale::LossScaling;
use loss_scale::ScaleState;
use serde::{Deserialize, Serialize};
pub(crate) use verdict::{
    BufferValue, GradientSize, Outcome, ScalarValue, StepSize, TrustRatios, Verdict, Vote,
    trust_ratios,
};

type ByName<T> = Arc<dyn Fn(&str) -> T + Send + Sync>;

/// The optimizer is AdamW, LAMB or SGD, with the rules that hold for all devices at once.
#[derive(Clone)]
#[non_exhaustive]
pub struct Optimizer {
    /// This gives the learning rate of the update that follows the given progress. Every device calls
    /// it on its own thread, ahead of the host, so it must depend on its argument alone.
    pub learning_rate: Arc<dyn Fn(&Progress) -> f64 + Send + Sync>,
    /// These are the decay rates of the first and of the second moment.
    pub betas: (f64, f64),
    /// Epsilon is added to the root of the second moment.
    pub epsilon: f64,
    /// The weight decay is decoupled from the gradient.
    pub weight_decay: f64,
    /// This says whether the parameter of this name decays.
    pub decays: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    /// This gives, for the parameter of this name, factors on the learning rate and on the weight decay.
    pub group_factors: ByName<(f64, f64)>,
    /// If set, this is SGD as PyTorch has it: the weight decay is added to the gradient. It takes no
    /// notice of the betas, epsilon and bias correction, and has no trust ratio.
    pub momentum: Option<Momentum>,
    /// This says how the first steps make up for moments that start at zero.
    pub bias_correction: BiasCorrection,
    /// If set, this is LAMB: each parameter's step is multiplied by the norm of its weight over that
    /// of the step before the learning rate, kept within this range. If a norm is zero, that is 1.
    pub trust_ratio: Option<RangeInclusive<f64>>,
    /// If set, all gradients are scaled down together so that their global norm is at most this.
    pub max_gradient_norm: Option<f64>,
    /// This says how the loss is scaled before the backward pass.
    pub loss_scaling: LossScaling,
}

impl std::fmt::Debug for Optimizer {
    fn fmt(&self, text: &mut std::fmt::Formatter) -> std::fmt::Result {
        text.debug_struct("Optimizer")
            .field("betas", &self.betas)
            .field("epsilon", &self.epsilon)
            .field("weight_decay", &self.weight_decay)
            .field("momentum", &self.momentum)
            .field("bias_correction", &self.bias_correction)
            .field("trust_ratio", &self.trust_ratio)
            .field("max_gradient_norm", &self.max_gradient_norm)
            .field("loss_scaling", &self.loss_scaling)
            .finish_non_exhaustive()
    }
}

/// This is SGD's momentum, with the rate at which it decays. A rate of zero gives plain SGD.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub enum Momentum {
    /// The step is the momentum.
    Classical(f64),
    /// The step is the gradient plus the decayed momentum.
    Nesterov(f64),
}

/// This says where Adam's factors `1 - beta^t` go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum BiasCorrection {
    /// The factors go into the moments, as in PyTorch.
    Moments,
    /// The factors go into the learning rate, as in TensorFlow. Epsilon then weighs more in the first
    /// steps.
    LearningRate,
    /// The factors are left out.
    Off,
}

impl Optimizer {
    /// Creates AdamW with a constant learning rate, and PyTorch's defaults for the rest.
    pub fn adamw(learning_rate: f64) -> Self {
        Self {
            learning_rate: Arc::new(move |_| learning_rate),
            betas: (0.9, 0.999),
            epsilon: 1e-8,
            weight_decay: 0.01,
            decays: Arc::new(|_| true),
            group_factors: Arc::new(|_| (1.0, 1.0)),
            momentum: None,
            bias_correction: BiasCorrection::Moments,
            trust_ratio: None,
            max_gradient_norm: None,
            loss_scaling: LossScaling::Static(1.0),
        }
    }

    /// Returns an update's step, for a parameter whose moments missed that many of the earlier ones.
    pub(crate) fn corrected(&self, step: &Step, missed: u64) -> Step {
        let number = step.number - missed;
        let [first, second] =
            [self.betas.0, self.betas.1].map(|beta| 1.0 - beta.powf(number as f64));
        let (number, correction) = match self.bias_correction {
            _ if self.momentum.is_some() => (number, 1.0),
            BiasCorrection::Moments => (number, 1.0),
            BiasCorrection::LearningRate => (u64::MAX, second.sqrt() / first),
            BiasCorrection::Off => (u64::MAX, 1.0),
        };
        Step { number, learning_rate: step.learning_rate * correction, ..*step }
    }
}

/// The progress says how far training has come. Every device derives the same one from each update's
/// verdict.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    updates: u64,
    applied: u64,
    skipped_in_a_row: u32,
    loss_scale: ScaleState,
}

impl Progress {
    /// Returns the number of updates run so far, skipped ones included.
    pub fn updates(&self) -> u64 {
        self.updates
    }

    /// Returns the number of updates that changed the weights.
    pub fn applied(&self) -> u64 {
        self.applied
    }

    pub(crate) fn loss_scale(&self, optimizer: &Optimizer) -> f64 {
        self.loss_scale.current(optimizer.loss_scaling)
    }
}
