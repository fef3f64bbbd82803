//! Makes a runtime's model of captured layers. A layer has a program for each graph that it is in.

use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{Context, Graph, Init, Layer, LayerCost, LayerError, Model, Parameter, Scope};
use baton_torch_dispatch::{Randomness, reseed_gpu};
use baton_torch_ext::device::rehearses_gpu;
use serde::Deserialize;
use tch::{Kind, Tensor};

use crate::program::{InPipeline, Program};

/// Python gives these names to the graphs that train, and that score in evaluation mode.
pub const TRAIN: &str = "train";
pub const EVALUATE: &str = "evaluate";

#[derive(Deserialize)]
pub struct Network {
    layers: Vec<LayerSpec>,
    graphs: Vec<GraphSpec>,
    /// These belong to the graphs' steps, in order.
    #[serde(skip)]
    pub programs: Vec<Arc<Program>>,
}

#[derive(Deserialize)]
struct LayerSpec {
    /// The loss has none.
    group: Option<String>,
    weights: Vec<(String, Vec<i64>, Role)>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    Trained,
    Frozen,
    FrozenBf16,
    Buffer,
}

#[derive(Deserialize)]
struct GraphSpec {
    name: String,
    fields: Vec<String>,
    /// Each has a layer's number, its inputs and its outputs.
    steps: Vec<(usize, Vec<String>, Vec<String>)>,
    ending: Ending,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Ending {
    /// The last step's results are added up, and divided by the update's rows.
    Sum,
    WholeBatch,
    Outputs(Vec<String>),
}

struct Captured {
    parameters: Vec<Parameter>,
    /// Each program comes with its graph's name.
    programs: Vec<(String, Arc<Program>)>,
}

impl Network {
    pub fn model(&self) -> Result<Model> {
        let mut programs = vec![Vec::new(); self.layers.len()];
        let steps = self.graphs.iter().flat_map(|it| it.steps.iter().map(move |step| (it, step)));
        for ((graph, &(layer, ..)), program) in steps.zip(&self.programs) {
            programs[layer].push((graph.name.clone(), program.clone()));
        }
        let (mut model, mut layers) = (Model::default(), Vec::new());
        for (spec, programs) in self.layers.iter().zip(programs) {
            let build = |scope: &mut Scope| Captured { parameters: spec.declare(scope), programs };
            layers.push(match &spec.group {
                Some(group) => model.layer(group, build),
                None => model.loss(build),
            });
        }
        for GraphSpec { name, fields, steps, ending } in &self.graphs {
            let mut graph = Graph::new(name, &borrowed(fields));
            for (index, (layer, inputs, outputs)) in steps.iter().enumerate() {
                let (layer, inputs) = (layers[*layer], &borrowed(inputs));
                graph = match (ending, index + 1 == steps.len()) {
                    (Ending::Sum, true) => {
                        graph.summed_loss(layer, inputs, &[|batch| batch.rows() as f64])
                    }
                    (Ending::WholeBatch, true) => graph.whole_batch_loss(layer, inputs),
                    _ => graph.then(layer, inputs, &borrowed(outputs)),
                };
            }
            if let Ending::Outputs(names) = ending {
                graph = graph.outputs(&borrowed(names));
            }
            model.graph(graph)?;
        }
        Ok(model)
    }
}

fn borrowed(names: &[String]) -> Vec<&str> {
    names.iter().map(String::as_str).collect()
}

impl LayerSpec {
    fn declare(&self, scope: &mut Scope) -> Vec<Parameter> {
        // Every weight is then copied in.
        let init = Init::Constant(0.0);
        let declare = |(name, shape, role): &(String, Vec<i64>, Role)| match role {
            Role::Trained => scope.parameter(name, shape, init),
            Role::Frozen => scope.frozen(name, shape, init, Kind::Float),
            Role::FrozenBf16 => scope.frozen(name, shape, init, Kind::BFloat16),
            Role::Buffer => scope.buffer(name, shape, init),
        };
        self.weights.iter().map(declare).collect()
    }
}

impl Layer for Captured {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let found = self.programs.iter().find(|(graph, _)| graph == context.graph());
        let (_, program) = found.ok_or("it has no program for this graph")?;
        let mut seed = context.draw_seed();
        // The runtime's seed changes with the update, and so is the same for all batches between two.
        if let Some(input) = program.batch_number {
            seed ^= inputs[input].f_int64_value(&[])? as u64;
            reseed_gpu(context.device(), seed)?;
        }
        let mut weights = InPipeline { context, parameters: &self.parameters };
        let mut run = || program.run(&mut weights, inputs);
        // A GPU draws from its one generator, which the runtime seeds for a pass and for a replay
        // alike. A CPU that stands in for a GPU must too, or no graph could repeat its dropout.
        if rehearses_gpu() && program.batch_number.is_none() {
            return Ok(run()?);
        }
        Ok(Randomness::Seeded(seed).during(run)??)
    }

    fn estimate(&self, rows: usize) -> LayerCost {
        let flops = self.programs.first().map_or(0.0, |(_, program)| program.flops_per_row);
        LayerCost::from_flops(flops.max(1.0) * rows as f64)
    }

    fn cost_key(&self) -> Option<String> {
        Some(self.programs.iter().map(|(_, program)| program.cost_key.as_str()).collect())
    }
}
