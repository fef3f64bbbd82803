//! A net as one autograd graph over all micro-batches, on one thread, with none of the runtime.

use std::collections::HashMap;

use baton_runtime::Batch;
use tch::Tensor;

use super::Tensors;
use super::net::{Net, Node, Ops, Passes};

pub struct Reference<'a> {
    net: &'a Net,
    weights: Tensors,
    /// The dropout masks come from each layer's first pass in the runtime.
    passes: &'a Passes,
}

type Values = HashMap<String, Tensor>;

impl<'a> Reference<'a> {
    pub fn new(net: &'a Net, weights: &Tensors, passes: &'a Passes) -> Self {
        let frozen = net.layers.iter().filter(|node| node.frozen);
        let frozen: Vec<_> =
            frozen.flat_map(|node| &node.parameters).map(|(name, _)| name).collect();
        let leaf = |(name, weight): (&String, &Tensor)| {
            (name.clone(), weight.copy().set_requires_grad(!frozen.contains(&name)))
        };
        Self { net, weights: weights.iter().map(leaf).collect(), passes }
    }

    /// Returns the latest output of each name.
    pub fn values(&self, micro_batch: usize, batch: &Batch) -> Values {
        let mut values = Values::new();
        for node in &self.net.layers {
            let outputs = self.call(node, micro_batch, &inputs(node, &values, batch));
            values.extend(node.outputs.iter().cloned().zip(outputs));
        }
        values
    }

    /// Returns the loss, and the gradient of every parameter that trains.
    pub fn loss_and_gradients(self, batches: &[Batch]) -> (Tensor, Tensors) {
        let loss = self.loss(batches);
        if loss.requires_grad() {
            loss.backward();
        }
        let gradient = |(name, weight): (String, Tensor)| {
            (name, if weight.grad().defined() { weight.grad() } else { weight.zeros_like() })
        };
        let trained = self.weights.into_iter().filter(|(_, weight)| weight.requires_grad());
        (loss.detach(), trained.map(gradient).collect())
    }

    fn loss(&self, batches: &[Batch]) -> Tensor {
        let node = &self.net.loss;
        let parts = batches.iter().enumerate();
        let parts: Vec<_> =
            parts.map(|(index, batch)| inputs(node, &self.values(index, batch), batch)).collect();
        let Some(denominators) = &self.net.denominators else {
            let join =
                |at| Tensor::cat(&parts.iter().map(|part| &part[at]).collect::<Vec<&Tensor>>(), 0);
            let joined: Vec<_> = (0..node.inputs.len()).map(join).collect();
            return self.call(node, 0, &joined).remove(0);
        };
        let mut loss = Tensor::from(0.0_f32);
        for (index, part) in parts.iter().enumerate() {
            for (sum, count) in self.call(node, index, part).into_iter().zip(denominators) {
                let total: f64 = batches.iter().map(count).sum();
                if total > 0.0 {
                    loss += sum / total;
                }
            }
        }
        loss
    }

    fn call(&self, node: &Node, micro_batch: usize, inputs: &[Tensor]) -> Vec<Tensor> {
        let masks = self.passes[&(node.name.clone(), micro_batch)][0].iter();
        (node.body)(&mut Plain { weights: &self.weights, micro_batch, masks }, inputs)
    }
}

fn inputs(node: &Node, values: &Values, batch: &Batch) -> Vec<Tensor> {
    let input = |name: &String| values.get(name).or(batch.field(name)).unwrap().shallow_clone();
    node.inputs.iter().map(input).collect()
}

struct Plain<'a> {
    weights: &'a Tensors,
    micro_batch: usize,
    masks: std::slice::Iter<'a, Tensor>,
}

impl Ops for Plain<'_> {
    fn parameter(&mut self, name: &str) -> Tensor {
        self.weights[name].shallow_clone()
    }

    fn linear(&mut self, input: &Tensor, weight: &str, bias: Option<&str>) -> Tensor {
        input.linear(&self.weights[weight].flatten(1, -1), bias.map(|bias| &self.weights[bias]))
    }

    fn embedding(&mut self, table: &str, indices: &Tensor) -> Tensor {
        Tensor::embedding(&self.weights[table], indices, -1, false, false)
    }

    fn dropout(&mut self, input: &Tensor, _: f64) -> Tensor {
        input * self.masks.next().unwrap()
    }

    fn micro_batch(&self) -> usize {
        self.micro_batch
    }
}
