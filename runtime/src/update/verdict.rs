//! The one agreement between devices per update. Each casts a vote, each gets all the votes, and
//! each derives the same outcome from them, so an update is applied everywhere or nowhere.

use std::collections::{BTreeMap, HashMap};
use std::ops::RangeInclusive;

use baton_torch_ext::adamw;
use serde::{Deserialize, Serialize};

use super::{Optimizer, Progress};
use crate::error::NOT_FINITE;
use crate::process_group::wire::bits;
use crate::{Error, Model, Parameter, Result};

const MAX_SKIPS_IN_A_ROW: u32 = 50;

/// A vote says what one device saw.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Vote {
    /// The loss is zero on a device that does not have it.
    #[serde(with = "bits")]
    pub loss: f64,
    /// These are the gradients' sizes for the parameters that the device owns.
    pub gradients: Vec<GradientSize>,
    /// This is the first (micro-batch, node) whose output was not finite, if those are checked.
    pub non_finite: Option<(usize, usize)>,
    /// Only LAMB's second vote has the steps' sizes. It is needed since replicas own parts of one
    /// parameter.
    pub steps: Vec<StepSize>,
    /// Among several replicas, the first one's devices tell the others what has become of their buffers.
    pub buffers: Vec<BufferValue>,
    /// A device that holds the loss's parameters of one element tells their values.
    pub loss_parameters: Vec<ScalarValue>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ScalarValue {
    #[serde(with = "Number")]
    pub parameter: Parameter,
    #[serde(with = "bits")]
    pub value: f64,
}

/// This is a buffer's f32 elements, bit for bit.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct BufferValue {
    #[serde(with = "Number")]
    pub parameter: Parameter,
    pub bits: Vec<u32>,
}

/// These are the squared norms that a trust ratio is made of, over one shard.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StepSize {
    #[serde(with = "Number")]
    pub parameter: Parameter,
    #[serde(with = "bits")]
    pub weight_square: f64,
    #[serde(with = "bits")]
    pub direction_square: f64,
}

/// These are LAMB's trust ratios by parameter. AdamW has none.
pub type TrustRatios = HashMap<Parameter, f64>;

/// Returns each parameter's trust ratio. A parameter's shards are added in the order given.
pub fn trust_ratios(sizes: &[StepSize], range: &RangeInclusive<f64>) -> TrustRatios {
    let mut squares: HashMap<Parameter, [f64; 2]> = HashMap::new();
    for size in sizes {
        let [weight, direction] = squares.entry(size.parameter).or_default();
        *weight += size.weight_square;
        *direction += size.direction_square;
    }
    let ratio = |[weight, direction]: [f64; 2]| match weight == 0.0 || direction == 0.0 {
        true => 1.0,
        false => (weight / direction).sqrt().max(*range.start()).min(*range.end()),
    };
    squares.into_iter().map(|(parameter, squares)| (parameter, ratio(squares))).collect()
}

/// This is the size of a gradient that still carries the loss scale.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GradientSize {
    #[serde(with = "Number")]
    pub parameter: Parameter,
    #[serde(with = "bits")]
    pub norm: f64,
    /// The largest magnitude is left at zero unless the loss scaling reads it.
    #[serde(with = "bits")]
    pub largest: f64,
}

/// This serialises a parameter as its number. That means something only between ranks, so the public
/// type has no such impl.
#[derive(Serialize, Deserialize)]
#[serde(remote = "Parameter")]
struct Number(usize);

/// A verdict sums up all the votes.
#[derive(Debug, Clone)]
pub struct Verdict {
    pub loss: f64,
    pub loss_parameters: BTreeMap<String, f64>,
    pub non_finite: Option<(usize, usize)>,
    scaled_norm: f64,
    scaled_largest: f64,
}

/// An outcome is what a verdict means for the weights.
pub struct Outcome {
    /// This is the step before [bias correction](Optimizer::corrected), or `None` if the update is
    /// skipped.
    pub step: Option<adamw::Step>,
    pub learning_rate: f64,
    pub loss_scale: f64,
    /// The norm is unscaled, and taken before clipping.
    pub gradient_norm: f64,
    pub next: Progress,
}

impl Verdict {
    pub fn of(votes: &[Vote], model: &Model) -> Self {
        let mut sizes: Vec<_> = votes.iter().flat_map(|vote| &vote.gradients).collect();
        // In name order, so that the sum does not depend on who owns what.
        sizes.sort_by_key(|size| &model.parameters[size.parameter.0].name);
        let named = |it: &ScalarValue| (model.parameters[it.parameter.0].name.clone(), it.value);
        Self {
            loss_parameters: votes.iter().flat_map(|it| &it.loss_parameters).map(named).collect(),
            // From +0, so that a loss of zero has one sign however many devices vote.
            loss: votes.iter().fold(0.0, |sum, vote| sum + vote.loss),
            non_finite: votes.iter().filter_map(|vote| vote.non_finite).min(),
            scaled_norm: sizes.iter().map(|size| size.norm * size.norm).sum::<f64>().sqrt(),
            scaled_largest: sizes.iter().map(|size| size.largest).fold(0.0, f64::max),
        }
    }

    pub fn outcome(&self, optimizer: &Optimizer, progress: &Progress) -> Result<Outcome> {
        let loss_scale = progress.loss_scale(optimizer);
        let learning_rate = (optimizer.learning_rate)(progress);
        let gradient_norm = self.scaled_norm / loss_scale;
        let finite = gradient_norm.is_finite();
        let mut next = progress.clone();
        next.updates += 1;
        next.applied += u64::from(finite);
        next.skipped_in_a_row = if finite { 0 } else { progress.skipped_in_a_row + 1 };
        let largest = finite.then_some(self.scaled_largest / loss_scale);
        next.loss_scale.observe(optimizer.loss_scaling, largest);
        if next.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW {
            return Err(Error::Failed(format!(
                "the gradients were {NOT_FINITE} in {MAX_SKIPS_IN_A_ROW} updates in a row, up to \
                 update {} (loss {}, loss scale {loss_scale}). Lower the loss scale or the \
                 learning rate",
                next.updates, self.loss
            )));
        }
        let excess = optimizer.max_gradient_norm.map_or(1.0, |limit| gradient_norm / limit);
        let step = finite.then_some(adamw::Step {
            number: next.applied,
            learning_rate,
            betas: optimizer.betas,
            weight_decay: optimizer.weight_decay,
            epsilon: optimizer.epsilon,
            gradient_divisor: loss_scale * excess.max(1.0),
        });
        Ok(Outcome { step, learning_rate, loss_scale, gradient_norm, next })
    }
}
