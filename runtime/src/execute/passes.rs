//! The actions that run a layer, forward or backward.

use std::collections::HashMap;

use baton_torch_ext::autograd::compact;
use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use super::context::Context;
use super::link::Payload;
use super::run::Run;
use super::tape::{Tape, WeightWork};
use super::worker::Worker;
use crate::model::Input;
use crate::plan::{Message, Pass, Retain};
use crate::seed::Seed;
use crate::{Error, Result};

/// The values or gradients that an action computed, under the messages that may carry them.
pub type Made = HashMap<Message, Tensor>;

/// What a node has for a micro-batch between two of its actions.
pub enum Held {
    /// Only those from other layers: the batch still has the fields.
    Inputs(Vec<(Message, Payload)>),
    Activations(Tape),
    WeightWork(WeightWork),
}

impl Run<'_> {
    pub fn forward(
        &mut self,
        node: usize,
        micro_batch: usize,
        pass: Pass,
        retain: Retain,
        needed: Vec<(Message, Payload)>,
    ) -> Result<Made> {
        let inputs = self.inputs(node, micro_batch, &mut needed.iter())?;
        let (outputs, tape) = self.call(node, micro_batch, &inputs)?;
        if pass == Pass::First {
            uncharged(|| self.observe(node, micro_batch, &outputs))?;
        }
        match retain {
            Retain::Nothing => None,
            Retain::Inputs => self.held.insert((node, micro_batch), Held::Inputs(needed)),
            Retain::Activations => self.held.insert((node, micro_batch), Held::Activations(tape)),
        };
        let value = |&edge: &usize| {
            let output = outputs[self.graph.edges[edge].value.slot].shallow_clone();
            (Message::Value { edge, micro_batch, pass }, output)
        };
        Ok(self.graph.nodes[node].outgoing.iter().map(value).collect())
    }

    pub fn recompute(&mut self, node: usize, micro_batch: usize) -> Result<Made> {
        let Some(Held::Inputs(values)) = self.held.remove(&(node, micro_batch)) else {
            unreachable!("the schedule was checked")
        };
        let inputs = self.inputs(node, micro_batch, &mut values.iter())?;
        let (_, tape) = self.call(node, micro_batch, &inputs)?;
        self.held.insert((node, micro_batch), Held::Activations(tape));
        Ok(Made::new())
    }

    pub fn input_backward(
        &mut self,
        node: usize,
        micro_batch: usize,
        needed: Vec<(Message, Payload)>,
    ) -> Result<Made> {
        let Some(Held::Activations(tape)) = self.held.remove(&(node, micro_batch)) else {
            unreachable!("the schedule was checked")
        };
        let mut sums = self.loss_gradients(node);
        // They come in the consumers' graph order, wherever those are.
        for (message, payload) in needed {
            if let (Message::Gradient { edge, .. }, Some(gradient)) = (message, payload.tensor) {
                let sum = &mut sums[self.graph.edges[edge].value.slot];
                *sum = Some(match sum.take() {
                    Some(earlier) => earlier.f_add(&gradient)?,
                    None => gradient,
                });
            }
        }
        let (gradients, work) = tape.input_backward(sums)?;
        self.held.insert((node, micro_batch), Held::WeightWork(work));
        Ok(self.addressed(node, micro_batch, &mut gradients.into_iter()))
    }

    pub fn weight_backward(&mut self, node: usize, micro_batch: usize) -> Result<Made> {
        let Some(Held::WeightWork(work)) = self.held.remove(&(node, micro_batch)) else {
            unreachable!("the schedule was checked")
        };
        work.add_to(&mut self.worker.store, node)?;
        Ok(Made::new())
    }

    pub fn whole_batch_loss(
        &mut self,
        node: usize,
        needed: Vec<(Message, Payload)>,
    ) -> Result<Made> {
        let (micro_batches, arity) = (self.job.batches.len(), self.graph.nodes[node].inputs.len());
        let mut needed = needed.iter();
        let mut parts = Vec::new();
        for micro_batch in 0..micro_batches {
            parts.extend(self.inputs(node, micro_batch, &mut needed)?);
        }
        let join = |input: usize| {
            Tensor::f_cat(&parts[input..].iter().step_by(arity).collect::<Vec<_>>(), 0)
        };
        let joined = (0..arity).map(join).collect::<Result<Vec<_>, _>>()?;
        let (outputs, tape) = self.call(node, 0, &joined)?;
        // As the last micro-batch, so that it is not blamed for a NaN that any of them brought.
        uncharged(|| self.observe(node, micro_batches - 1, &outputs))?;
        let (gradients, work) =
            tape.with_inputs(&parts)?.input_backward(self.loss_gradients(node))?;
        work.add_to(&mut self.worker.store, node)?;
        let mut gradients = gradients.into_iter();
        Ok((0..micro_batches)
            .flat_map(|index| self.addressed(node, index, &mut gradients))
            .collect())
    }

    /// The node's inputs on this device, from the batch and from the next of `values`.
    fn inputs<'v>(
        &mut self,
        node: usize,
        micro_batch: usize,
        values: &mut impl Iterator<Item = &'v (Message, Payload)>,
    ) -> Result<Vec<Tensor>> {
        let backward = self.job.plan.layout.nodes[node].backward;
        let input = |input: &Input| match input {
            Input::Field(name) => {
                let field = self.job.batches[micro_batch].field(name).expect("the host checked it");
                match self.graph.host_fields.contains(name) {
                    true => Ok(field.f_detach()?),
                    false => self.worker.on_device(field),
                }
            }
            Input::Edge(_) => match values.next() {
                Some((_, Payload { tensor: Some(tensor), wants_gradient })) => {
                    Ok(tensor.f_set_requires_grad(*wants_gradient && backward)?)
                }
                _ => unreachable!("every edge carries a value"),
            },
        };
        self.graph.nodes[node].inputs.iter().map(input).collect()
    }

    /// Runs the layer. A pass whose activations are dropped records them all the same: libtorch
    /// may choose other kernels where no gradient is needed, and that would change the bits.
    fn call(
        &self,
        node: usize,
        micro_batch: usize,
        inputs: &[Tensor],
    ) -> Result<(Vec<Tensor>, Tape)> {
        let Worker { model, store, options, progress, kept, .. } = &*self.worker;
        let (id, expected) = (self.graph.nodes[node].layer.0, self.graph.nodes[node].output_count);
        let mut context = Context {
            store,
            declared: &model.layers[id].parameters,
            seed: Seed::for_forward(options.seed, progress.updates(), id, micro_batch),
            kept,
            keeper: (id, micro_batch),
            training: self.job.optimizer.is_some(),
            records: self.job.plan.layout.nodes[node].backward,
            uses: Vec::new(),
        };
        let versions = || inputs.iter().map(Tensor::internal_version);
        let versions_before: Vec<_> = versions().collect();
        let outputs = model.layers[id].layer.forward(&mut context, inputs);
        let outputs = outputs.map_err(|error| Error::Failed(error.to_string()))?;
        // Other layers and a second pass read the same data, and would see it or not by the split.
        if context.training && !versions().eq(versions_before) {
            return Err(Error::Failed("it changed one of its inputs in place".to_owned()));
        }
        if outputs.len() != expected {
            let given = outputs.len();
            return Err(Error::Failed(format!(
                "it gave {given} outputs, and the graph names {expected}"
            )));
        }
        let tape = Tape::new(inputs, &outputs, context.uses)?;
        Ok((outputs, tape))
    }

    /// Takes from a first forward pass what the verdict and the host want to know. It is theirs,
    /// and so is not charged to the device.
    fn observe(&mut self, node: usize, micro_batch: usize, outputs: &[Tensor]) -> Result<()> {
        if self.worker.options.check_finite {
            self.extremes.watch(micro_batch, node, outputs)?;
        }
        if self.graph.is_loss(node) {
            self.terms.push(outputs)?;
        }
        for (name, value) in self.graph.outputs.iter().filter(|(_, value)| value.node == node) {
            // An output may be a weight or a field, whose data changes under the host later.
            let output = compact(&outputs[value.slot])?;
            let output = output.f_to_device_(output.device(), output.kind(), false, true)?;
            self.result.outputs.push((micro_batch, name.clone(), output));
        }
        Ok(())
    }

    /// Where each output's gradient starts: from nothing, or for the loss from its scaled weight.
    fn loss_gradients(&self, node: usize) -> Vec<Option<Tensor>> {
        let start = |slot: usize| {
            let optimizer = self.job.optimizer.as_ref().filter(|_| self.graph.is_loss(node))?;
            let factor = self.worker.progress.loss_scale(optimizer) * self.job.term_weights[slot];
            Some(Tensor::scalar_tensor(factor, (tch::Kind::Float, self.worker.device)))
        };
        (0..self.graph.nodes[node].output_count).map(start).collect()
    }

    /// Addresses the next of `gradients`, one for each of the node's inputs, to their producers.
    fn addressed(
        &self,
        node: usize,
        micro_batch: usize,
        gradients: &mut impl Iterator<Item = Option<Tensor>>,
    ) -> Made {
        let address = |(input, gradient): (&Input, Option<Tensor>)| match *input {
            Input::Edge(edge) => Some((Message::Gradient { edge, micro_batch }, gradient?)),
            Input::Field(_) => None,
        };
        self.graph.nodes[node].inputs.iter().zip(gradients).filter_map(address).collect()
    }
}
