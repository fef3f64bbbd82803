//! Searches for the placement whose plan is fastest.

use std::collections::HashMap;

use super::{Placement, Plan, Split};
use crate::{Error, LayerId, Model, Result};

/// Up to this many placements, all are considered.
const MOST_TO_ENUMERATE: usize = 5000;
/// With too many placements to enumerate, the search ends when it has planned about this many forward
/// passes.
const EFFORT: usize = 150_000;

impl Split {
    /// Returns placements with one logical device for each of a replica's physical ones, fastest first.
    /// The list is empty if none that was tried fits.
    ///
    /// `budgets` gives a placement's bytes for temporary tensors, below zero where even its
    /// parameters do not fit. Small models get the best of all placements. For larger ones the
    /// search moves and swaps layers, from this split's own placement and from balanced chain,
    /// V-shaped, interleaved and layer-by-layer ones.
    pub fn tune(
        &self,
        model: &Model,
        graph: &str,
        micro_batches: usize,
        rows: usize,
        budgets: impl Fn(&Placement) -> Vec<i64>,
    ) -> Result<Vec<Placement>> {
        let wiring = model.wiring(graph)?;
        let folding = self.folding(model)?;
        let mut work = vec![0.0; model.layers.len()];
        for (node, cost) in
            wiring.nodes.iter().zip(self.costs.of_nodes(model, wiring, micro_batches, rows)?)
        {
            let backward = wiring.loss.is_some() && model.trainable(node.layer).next().is_some();
            let passes = cost.forward
                + if backward { cost.input_backward + cost.weight_backward } else { 0.0 };
            work[node.layer.0] = (micro_batches as f64 * passes + cost.step) / self.replicas as f64;
        }
        let movable: Vec<usize> =
            (0..work.len()).filter(|&layer| model.layers[layer].group.is_some()).collect();
        let own = movable.iter().map(|&layer| folding[self.placement.of(LayerId(layer))]).collect();
        let mut search = Search {
            model,
            split: self,
            graph,
            shape: (micro_batches, rows),
            budgets: &budgets,
            work: movable.iter().map(|&layer| work[layer]).collect(),
            movable,
            tried: HashMap::new(),
        };
        match all_assignments(search.movable.len(), self.devices_per_replica()) {
            Some(all) => search.exhaust(all)?,
            None => search.climb(own, (EFFORT / (wiring.nodes.len() * micro_batches)).max(20))?,
        }
        let mut fitting: Vec<_> =
            search.tried.iter().filter(|(_, rank)| rank.missing_bytes == 0).collect();
        fitting.sort_by_key(|&(assignment, rank)| (rank, assignment));
        Ok(fitting.into_iter().map(|(assignment, _)| search.placement(assignment)).collect())
    }
}

/// An assignment gives the device of each movable layer.
type Assignment = Vec<usize>;

/// A rank orders assignments, and the lowest is the best.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    missing_bytes: u64,
    nanoseconds: u64,
    crossings: usize,
}

struct Search<'a> {
    model: &'a Model,
    split: &'a Split,
    graph: &'a str,
    /// These are the number of micro-batches and the rows in each.
    shape: (usize, usize),
    budgets: &'a dyn Fn(&Placement) -> Vec<i64>,
    /// Only the layers that belong to a group can be moved.
    movable: Vec<usize>,
    /// Each movable layer takes at least this many seconds per update.
    work: Vec<f64>,
    tried: HashMap<Assignment, Rank>,
}

impl Search<'_> {
    fn exhaust(&mut self, mut all: Vec<Assignment>) -> Result<()> {
        all.sort_by_cached_key(|assignment| self.least_nanoseconds(assignment));
        let mut best = None;
        for assignment in all {
            if self.may_beat(&assignment, best) {
                best = best.into_iter().chain([self.rank(&assignment)?]).min();
            }
        }
        Ok(())
    }

    fn climb(&mut self, own: Assignment, most_plans: usize) -> Result<()> {
        let mut starts = Vec::new();
        for start in self.starts()?.into_iter().chain([own]) {
            starts.push((self.rank(&start)?, start));
        }
        starts.sort();
        for (mut rank, mut current) in starts {
            'improve: loop {
                let mut neighbours = self.neighbours(&current);
                neighbours.sort_by_cached_key(|neighbour| self.least_nanoseconds(neighbour));
                for neighbour in neighbours {
                    if self.tried.len() >= most_plans {
                        return Ok(());
                    }
                    if self.may_beat(&neighbour, Some(rank)) && self.rank(&neighbour)? < rank {
                        (rank, current) = (self.rank(&neighbour)?, neighbour);
                        continue 'improve;
                    }
                }
                break;
            }
        }
        Ok(())
    }

    fn starts(&self) -> Result<Vec<Assignment>> {
        let (model, costs, devices) =
            (self.model, &self.split.costs, self.split.devices_per_replica());
        let cut = |runs: usize| -> Result<Assignment> {
            let placement = Placement::balanced_by(model, costs, runs.min(self.movable.len()))?;
            Ok(self.movable.iter().map(|&layer| placement.of(LayerId(layer))).collect())
        };
        let halves = cut(2 * devices)?;
        let spread = Placement::apart(model).fold(model, costs, devices)?;
        Ok(vec![
            cut(devices)?,
            halves.iter().map(|&run| run.min(2 * devices - 1 - run)).collect(),
            halves.iter().map(|run| run % devices).collect(),
            self.movable.iter().map(|&layer| spread[layer]).collect(),
        ])
    }

    /// Returns the assignments that have one layer moved, or two swapped.
    fn neighbours(&self, current: &Assignment) -> Vec<Assignment> {
        let mut neighbours = Vec::new();
        for layer in 0..current.len() {
            for device in
                (0..self.split.devices_per_replica()).filter(|&device| device != current[layer])
            {
                neighbours.push([&current[..layer], &[device], &current[layer + 1..]].concat());
            }
            // Swaps with distant layers are many, and rarely help.
            for other in
                (layer.saturating_sub(4)..layer).filter(|&other| current[other] != current[layer])
            {
                let mut swapped = current.clone();
                swapped.swap(layer, other);
                neighbours.push(swapped);
            }
        }
        neighbours
    }

    /// Returns a lower bound on a plan's length: none is shorter than the work of its busiest device.
    fn least_nanoseconds(&self, assignment: &Assignment) -> u64 {
        let mut busy = vec![0.0; self.split.devices_per_replica()];
        assignment.iter().zip(&self.work).for_each(|(&device, work)| busy[device] += work);
        // A little less, since the simulator rounds each action.
        (busy.into_iter().fold(0.0, f64::max) * 0.999e9) as u64
    }

    fn may_beat(&self, assignment: &Assignment, best: Option<Rank>) -> bool {
        best.is_none_or(|best| {
            best.missing_bytes > 0 || self.least_nanoseconds(assignment) <= best.nanoseconds
        })
    }

    fn placement(&self, assignment: &Assignment) -> Placement {
        let mut of_layer = vec![0; self.model.layers.len()];
        self.movable.iter().zip(assignment).for_each(|(&layer, &device)| of_layer[layer] = device);
        Placement::of_layers(self.model, of_layer, self.split.devices_per_replica())
    }

    fn rank(&mut self, assignment: &Assignment) -> Result<Rank> {
        if let Some(&rank) = self.tried.get(assignment) {
            return Ok(rank);
        }
        let placement = self.placement(assignment);
        let budgets = (self.budgets)(&placement);
        let overdrawn: u64 = budgets.iter().map(|&budget| budget.min(0).unsigned_abs()).sum();
        let budgets = Some(budgets.into_iter().map(|budget| budget.max(0) as u64).collect());
        let split = Split { placement, budgets, ..self.split.clone() };
        let (missing, nanoseconds) =
            match Plan::new(self.model, &split, self.graph, self.shape.0, self.shape.1) {
                Ok(plan) => (0, plan.simulation.length),
                Err(Error::DoesNotFit { needed, budget, .. }) => (needed - budget, u64::MAX),
                Err(other) => return Err(other),
            };
        let crossings = assignment.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let rank = Rank { missing_bytes: overdrawn + missing, nanoseconds, crossings };
        self.tried.insert(assignment.clone(), rank);
        Ok(rank)
    }
}

/// Returns every way to share out the layers, with the devices numbered in order of first use. It
/// returns `None` if there are too many.
fn all_assignments(layers: usize, devices: usize) -> Option<Vec<Assignment>> {
    let mut all = vec![Vec::new()];
    for _ in 0..layers {
        let extend = |start: &Assignment| {
            let used = start.iter().max().map_or(0, |highest| highest + 1);
            (0..devices.min(used + 1))
                .map(|device| [&start[..], &[device]].concat())
                .collect::<Vec<_>>()
        };
        all = all.iter().flat_map(extend).collect();
        if all.len() > MOST_TO_ENUMERATE {
            return None;
        }
    }
    Some(all)
}
