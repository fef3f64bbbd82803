//! The optimizer's step on the shards that one device owns.
//!
//! LAMB is AdamW with each parameter's learning rate times its trust ratio. So it first measures the
//! step, which changes nothing, and then takes it with the same fused kernel.

use std::collections::BTreeMap;

use baton_torch_ext::adamw::{self, Step};
use tch::{Kind, Tensor};

use super::Store;
use crate::update::{StepSize, TrustRatios};
use crate::{Momentum, Optimizer, Parameter, Result};

/// A step is measured this many elements at a time, which bounds its scratch memory.
const CHUNK: i64 = 1 << 20;

struct Stepped<'a> {
    parameter: Parameter,
    weight: Tensor,
    gradient: &'a Tensor,
    moments: &'a [Tensor; 2],
    step: Step,
}

impl Store {
    /// Returns the sizes of the steps that plain AdamW would take, read back in one transfer.
    pub fn step_sizes(&self, step: &Step, optimizer: &Optimizer) -> Result<Vec<StepSize>> {
        let stepped = self.stepped(step, optimizer)?;
        if stepped.is_empty() {
            return Ok(Vec::new());
        }
        let squares = stepped.iter().map(Stepped::squares).collect::<Result<Vec<_>>>()?;
        let squares = Vec::<f64>::try_from(Tensor::f_cat(&squares, 0)?)?;
        let size = |(Stepped { parameter, .. }, squares): (Stepped, &[f64])| StepSize {
            parameter,
            weight_square: squares[0],
            direction_square: squares[1],
        };
        Ok(stepped.into_iter().zip(squares.chunks(2)).map(size).collect())
    }

    pub fn step(&mut self, step: &Step, optimizer: &Optimizer, ratios: &TrustRatios) -> Result<()> {
        self.casts.get_mut().are_stale = true;
        let stepped = self.stepped(step, optimizer)?;
        if let Some(momentum) = optimizer.momentum {
            return stepped.iter().try_for_each(|one| one.descend(momentum));
        }
        // Parameters with the same numbers share a call of the kernel.
        let mut calls: BTreeMap<_, (Step, Vec<adamw::Slot>)> = BTreeMap::new();
        for one in &stepped {
            let Stepped { weight, gradient, moments: [first_moment, second_moment], .. } = one;
            let mut step = one.step;
            step.learning_rate *= ratios.get(&one.parameter).unwrap_or(&1.0);
            let numbers = [step.learning_rate.to_bits(), step.weight_decay.to_bits(), step.number];
            let (_, slots) = calls.entry(numbers).or_insert((step, Vec::new()));
            slots.push(adamw::Slot { weight, gradient, first_moment, second_moment });
        }
        Ok(calls.values().try_for_each(|(step, slots)| adamw::step(slots, step))?)
    }

    fn stepped(&self, step: &Step, optimizer: &Optimizer) -> Result<Vec<Stepped<'_>>> {
        let mut stepped = Vec::new();
        for (&parameter, entry) in &self.entries {
            let (Some(gradient), Some(moments)) = (&entry.gradient, &entry.moments) else {
                continue;
            };
            let name = &self.model.parameters[parameter.0].name;
            let (rate, decay) = (optimizer.group_factors)(name);
            let mut step = optimizer.corrected(step, entry.missed_steps);
            step.learning_rate *= rate;
            step.weight_decay *= if (optimizer.decays)(name) { decay } else { 0.0 };
            let weight = entry.shard_of(&entry.weight)?.expect("it has a gradient");
            stepped.push(Stepped { parameter, weight, gradient, moments, step });
        }
        Ok(stepped)
    }
}

impl Stepped<'_> {
    /// Takes SGD's step. The first moment is the momentum, and the second is room for the step, so that
    /// nothing is allocated after the verdict.
    fn descend(&self, momentum: Momentum) -> Result<()> {
        let Step { learning_rate, weight_decay, gradient_divisor, .. } = self.step;
        let (Momentum::Classical(rate) | Momentum::Nesterov(rate)) = momentum;
        let [mut velocity, mut step] = self.moments.each_ref().map(Tensor::shallow_clone);
        let gradient = self.gradient.shallow_clone().f_div_scalar_(gradient_divisor)?;
        step.f_copy_(&self.weight)?;
        let mut step = step.f_mul_scalar_(weight_decay)?.f_add_(&gradient)?;
        let velocity = velocity.f_mul_scalar_(rate)?.f_add_(&step)?;
        match momentum {
            Momentum::Classical(_) => step.f_copy_(&velocity)?,
            Momentum::Nesterov(_) if rate == 0.0 => {}
            Momentum::Nesterov(_) => {
                _ = step.f_div_scalar_(rate)?.f_add_(&velocity)?.f_mul_scalar_(rate)?;
            }
        }
        let _ = self.weight.shallow_clone().f_sub_(&step.f_mul_scalar_(learning_rate)?)?;
        // A checkpoint may go on under AdamW, which takes the second moment's root.
        Ok(step.f_zero_().map(drop)?)
    }

    /// Returns the squared norms of the weight, and of the step before the learning rate.
    fn squares(&self) -> Result<Tensor> {
        let Step { number, betas: (beta1, beta2), weight_decay, epsilon, .. } = self.step;
        let [first_bias, second_bias] = [beta1, beta2].map(|beta| 1.0 - beta.powf(number as f64));
        let (length, device) = (self.weight.numel() as i64, self.weight.device());
        let mut squares = Tensor::f_zeros([2], (Kind::Double, device))?;
        for start in (0..length).step_by(CHUNK as usize) {
            let [weight, gradient, first, second] =
                [&self.weight, self.gradient, &self.moments[0], &self.moments[1]]
                    .map(|whole| whole.view([-1]).narrow(0, start, CHUNK.min(length - start)));
            let gradient = gradient / self.step.gradient_divisor;
            let first = first.lerp(&gradient, 1.0 - beta1) / first_bias;
            let second = second.lerp(&gradient.square(), 1.0 - beta2) / second_bias;
            let direction = first / (second.sqrt() + epsilon) + &weight * weight_decay;
            let sums = [weight, direction].map(|part| part.square().sum(Kind::Double));
            squares += Tensor::f_stack(&sums, 0)?;
        }
        Ok(squares)
    }
}
