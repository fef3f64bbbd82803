//! The actions that run a layer, forward or backward.

use std::collections::HashMap;
use std::rc::Rc;

use baton_torch_ext::autograd::compact;
use baton_torch_ext::memory::uncharged;
use tch::Tensor;

use super::link::Payload;
use super::replay::{Found, Gradients, Recording};
use super::run::Run;
use super::tape::{Tape, WeightWork};
use super::worker::Worker;
use crate::Result;
use crate::model::{Call, Input};
use crate::plan::{Message, Pass, Retain};
use crate::seed::Seed;

/// These are the values or gradients that an action computed, under the messages that may carry them.
pub type Made = HashMap<Message, Tensor>;

/// This is what a node has for a micro-batch between two of its actions.
pub enum Held {
    /// The node holds its inputs, but only those from other layers: the batch still has the fields.
    Inputs(Vec<(Message, Payload)>),
    Activations(Tape),
    WeightWork(WeightWork),
    /// The node holds its activations or its weight work in the memory of CUDA graphs.
    Recorded(Rc<Recording>),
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
        let (mut outputs, activations) = self.run_forward(node, micro_batch, &needed)?;
        if let Held::Recorded(recording) = &activations {
            outputs = recording.outputs()?;
        }
        if pass == Pass::First {
            uncharged(|| self.observe(node, micro_batch, &outputs))?;
        }
        match retain {
            Retain::Nothing => None,
            Retain::Inputs => self.held.insert((node, micro_batch), Held::Inputs(needed)),
            Retain::Activations => self.held.insert((node, micro_batch), activations),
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
        let (_, activations) = self.run_forward(node, micro_batch, &values)?;
        self.held.insert((node, micro_batch), activations);
        Ok(Made::new())
    }

    pub fn input_backward(
        &mut self,
        node: usize,
        micro_batch: usize,
        needed: Vec<(Message, Payload)>,
    ) -> Result<Made> {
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
        let plainly = |tape: Tape, sums| {
            tape.input_backward(sums).map(|(gradients, work)| (gradients, Held::WeightWork(work)))
        };
        let (gradients, work) = match self.held.remove(&(node, micro_batch)) {
            Some(Held::Activations(tape)) => plainly(tape, sums)?,
            Some(Held::Recorded(recording)) if recording.takes(&sums) => {
                self.result.replayed_passes += 1;
                (recording.input_backward(&sums)?, Held::Recorded(recording))
            }
            Some(Held::Recorded(recording)) => {
                let (inputs, Worker { graphs, store, .. }) =
                    (recording.inputs()?, &mut *self.worker);
                drop(recording);
                let (layout, reason) = (&self.job.plan.layout, "an output of it gets no gradient");
                graphs.iter_mut().for_each(|graphs| graphs.refuse(layout, store, node, reason));
                plainly(self.launch(&self.call(node, micro_batch), &inputs)?.1, sums)?
            }
            _ => unreachable!("the schedule was checked"),
        };
        self.held.insert((node, micro_batch), work);
        Ok(self.addressed(node, micro_batch, &mut gradients.into_iter()))
    }

    pub fn weight_backward(&mut self, node: usize, micro_batch: usize) -> Result<Made> {
        let (store, layer) = (&mut self.worker.store, self.graph.nodes[node].layer);
        store.open_sums(layer)?;
        match self.held.remove(&(node, micro_batch)) {
            Some(Held::WeightWork(work)) => work.add_to(store, layer)?,
            Some(Held::Recorded(recording)) => {
                recording.weight_backward()?;
                self.result.replayed_passes += 1;
            }
            _ => unreachable!("the schedule was checked"),
        }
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
            let mut inputs = self.inputs(node, micro_batch, &mut needed)?;
            self.fetch_fields(node, &mut inputs, |_, _| true)?;
            parts.extend(inputs);
        }
        let join = |input: usize| {
            Tensor::f_cat(&parts[input..].iter().step_by(arity).collect::<Vec<_>>(), 0)
        };
        let joined = (0..arity).map(join).collect::<Result<Vec<_>, _>>()?;
        let (outputs, tape) = self.launch(&self.call(node, 0), &joined)?;
        // As the last micro-batch, so that it is not blamed for a NaN that any of them brought.
        uncharged(|| self.observe(node, micro_batches - 1, &outputs))?;
        let (gradients, work) =
            tape.with_inputs(&parts)?.input_backward(self.loss_gradients(node))?;
        let layer = self.graph.nodes[node].layer;
        self.worker.store.open_sums(layer)?;
        work.add_to(&mut self.worker.store, layer)?;
        let mut gradients = gradients.into_iter();
        Ok((0..micro_batches)
            .flat_map(|index| self.addressed(node, index, &mut gradients))
            .collect())
    }

    /// Runs the layer forward, as a replay if it can. The outputs are then still in the recording.
    fn run_forward(
        &mut self,
        node: usize,
        micro_batch: usize,
        values: &[(Message, Payload)],
    ) -> Result<(Vec<Tensor>, Held)> {
        let (call, plan) = (self.call(node, micro_batch), &*self.job.plan);
        let mut inputs = self.inputs(node, micro_batch, &mut values.iter())?;
        let Worker { graphs, store, .. } = &mut *self.worker;
        let found =
            graphs.as_mut().map_or(Found::Nothing, |it| it.find(plan, store, &call, &inputs));
        // A replay copies a small field straight to its place.
        let is_recorded = matches!(found, Found::Recording(_));
        self.fetch_fields(node, &mut inputs, |worker, field| {
            !is_recorded || worker.wants_side_stream(field)
        })?;
        let Worker { graphs, store, accounts, .. } = &mut *self.worker;
        let recording = match (found, graphs) {
            (Found::Recording(recording), _) => Some(recording),
            (Found::Vacancy(vacancy), Some(graphs)) => {
                let account = &accounts[plan.layout.nodes[node].logical];
                graphs.record(plan, (store, account), &call, &inputs, vacancy)?
            }
            _ => None,
        };
        let Some(recording) = recording else {
            let (outputs, tape) = self.launch(&call, &inputs)?;
            return Ok((outputs, Held::Activations(tape)));
        };
        recording.forward(&call, &inputs)?;
        self.result.replayed_passes += 1;
        Ok((Vec::new(), Held::Recorded(recording)))
    }

    fn call(&self, node: usize, micro_batch: usize) -> Call {
        let (Worker { options, progress, .. }, layer) =
            (&*self.worker, self.graph.nodes[node].layer);
        Call {
            layer,
            graph: self.graph.number,
            node,
            micro_batch,
            output_count: self.graph.nodes[node].output_count,
            seed: Seed::for_forward(options.seed, progress.updates(), layer.0, micro_batch),
            training: self.job.optimizer.is_some(),
            backward: self.job.plan.layout.nodes[node].backward,
        }
    }

    fn launch(&self, call: &Call, inputs: &[Tensor]) -> Result<(Vec<Tensor>, Tape)> {
        let Worker { store, kept, device, .. } = &*self.worker;
        call.seeded(*device, || call.run(store, Some(kept), inputs))
    }

    /// Gathers the node's inputs, from the next of `values` and from the batch, whose fields stay
    /// there.
    fn inputs<'v>(
        &self,
        node: usize,
        micro_batch: usize,
        values: &mut impl Iterator<Item = &'v (Message, Payload)>,
    ) -> Result<Vec<Tensor>> {
        let backward = self.job.plan.layout.nodes[node].backward;
        let input = |input: &Input| match input {
            Input::Field(name) => {
                self.job.batches[micro_batch].field(name).expect("the host checked it").f_detach()
            }
            Input::Edge(_) => match values.next() {
                Some((_, Payload { tensor: Some(tensor), wants_gradient })) => {
                    tensor.f_set_requires_grad(*wants_gradient && backward)
                }
                _ => unreachable!("every edge carries a value"),
            },
        };
        Ok(self.graph.nodes[node].inputs.iter().map(input).collect::<Result<_, _>>()?)
    }

    /// Brings to this device the `chosen` fields among `inputs`, except those that stay on the host.
    fn fetch_fields(
        &mut self,
        node: usize,
        inputs: &mut [Tensor],
        chosen: impl Fn(&Worker, &Tensor) -> bool,
    ) -> Result<()> {
        for (input, tensor) in self.graph.nodes[node].inputs.iter().zip(inputs) {
            let moves =
                matches!(input, Input::Field(name) if !self.graph.host_fields.contains(name));
            if moves && chosen(self.worker, tensor) {
                *tensor = self.worker.on_device(tensor)?;
            }
        }
        Ok(())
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

    /// Returns where each output's gradient starts: from nothing, or for the loss from its scaled
    /// weight.
    fn loss_gradients(&self, node: usize) -> Gradients {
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
