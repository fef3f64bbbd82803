//! The actions that end an update: collectives, reduce, verdict, step and refresh.

use tch::Tensor;

use super::link::Payload;
use super::run::Run;
use super::worker::Worker;
use crate::error::NOT_FINITE;
use crate::model::DeviceTensors;
use crate::plan::{Action, Collective, Message};
use crate::update::{ScalarValue, TrustRatios, Verdict, Vote, trust_ratios};
use crate::{Error, LossScaling, Optimizer, Result};

impl Run<'_> {
    pub fn update_parameters(
        &mut self,
        action: Action,
        needed: Vec<(Message, Payload)>,
    ) -> Result<()> {
        let Worker { store, link, .. } = &mut *self.worker;
        for (message, Payload { tensor, .. }) in needed {
            match (message, tensor) {
                (Message::Share { bucket, .. }, Some(share)) => {
                    let _ = store.flat_gradients(bucket)?.f_add_(&share)?;
                }
                (Message::Weights { bucket, .. }, Some(weights)) => {
                    store.flat_weights(bucket).f_copy_(&weights)?;
                }
                _ => {}
            }
        }
        match action {
            Action::Start(collective @ Collective::ReduceScatter { bucket }) => {
                link.start(collective, store.flat_gradients(bucket)?)
            }
            Action::Start(collective @ Collective::AllGather { bucket }) => {
                link.start(collective, store.flat_weights(bucket))
            }
            Action::Reduce => store.reduce(),
            Action::Step => self.step(),
            _ => Ok(()),
        }
    }

    /// Returns the buffer that a tied bucket's message carries, and `None` for any other message.
    ///
    /// It is the store's own. Its receiver reads it before its next vote, and so before it changes.
    pub fn buffer_for(&mut self, message: Message) -> Result<Option<Tensor>> {
        let store = &mut self.worker.store;
        match message {
            Message::Share { bucket, node } => {
                store.flat_sums(bucket, self.graph.nodes[node].layer).map(Some)
            }
            Message::Weights { bucket, .. } => Ok(Some(store.flat_weights(bucket))),
            _ => Ok(None),
        }
    }

    pub fn verdict(&mut self) -> Result<()> {
        let optimizer = self.job.optimizer.as_ref();
        let layout = &self.job.plan.layout;
        let leads = layout.replicas > 1 && self.worker.index < layout.physical_count;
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
            buffers: if leads { self.worker.store.changed_buffers()? } else { Vec::new() },
            loss_parameters: self.loss_parameters()?,
        };
        // An aborted transfer lets a GPU go on with whatever its buffer held.
        self.worker.link.poll()?;
        let votes = self.worker.link.exchange(&vote)?;
        let verdict = Verdict::of(&votes, &self.worker.model);
        self.agreed_buffers = votes.into_iter().flat_map(|vote| vote.buffers).collect();
        if let Some((micro_batch, node)) = verdict.non_finite {
            let place =
                self.place(node, (self.graph.barrier() != Some(node)).then_some(micro_batch));
            return Err(Error::Failed(format!("{place} gave a value that is {NOT_FINITE}")));
        }
        if let Some(optimizer) = optimizer {
            let outcome = verdict.outcome(optimizer, &self.worker.progress)?;
            self.result.update = Some((verdict, outcome));
        }
        Ok(())
    }

    /// Reads the loss's parameters of one element, as far as this device holds them.
    fn loss_parameters(&self) -> Result<Vec<ScalarValue>> {
        let Worker { store, model, .. } = &*self.worker;
        let loss = self.graph.nodes.last().filter(|_| self.graph.loss.is_some());
        let parameters = loss.into_iter().flat_map(|node| &model.layers[node.layer.0].parameters);
        let scalars = parameters.filter(|&&it| store.holds(it) && store.weight(it).numel() == 1);
        let read = |&parameter| {
            let value = store.weight(parameter).f_view([-1])?.f_double_value(&[0])?;
            Ok(ScalarValue { parameter, value })
        };
        scalars.map(read).collect()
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
            store.commit_buffers(&self.agreed_buffers)?;
        }
        *progress = outcome.next.clone();
        Ok(())
    }
}
