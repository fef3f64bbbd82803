//! The actions that end an update: reduce, verdict, step and refresh.

use super::link::Payload;
use super::packing::unpack;
use super::run::Run;
use super::worker::Worker;
use crate::error::NOT_FINITE;
use crate::plan::{Action, Message};
use crate::update::{TrustRatios, Verdict, Vote, trust_ratios};
use crate::{Error, LossScaling, Optimizer, Result};

impl Run<'_> {
    pub fn update_parameters(
        &mut self,
        action: Action,
        needed: Vec<(Message, Payload)>,
    ) -> Result<()> {
        let Worker { model, store, .. } = &mut *self.worker;
        let (buckets, mut parts) = (&self.job.plan.layout.buckets, Vec::new());
        for (message, payload) in needed {
            if let (Message::Share { bucket, .. } | Message::Weights { bucket, .. }, Some(packed)) =
                (message, payload.tensor)
            {
                let unpacked = unpack(model, &buckets[bucket], &packed)?.into_iter();
                parts.extend(unpacked.map(|part| (buckets[bucket].shard, part)));
            }
        }
        match action {
            Action::Reduce => store.reduce(parts.into_iter().map(|(_, share)| share).collect()),
            Action::Step => self.step(),
            _ => parts.into_iter().try_for_each(|(shard, (parameter, value))| {
                store.refresh(parameter, shard, &value)
            }),
        }
    }

    pub fn verdict(&mut self) -> Result<()> {
        let optimizer = self.job.optimizer.as_ref();
        let vote = Vote {
            loss: self.terms.total(&self.job.term_weights)?,
            non_finite: self.extremes.first_non_finite()?,
            gradients: match optimizer {
                Some(Optimizer { loss_scaling, .. }) => {
                    self.worker.store.gradient_sizes(*loss_scaling == LossScaling::LogMax)?
                }
                None => Vec::new(),
            },
            steps: Vec::new(),
        };
        let verdict = Verdict::of(&self.worker.link.exchange(&vote)?, &self.worker.model);
        if let Some((micro_batch, node)) = verdict.non_finite {
            let place =
                self.place(node, (self.graph.barrier() != Some(node)).then_some(micro_batch));
            return Err(Error::Failed(format!("{place} gave a value that is {NOT_FINITE}")));
        }
        if let Some(optimizer) = optimizer {
            self.result.update =
                Some((verdict.loss, verdict.outcome(optimizer, &self.worker.progress)?));
        }
        Ok(())
    }

    fn step(&mut self) -> Result<()> {
        let (Some(optimizer), Some((_, outcome))) = (&self.job.optimizer, &self.result.update)
        else {
            unreachable!("the verdict comes first")
        };
        let Worker { store, link, progress, .. } = &mut *self.worker;
        if let Some(step) = &outcome.step {
            let mut ratios = TrustRatios::new();
            if let Some(range) = &optimizer.trust_ratio {
                // Also with one replica: no device may step while another can still fail in this.
                let vote = Vote { steps: store.step_sizes(step, optimizer)?, ..Vote::default() };
                let sizes = link.exchange(&vote)?.into_iter().flat_map(|vote| vote.steps);
                ratios = trust_ratios(&sizes.collect::<Vec<_>>(), range);
            }
            store.step(step, optimizer, &ratios)?;
        }
        *progress = outcome.next.clone();
        Ok(())
    }
}
