use std::collections::HashMap;

use super::{LayerId, Model};
use crate::{Batch, Error, Result};

/// A graph is a way through a model's layers, wired by the names of the tensors they exchange.
///
/// An input names a field of the batch or the latest output of that name, so a chain can reuse
/// one name. A graph that ends in a loss can be trained; one with outputs can be run forward.
pub struct Graph {
    name: String,
    fields: Vec<String>,
    host_fields: Vec<String>,
    pad: Option<fn(Batch) -> Batch>,
    planned_as: Option<String>,
    steps: Vec<Step>,
    outputs: Vec<String>,
    loss: Option<(usize, Loss)>,
}

struct Step {
    layer: LayerId,
    inputs: Vec<String>,
    outputs: Vec<String>,
}

type Denominator = Box<dyn Fn(&Batch) -> f64 + Send + Sync>;

pub(crate) enum Loss {
    /// A summed loss has one denominator for each output of the last node.
    Summed(Vec<Denominator>),
    WholeBatch,
}

impl Graph {
    /// Creates an empty graph whose layers may read these fields of the batch.
    pub fn new(name: &str, fields: &[&str]) -> Self {
        let (name, fields) = (name.to_owned(), owned(fields));
        let (host_fields, planned_as, steps, outputs) = Default::default();
        Self { name, fields, host_fields, pad: None, planned_as, steps, outputs, loss: None }
    }

    /// Leaves these fields in the CPU's memory, so that a layer can read their values, such as
    /// lengths, without waiting for a GPU.
    #[must_use]
    pub fn on_host(mut self, fields: &[&str]) -> Self {
        self.host_fields = owned(fields);
        self
    }

    /// Says how to pad a micro-batch to one of a few shapes, without changing what it computes. That is
    /// done wherever a pipeline has a GPU, since a CUDA graph serves one shape. `pad` gets only the
    /// fields that this process reads, and must not make a smaller micro-batch the larger.
    #[must_use]
    pub fn padded_by(mut self, pad: fn(Batch) -> Batch) -> Self {
        self.pad = Some(pad);
        self
    }

    /// Plans this graph with the measured costs of another, which has all of its layers and gives them
    /// no less work. That is for a graph that reads what layers have kept, and so cannot be measured.
    #[doc(hidden)]
    #[must_use]
    pub fn planned_as(mut self, graph: &str) -> Self {
        self.planned_as = Some(graph.to_owned());
        self
    }

    /// Applies a layer. Each layer appears at most once in a graph.
    #[must_use]
    pub fn then(mut self, layer: LayerId, inputs: &[&str], outputs: &[&str]) -> Self {
        self.steps.push(Step { layer, inputs: owned(inputs), outputs: owned(outputs) });
        self
    }

    /// Names the tensors that a forward run returns.
    #[must_use]
    pub fn outputs(mut self, names: &[&str]) -> Self {
        self.outputs = owned(names);
        self
    }

    /// Ends the graph in a loss that gives, for each micro-batch, one scalar sum per term.
    ///
    /// Each term is divided by its denominator (rows, masked tokens) added up over the whole
    /// update, so how the update is cut into micro-batches cannot change it.
    #[must_use]
    pub fn summed_loss(
        self,
        layer: LayerId,
        inputs: &[&str],
        denominators: &[fn(&Batch) -> f64],
    ) -> Self {
        let boxed = denominators.iter().map(|&count| Box::new(count) as Denominator).collect();
        self.end_in(layer, inputs, denominators.len(), Loss::Summed(boxed))
    }

    /// Ends the graph in a loss that runs once per update and gives one scalar. Each of its inputs
    /// is that tensor of all the micro-batches, joined along the first dimension.
    #[must_use]
    pub fn whole_batch_loss(self, layer: LayerId, inputs: &[&str]) -> Self {
        self.end_in(layer, inputs, 1, Loss::WholeBatch)
    }

    fn end_in(mut self, layer: LayerId, inputs: &[&str], terms: usize, loss: Loss) -> Self {
        self.loss.get_or_insert((self.steps.len(), loss));
        self.then(layer, inputs, &vec![""; terms])
    }

    pub(super) fn wire(self, model: &Model) -> Result<Wiring> {
        let invalid = |what: String| Error::Invalid(format!("graph `{}`: {what}", self.name));
        if self.loss.as_ref().is_some_and(|(step, _)| step + 1 != self.steps.len()) {
            return Err(invalid("nothing may follow the loss".to_owned()));
        }
        if self.loss.is_some() != self.outputs.is_empty() {
            return Err(invalid("it needs either a loss or outputs".to_owned()));
        }
        if matches!(&self.loss, Some((_, Loss::Summed(terms))) if terms.is_empty()) {
            return Err(invalid("a summed loss needs at least one term".to_owned()));
        }
        let mut latest: HashMap<&str, Value> = HashMap::new();
        let (mut nodes, mut edges) = (Vec::<Node>::new(), Vec::new());
        for (node, step) in self.steps.iter().enumerate() {
            let spec = model.layers.get(step.layer.0);
            let label = &spec.ok_or_else(|| invalid("a layer is of another model".into()))?.label;
            if nodes.iter().any(|earlier| earlier.layer == step.layer) {
                return Err(invalid(format!("{label} is applied twice; tie two layers instead")));
            }
            let mut inputs = Vec::new();
            for name in &step.inputs {
                inputs.push(match latest.get(name.as_str()) {
                    Some(&value) => {
                        nodes[value.node].outgoing.push(edges.len());
                        edges.push(Edge { value, consumer: node });
                        Input::Edge(edges.len() - 1)
                    }
                    None if self.fields.contains(name) => Input::Field(name.clone()),
                    None => {
                        let what = "which is neither a field nor an earlier output";
                        return Err(invalid(format!("{label} reads `{name}`, {what}")));
                    }
                });
            }
            for (slot, name) in step.outputs.iter().enumerate() {
                latest.insert(name, Value { node, slot });
            }
            let output_count = step.outputs.len();
            nodes.push(Node { layer: step.layer, inputs, output_count, outgoing: Vec::new() });
        }
        let output = |name: &String| match latest.get(name.as_str()) {
            Some(&value) => Ok((name.clone(), value)),
            None => Err(invalid(format!("no layer gives the output `{name}`"))),
        };
        let outputs = self.outputs.iter().map(output).collect::<Result<_>>()?;
        let loss = self.loss.map(|(_, loss)| loss);
        let Self { name, fields, host_fields, pad, planned_as, .. } = self;
        let number = model.graphs.len();
        Ok(Wiring {
            name,
            number,
            fields,
            host_fields,
            pad,
            planned_as,
            nodes,
            edges,
            outputs,
            loss,
        })
    }
}

fn owned(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

/// A wiring is a graph with its names resolved. Nodes are in graph order, producers before consumers.
pub(crate) struct Wiring {
    pub name: String,
    /// This is the graph's number among its model's graphs.
    pub number: usize,
    pub fields: Vec<String>,
    pub host_fields: Vec<String>,
    pad: Option<fn(Batch) -> Batch>,
    pub planned_as: Option<String>,
    pub nodes: Vec<Node>,
    pub edges: Vec<Edge>,
    pub outputs: Vec<(String, Value)>,
    /// If there is a loss, the last node computes it.
    pub loss: Option<Loss>,
}

pub(crate) struct Node {
    pub layer: LayerId,
    pub inputs: Vec<Input>,
    pub output_count: usize,
    /// These are the edges that leave this node, in the graph order of their consumers.
    pub outgoing: Vec<usize>,
}

pub(crate) enum Input {
    Field(String),
    Edge(usize),
}

/// A value is one output of one node.
#[derive(Clone, Copy)]
pub(crate) struct Value {
    pub node: usize,
    pub slot: usize,
}

/// An edge is one use of a value.
pub(crate) struct Edge {
    pub value: Value,
    pub consumer: usize,
}

impl Wiring {
    pub fn padded(&self, batch: Batch) -> Result<Batch> {
        match self.pad {
            Some(pad) => pad(batch).compacted(),
            None => Ok(batch),
        }
    }

    /// Returns the edges that enter a node, in the order of its inputs.
    pub fn incoming(&self, node: usize) -> impl Iterator<Item = usize> + Clone {
        self.nodes[node].inputs.iter().filter_map(|input| match input {
            Input::Edge(edge) => Some(*edge),
            Input::Field(_) => None,
        })
    }

    pub fn producer(&self, edge: usize) -> usize {
        self.edges[edge].value.node
    }

    pub fn producers(&self, node: usize) -> impl Iterator<Item = usize> {
        self.incoming(node).map(|edge| self.producer(edge))
    }

    pub fn consumers(&self, node: usize) -> impl Iterator<Item = usize> {
        self.nodes[node].outgoing.iter().map(|&edge| self.edges[edge].consumer)
    }

    pub fn is_loss(&self, node: usize) -> bool {
        self.loss.is_some() && node + 1 == self.nodes.len()
    }

    /// Returns the node that waits for all micro-batches, if there is one.
    pub fn barrier(&self) -> Option<usize> {
        matches!(self.loss, Some(Loss::WholeBatch)).then(|| self.nodes.len() - 1)
    }
}
