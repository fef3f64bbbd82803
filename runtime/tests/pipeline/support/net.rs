//! A model written once, from which both a runtime model and the reference are made.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use baton_runtime::{
    Batch, Context, Graph, GroupDevices, Init, Layer, LayerCost, LayerError, Model, Parameter,
    Placement, Scope, Split,
};
use tch::{Device, Tensor};

/// This field tells every layer which micro-batch it has.
pub const INDEX: &str = "index";

/// These are the operations of a [`Context`], or of plain autograd in its place. Parameters go by name.
pub trait Ops {
    fn parameter(&mut self, name: &str) -> Tensor;
    fn linear(&mut self, input: &Tensor, weight: &str, bias: Option<&str>) -> Tensor;
    fn embedding(&mut self, table: &str, indices: &Tensor) -> Tensor;
    fn dropout(&mut self, input: &Tensor, probability: f64) -> Tensor;
    fn micro_batch(&self) -> usize;
}

type Body = Arc<dyn Fn(&mut dyn Ops, &[Tensor]) -> Vec<Tensor> + Send + Sync>;

/// A node is one layer, in a group of its own.
#[derive(Clone)]
pub struct Node {
    pub name: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub parameters: Vec<(String, Vec<i64>)>,
    pub frozen: bool,
    /// This says whether the node's passes are noted, for which it reads the micro-batch's index on the
    /// host.
    is_noted: bool,
    pub cost: LayerCost,
    pub body: Body,
}

impl Node {
    /// Creates a node. `wires` reads `inputs -> outputs`, as in `x mask -> y`. A loss has only inputs.
    pub fn new(
        name: &str,
        wires: &str,
        body: impl Fn(&mut dyn Ops, &[Tensor]) -> Vec<Tensor> + Send + Sync + 'static,
    ) -> Self {
        let (inputs, outputs) = wires.split_once("->").unwrap_or((wires, ""));
        let words = |text: &str| text.split_whitespace().map(str::to_owned).collect();
        Self {
            name: name.to_owned(),
            inputs: words(inputs),
            outputs: words(outputs),
            parameters: Vec::new(),
            frozen: false,
            is_noted: true,
            cost: LayerCost::from_flops(1e6),
            body: Arc::new(body),
        }
    }

    pub fn with(mut self, parameter: &str, shape: &[i64]) -> Self {
        self.parameters.push((parameter.to_owned(), shape.to_vec()));
        self
    }
}

pub type Denominator = fn(&Batch) -> f64;

/// A net has the graph `train`, and the graph `evaluate`, which gives the last layer's outputs.
#[derive(Clone)]
pub struct Net {
    pub layers: Vec<Node>,
    pub loss: Node,
    /// A whole-batch loss has no denominators.
    pub denominators: Option<Vec<Denominator>>,
}

/// This has, per (layer's name, micro-batch), the dropout masks of each forward pass that ran.
pub type Passes = HashMap<(String, usize), Vec<Vec<Tensor>>>;

impl Net {
    pub fn summed(layers: Vec<Node>, loss: Node) -> Self {
        Self { layers, loss, denominators: Some(vec![|batch| batch.rows() as f64]) }
    }

    pub fn whole_batch(layers: Vec<Node>, loss: Node) -> Self {
        Self { layers, loss, denominators: None }
    }

    /// Stops the noting of passes, for CUDA graphs. Every layer then takes each micro-batch for the
    /// first.
    pub fn without_notes(mut self) -> Self {
        self.layers.iter_mut().chain([&mut self.loss]).for_each(|node| node.is_noted = false);
        self
    }

    /// Returns a split with one physical device for each logical one. `devices` has an entry per layer.
    pub fn split(&self, devices: &[usize]) -> Split {
        assert_eq!(devices.len(), self.layers.len());
        let groups = self.layers.iter().zip(devices);
        let groups: Vec<_> =
            groups.map(|(node, &device)| (node.name.as_str(), GroupDevices::All(device))).collect();
        let placement = Placement::new(&self.model(&Arc::default()), &groups, None).unwrap();
        let devices = vec![Device::Cpu; placement.device_count()];
        Split::new(placement, devices)
    }

    pub fn unsplit(&self) -> Split {
        self.split(&vec![0; self.layers.len()])
    }

    pub fn model(&self, passes: &Arc<Mutex<Passes>>) -> Model {
        let mut model = Model::default();
        let mut train = Graph::new("train", &fields(self.layers.iter().chain([&self.loss])));
        let mut evaluate = Graph::new("evaluate", &fields(&self.layers));
        for node in &self.layers {
            let layer = model.layer(&node.name, |scope| Recorded::new(node, scope, passes));
            train = train.then(layer, &indexed_inputs(node), &outputs(node));
            evaluate = evaluate.then(layer, &indexed_inputs(node), &outputs(node));
        }
        let loss = model.loss(|scope| Recorded::new(&self.loss, scope, passes));
        let train = match &self.denominators {
            Some(counts) => train.summed_loss(loss, &indexed_inputs(&self.loss), counts),
            None => train.whole_batch_loss(loss, &indexed_inputs(&self.loss)),
        };
        model.graph(train).unwrap();
        model.graph(evaluate.outputs(&outputs(self.layers.last().unwrap()))).unwrap();
        for node in self.layers.iter().filter(|node| node.frozen) {
            model.freeze(&node.name).unwrap();
        }
        model
    }
}

fn indexed_inputs(node: &Node) -> Vec<&str> {
    [INDEX].into_iter().chain(node.inputs.iter().map(String::as_str)).collect()
}

fn outputs(node: &Node) -> Vec<&str> {
    node.outputs.iter().map(String::as_str).collect()
}

/// Returns the inputs that no earlier node gives.
fn fields<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Vec<&'a str> {
    let (mut fields, mut given) = (Vec::new(), Vec::new());
    for node in nodes {
        fields.extend(indexed_inputs(node).into_iter().filter(|input| !given.contains(input)));
        given.extend(outputs(node));
    }
    fields
}

/// This is a node as a runtime layer, which notes each of its forward passes.
struct Recorded {
    node: Node,
    parameters: HashMap<String, Parameter>,
    passes: Arc<Mutex<Passes>>,
}

impl Recorded {
    fn new(node: &Node, scope: &mut Scope, passes: &Arc<Mutex<Passes>>) -> Self {
        let declare = |(name, shape): &(String, Vec<i64>)| {
            (name.clone(), scope.parameter(name, shape, Init::Uniform(0.7)))
        };
        let parameters = node.parameters.iter().map(declare).collect();
        Self { node: node.clone(), parameters, passes: passes.clone() }
    }
}

impl Layer for Recorded {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let micro_batch = if self.node.is_noted { inputs[0].int64_value(&[0]) as usize } else { 0 };
        let mut ops =
            InRuntime { context, parameters: &self.parameters, micro_batch, masks: Vec::new() };
        let outputs = (self.node.body)(&mut ops, &inputs[1..]);
        if self.node.is_noted {
            let mut passes = self.passes.lock().unwrap();
            passes.entry((self.node.name.clone(), micro_batch)).or_default().push(ops.masks);
        }
        Ok(outputs)
    }

    fn estimate(&self, _: usize) -> LayerCost {
        self.node.cost
    }
}

struct InRuntime<'a, 'b> {
    context: &'a mut Context<'b>,
    parameters: &'a HashMap<String, Parameter>,
    micro_batch: usize,
    masks: Vec<Tensor>,
}

impl Ops for InRuntime<'_, '_> {
    fn parameter(&mut self, name: &str) -> Tensor {
        self.context.parameter(self.parameters[name])
    }

    fn linear(&mut self, input: &Tensor, weight: &str, bias: Option<&str>) -> Tensor {
        self.context.linear(input, self.parameters[weight], bias.map(|bias| self.parameters[bias]))
    }

    fn embedding(&mut self, table: &str, indices: &Tensor) -> Tensor {
        self.context.embedding(self.parameters[table], indices)
    }

    fn dropout(&mut self, input: &Tensor, probability: f64) -> Tensor {
        let mask = self.context.dropout(&input.ones_like(), probability);
        // The record is the test's, and not the device's.
        self.masks.push(baton_torch_ext::memory::uncharged(|| mask.copy()));
        input * mask
    }

    fn micro_batch(&self) -> usize {
        self.micro_batch
    }
}
