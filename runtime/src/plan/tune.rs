//! Searches for the placement whose plan is fastest, or for one that fits at all.

use std::collections::HashMap;

use super::{Placement, Plan, Split};
use crate::{Error, LayerId, Model, Result};

/// Up to this many placements, all are considered.
const MOST_TO_ENUMERATE: usize = 5000;
/// With too many placements to enumerate, the search ends when it has planned about this many forward
/// passes.
const EFFORT: usize = 150_000;
/// A plan takes about this many times as long to find as a placement's least budgets.
const CHECKS_FOR_A_PLAN: usize = 10;

/// This names a graph, with its number of micro-batches and the rows in each.
type Workload<'a> = (&'a str, usize, usize);

impl Split {
    /// Returns placements with one logical device for each of a replica's physical ones, fastest first.
    /// The list is empty if none that was tried fits.
    ///
    /// `budgets` gives a placement's bytes for temporary tensors, below zero where even its
    /// parameters do not fit. Small models get the best of all placements. For larger ones the
    /// search moves and swaps layers, from this split's own placement and from balanced chain,
    /// V-shaped, interleaved and layer-by-layer ones, and from a chain that fills each device in turn.
    pub fn tune(
        &self,
        model: &Model,
        graph: &str,
        micro_batches: usize,
        rows: usize,
        budgets: impl Fn(&Placement) -> Vec<i64>,
    ) -> Result<Vec<Placement>> {
        let workloads = [(graph, micro_batches, rows)];
        Search::new(model, self, &workloads, &budgets, Goal::Speed)?.run(&self.folding(model)?)
    }

    /// Searches as [`Self::tune`] does, but only for even loads, and so much more quickly. The result
    /// has this split's number of logical devices, and fits all `workloads`. Each of those names a graph,
    /// with its number of micro-batches and the rows in each, and the first decides the loads.
    pub fn fitting_placement(
        &self,
        model: &Model,
        workloads: &[(&str, usize, usize)],
        budgets: impl Fn(&Placement) -> Vec<i64>,
    ) -> Result<Option<Placement>> {
        let unfolded = Vec::from_iter(0..self.placement.device_count());
        let found = Search::new(model, self, workloads, &budgets, Goal::Fit)?.run(&unfolded)?;
        Ok(found.into_iter().next())
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Speed,
    Fit,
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
    workloads: &'a [Workload<'a>],
    budgets: &'a dyn Fn(&Placement) -> Vec<i64>,
    goal: Goal,
    devices: usize,
    /// Only the layers that belong to a group can be moved.
    movable: Vec<usize>,
    /// Each movable layer takes at least this many seconds per update.
    work: Vec<f64>,
    tried: HashMap<Assignment, Rank>,
    /// A climb may check this many more placements' least budgets.
    checks_left: usize,
}

impl<'a> Search<'a> {
    fn new(
        model: &'a Model,
        split: &'a Split,
        workloads: &'a [Workload],
        budgets: &'a dyn Fn(&Placement) -> Vec<i64>,
        goal: Goal,
    ) -> Result<Self> {
        let none = || Error::Invalid("there is no workload to place".to_owned());
        let &(graph, micro_batches, rows) = workloads.first().ok_or_else(none)?;
        let (wiring, mut work) = (model.wiring(graph)?, vec![0.0; model.layers.len()]);
        for (node, cost) in
            wiring.nodes.iter().zip(split.costs.of_nodes(model, wiring, micro_batches, rows)?)
        {
            let backward = wiring.loss.is_some() && model.trainable(node.layer).next().is_some();
            let passes = cost.forward
                + if backward { cost.input_backward + cost.weight_backward } else { 0.0 };
            work[node.layer.0] =
                (micro_batches as f64 * passes + cost.step) / split.replicas as f64;
        }
        let movable: Vec<usize> =
            (0..work.len()).filter(|&layer| model.layers[layer].group.is_some()).collect();
        let plans = (EFFORT / (wiring.nodes.len() * micro_batches).max(1)).max(20);
        Ok(Self {
            model,
            split,
            workloads,
            budgets,
            goal,
            devices: match goal {
                Goal::Speed => split.devices_per_replica(),
                Goal::Fit => split.placement.device_count(),
            },
            work: movable.iter().map(|&layer| work[layer]).collect(),
            movable,
            tried: HashMap::new(),
            checks_left: plans * CHECKS_FOR_A_PLAN,
        })
    }

    /// Returns the placements that fit, the best first. `folding` maps the split's own to the devices.
    fn run(mut self, folding: &[usize]) -> Result<Vec<Placement>> {
        let own =
            self.movable.iter().map(|&layer| folding[self.split.placement.of(LayerId(layer))]);
        let own: Assignment = own.collect();
        let all_on = |device| (self.budgets)(&self.placement(&vec![device; own.len()]));
        // Only copies of tied weights change what all devices have left together.
        let is_spent = |budgets: Vec<i64>| budgets.into_iter().map(i128::from).sum::<i128>() < 0;
        if self.goal == Goal::Fit
            && is_spent(all_on(0))
            && is_spent((self.budgets)(&self.placement(&own)))
        {
            return Ok(Vec::new());
        }
        let are_alike = || (1..self.devices).all(|device| all_on(device)[device] == all_on(0)[0]);
        let all = match all_assignments(own.len(), self.devices, true) {
            Some(_) if !are_alike() => all_assignments(own.len(), self.devices, false),
            all => all,
        };
        match all {
            Some(all) => self.exhaust(all)?,
            None => self.climb(own)?,
        }
        let mut fitting: Vec<_> =
            self.tried.iter().filter(|(_, rank)| rank.missing_bytes == 0).collect();
        fitting.sort_by_key(|&(assignment, rank)| (rank, assignment));
        Ok(fitting.into_iter().map(|(assignment, _)| self.placement(assignment)).collect())
    }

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

    fn climb(&mut self, own: Assignment) -> Result<()> {
        let mut starts = Vec::new();
        for start in self.starts()?.into_iter().chain([own]) {
            starts.push((self.rank(&start)?, start));
        }
        if starts.iter().any(|(rank, _)| rank.missing_bytes > 0) {
            let filled = self.filled_chain()?;
            starts.push((self.rank(&filled)?, filled));
        }
        starts.sort();
        for (mut rank, mut current) in starts {
            'improve: loop {
                let mut neighbours = self.neighbours(&current);
                neighbours.sort_by_cached_key(|neighbour| self.least_nanoseconds(neighbour));
                for neighbour in neighbours {
                    if self.checks_left == 0 {
                        return Ok(());
                    }
                    if self.may_beat(&neighbour, Some(rank)) && self.rank(&neighbour)? < rank {
                        (rank, current) = (self.rank(&neighbour)?, neighbour);
                        continue 'improve;
                    }
                }
                break;
            }
            if self.goal == Goal::Fit && rank.missing_bytes == 0 {
                break;
            }
        }
        Ok(())
    }

    fn starts(&self) -> Result<Vec<Assignment>> {
        let (model, costs, devices) = (self.model, &self.split.costs, self.devices);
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
            self.movable.iter().map(|&layer| spread[layer].min(devices - 1)).collect(),
        ])
    }

    /// Gives each device in turn as many of the next layers as it holds. No timing has a part in that.
    fn filled_chain(&self) -> Result<Assignment> {
        let (mut chain, mut next) = (vec![self.devices - 1; self.movable.len()], 0);
        for device in 0..self.devices - 1 {
            let (mut fitting, mut too_many) = (next, chain.len() + 1);
            while fitting + 1 < too_many {
                let (middle, mut tried) = ((fitting + too_many) / 2, chain.clone());
                tried[next..middle].fill(device);
                let (split, budgets) = self.split_of(&tried);
                match self.missing_bytes(&split, &budgets)?[device] {
                    0 => fitting = middle,
                    _ => too_many = middle,
                }
            }
            chain[next..fitting].fill(device);
            next = fitting;
        }
        Ok(chain)
    }

    /// Returns the assignments that have one layer moved, or two swapped.
    fn neighbours(&self, current: &Assignment) -> Vec<Assignment> {
        let mut neighbours = Vec::new();
        for layer in 0..current.len() {
            for device in (0..self.devices).filter(|&device| device != current[layer]) {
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
        let mut busy = vec![0.0; self.devices];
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
        Placement::of_layers(self.model, of_layer, self.devices)
    }

    /// Returns the assignment's split, and its budgets with their signs.
    fn split_of(&self, assignment: &Assignment) -> (Split, Vec<i64>) {
        let placement = self.placement(assignment);
        let signed = (self.budgets)(&placement);
        let budgets = Some(signed.iter().map(|&budget| budget.max(0) as u64).collect());
        (Split { placement, budgets, ..self.split.clone() }, signed)
    }

    /// Returns what each device lacks for the leanest plans of all workloads.
    fn missing_bytes(&self, split: &Split, budgets: &[i64]) -> Result<Vec<u64>> {
        let mut missing = vec![0; self.devices];
        for &(graph, micro_batches, rows) in self.workloads {
            let least = split.least_budgets(self.model, graph, micro_batches, rows)?;
            for ((missing, least), budget) in missing.iter_mut().zip(least).zip(budgets) {
                *missing = (least as i64).saturating_sub(*budget).max(*missing as i64) as u64;
            }
        }
        Ok(missing)
    }

    fn rank(&mut self, assignment: &Assignment) -> Result<Rank> {
        if let Some(&rank) = self.tried.get(assignment) {
            return Ok(rank);
        }
        let (split, budgets) = self.split_of(assignment);
        let missing_bytes = self.missing_bytes(&split, &budgets)?.into_iter().sum();
        let (nanoseconds, checks) = if self.goal == Goal::Speed && missing_bytes == 0 {
            let (graph, micro_batches, rows) = self.workloads[0];
            let plan = Plan::new(self.model, &split, graph, micro_batches, rows)?;
            (plan.simulation.length, CHECKS_FOR_A_PLAN)
        } else {
            (self.least_nanoseconds(assignment), 1)
        };
        self.checks_left = self.checks_left.saturating_sub(checks);
        let crossings = assignment.windows(2).filter(|pair| pair[0] != pair[1]).count();
        let rank = Rank { missing_bytes, nanoseconds, crossings };
        self.tried.insert(assignment.clone(), rank);
        Ok(rank)
    }
}

/// Returns every way to share out the layers, or `None` if there are too many. Devices that `are_alike`
/// are numbered in order of first use.
fn all_assignments(layers: usize, devices: usize, are_alike: bool) -> Option<Vec<Assignment>> {
    let mut all = vec![Vec::new()];
    for _ in 0..layers {
        let extend = |start: &Assignment| {
            let used = start.iter().max().map_or(0, |highest| highest + 1);
            (0..if are_alike { devices.min(used + 1) } else { devices })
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
