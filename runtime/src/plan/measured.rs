use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Node, Wiring};
use crate::process_group::wire;
use crate::{Error, LayerCost, LayerId, Model, Result};

/// These are the costs of the layers of some of a model's graphs, as a [`Profiler`](crate::Profiler)
/// found them. They hold for the shapes that it was given, and bound the memory of smaller ones.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct MeasuredCosts {
    /// Each graph has, under its name, one cost for each node.
    pub(crate) graphs: BTreeMap<String, Vec<LayerCost>>,
    /// Each distinct layer is here under its key, which has its shapes.
    #[serde(default)]
    pub(crate) layers: BTreeMap<String, KnownLayer>,
    #[serde(default)]
    pub(crate) is_spoiled: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct KnownLayer {
    pub cost: LayerCost,
    pub outputs: Vec<ValueForm>,
}

/// This is all that a layer's cost may depend on, of a value that the layer reads.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ValueForm {
    #[serde(flatten)]
    pub tensor: wire::Form,
    pub wants_gradient: bool,
}

impl MeasuredCosts {
    /// Adds the graphs of `other`, in place of any of the same name.
    pub fn merge(&mut self, mut other: Self) {
        self.graphs.append(&mut other.graphs);
        self.layers.append(&mut other.layers);
        self.is_spoiled |= other.is_spoiled;
    }

    /// Returns whether other programs took the core during every timing of some pass. Such times are
    /// rough, and no cache keeps them.
    pub fn is_spoiled(&self) -> bool {
        self.is_spoiled
    }

    /// Returns the cost of each node. It comes from the layers' estimates if neither the graph nor the
    /// one that it is planned as was measured.
    pub(crate) fn of_nodes(
        &self,
        model: &Model,
        graph: &Wiring,
        micro_batches: usize,
        rows: usize,
    ) -> Result<Vec<LayerCost>> {
        let estimate = |node: usize| {
            let rows = if graph.barrier() == Some(node) { rows * micro_batches } else { rows };
            model.layers[graph.nodes[node].layer.0].layer.estimate(rows)
        };
        let mut names = [&graph.name].into_iter().chain(&graph.planned_as);
        let Some((name, costs)) = names.find_map(|name| self.graphs.get_key_value(name)) else {
            return Ok((0..graph.nodes.len()).map(estimate).collect());
        };
        let measured = &model.wiring(name)?.nodes;
        if costs.len() != measured.len() {
            return Err(Error::Invalid("the costs were measured on another model".to_owned()));
        }
        let by_layer: BTreeMap<_, _> = measured.iter().map(|node| node.layer).zip(costs).collect();
        let cost = |(index, node): (usize, &Node)| {
            by_layer.get(&node.layer).map_or_else(|| estimate(index), |&&cost| cost)
        };
        Ok(graph.nodes.iter().enumerate().map(cost).collect())
    }

    /// Returns each layer's share of the work on a micro-batch, in any unit. A measured graph decides,
    /// and of several, one that trains.
    pub(crate) fn layer_loads(&self, model: &Model) -> Vec<f64> {
        let passes = |cost: &LayerCost| cost.forward + cost.input_backward + cost.weight_backward;
        let measured =
            model.graphs.iter().filter_map(|graph| Some((graph, self.graphs.get(&graph.name)?)));
        let Some((graph, costs)) = measured.min_by_key(|(graph, _)| graph.loss.is_none()) else {
            let estimate = |index: usize| {
                let cost = model.layers[index].layer.estimate(1);
                let trains = model.trainable(LayerId(index)).next().is_some();
                if trains { passes(&cost) } else { cost.forward }
            };
            return (0..model.layers.len()).map(estimate).collect();
        };
        let mut loads = vec![0.0; model.layers.len()];
        for (index, (node, cost)) in graph.nodes.iter().zip(costs).enumerate() {
            // All other devices wait for a whole-batch loss, so no placement can hide its time.
            loads[node.layer.0] = if graph.barrier() == Some(index) { 0.0 } else { passes(cost) };
        }
        loads
    }
}
