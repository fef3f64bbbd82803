//! Finds the fastest schedule that fits the budgets, among those that a split allows.

use std::borrow::Cow;

use super::Recompute;
use super::action::{Action, Retain};
use super::costs::{Costs, Nanoseconds};
use super::layout::Layout;
use super::order::order;
use super::policy::{Policy, Schedule};
use super::retention::{Retention, Strategy};
use super::simulate::{Simulation, simulate};
use super::stages::{Stage, stages};
use super::transfers::with_transfers;
use crate::{Error, Result};

/// One policy is tried again with less room this often before it counts as not fitting.
const ATTEMPTS: usize = 8;

/// With more forward passes than this, an attempt takes a good part of a second. The search then
/// tries only the likeliest ways, and takes the first that fits.
const MOST_PASSES_TO_SEARCH: usize = 20_000;
const HASTY_ATTEMPTS: usize = 3;
/// Plans that differ in length by less than this share count as equally fast. Measured costs are no
/// better than that.
const RESOLUTION: f64 = 0.01;
/// A policy that fills idle time has to save this share of the time to take twice the memory.
const GAIN_FOR_TWICE_THE_MEMORY: f64 = 0.04;

#[derive(Clone)]
pub struct Candidate {
    pub lists: Vec<Vec<Action>>,
    pub simulation: Simulation,
    /// This is, per logical device, the most bytes that its stages held between tasks.
    most_held: Vec<u64>,
}

/// Returns the best candidate, as a pure function of the arguments. `budgets` has one entry per logical
/// device.
pub fn search(
    costs: &Costs,
    budgets: &[u64],
    schedule: Schedule,
    recompute: Recompute,
) -> Result<Candidate> {
    // A replica's collectives take as long to simulate as two micro-batches.
    let Layout { nodes, micro_batches, replicas, .. } = costs.layout;
    let hasty = nodes.len() * (micro_batches + 2 * (replicas - 1)) > MOST_PASSES_TO_SEARCH;
    let search = Search { costs, stages: stages(costs), budgets, hasty };
    let unlimited = vec![u64::MAX; budgets.len()];
    let mut best: Option<Candidate> = None;
    let fits =
        |best: &Option<Candidate>| best.as_ref().is_some_and(|best| search.shortfall(best).1 == 0);
    let (last, others) = search.strategies(recompute).split_last().expect("there is always one");
    // With time for them, those that cannot fit still tell how little a refusal may ask for.
    let others = others.iter().filter(|&&it| !hasty || search.may_fit(it));
    let strategies = &Vec::from_iter(others.chain([last]).copied())[..];
    for policy in if hasty { vec![schedule.likeliest_policy()] } else { schedule.policies() } {
        let first = search.attempt(policy, strategies[0], &unlimited)?;
        // The first strategy does the least work: if it fits unhindered, no other is faster.
        let tried = if search.shortfall(&first).1 == 0 { &strategies[..1] } else { strategies };
        for &strategy in tried {
            if hasty && fits(&best) {
                break;
            }
            let unhindered = match strategy.given_all_room() == strategies[0].given_all_room() {
                true => Cow::Borrowed(&first),
                false => Cow::Owned(search.attempt(policy, strategy, &unlimited)?),
            };
            // Less room never means less work.
            let least_length = unhindered.simulation.busy.iter().copied().max().unwrap_or(0);
            if best.as_ref().is_some_and(|best| search.rank(best) < (0, least_length, 0)) {
                continue;
            }
            let candidate = search.squeeze(policy, strategy, unhindered)?;
            if best.as_ref().is_none_or(|best| search.beats(policy, &candidate, best)) {
                best = Some(candidate.into_owned());
            }
        }
        if search.shortfall(&first).1 > 0 && !(hasty && fits(&best)) {
            let policy = if hasty { schedule.policies()[0] } else { policy };
            let lean = search.attempt(policy, *last, &vec![0; budgets.len()])?;
            best = best.into_iter().chain([lean]).min_by_key(|candidate| search.rank(candidate));
        }
    }
    let mut best = best.expect("every schedule has a policy");
    if search.shortfall(&best).1 > 0 {
        let lean = search.recomputing_all(schedule, recompute)?;
        best = lean.filter(|lean| search.rank(lean) < search.rank(&best)).unwrap_or(best);
    }
    match search.shortfall(&best) {
        (_, 0) => Ok(best),
        (device, _) => {
            let needed = best.simulation.peak_bytes[device];
            Err(Error::DoesNotFit { device, needed, budget: budgets[device] })
        }
    }
}

/// Returns the candidate that keeps nothing that it need not. The search finds a plan for any budgets
/// that hold this one.
pub fn leanest(costs: &Costs, schedule: Schedule, recompute: Recompute) -> Result<Candidate> {
    let no_room = vec![0; costs.layout.logical_count];
    let search = Search { costs, stages: stages(costs), budgets: &no_room, hasty: false };
    let strategy = *search.strategies(recompute).last().expect("there is always one");
    let last = search.attempt(schedule.policies()[0], strategy, &no_room)?;
    let within_it = Search { budgets: &last.simulation.peak_bytes, ..search };
    let bytes = |it: &Candidate| it.simulation.peak_bytes.iter().sum::<u64>();
    let other = within_it.recomputing_all(schedule, recompute)?;
    Ok(other.filter(|other| bytes(other) < bytes(&last)).unwrap_or(last))
}

struct Search<'a> {
    costs: &'a Costs<'a>,
    stages: Vec<Stage>,
    budgets: &'a [u64],
    hasty: bool,
}

impl Search<'_> {
    fn strategies(&self, recompute: Recompute) -> &'static [Strategy] {
        use Strategy::*;
        let graph = &self.costs.layout.graph;
        match (recompute, graph.barrier()) {
            _ if graph.loss.is_none() => &[KeepAll],
            (Recompute::Never, _) => &[KeepAll],
            (Recompute::Auto, None) if self.hasty => &[RecomputeAsNeeded, RecomputeAll],
            (Recompute::Auto, Some(_)) if self.hasty => &[RecomputeAsNeeded, ReplayAsNeeded],
            (Recompute::Auto, None) => {
                &[KeepAll, RecomputeAsNeeded, RecomputeWhereShort, RecomputeAll]
            }
            (Recompute::Auto, Some(_)) => &[
                KeepAll,
                RecomputeAsNeeded,
                RecomputeWhereShort,
                RecomputeAll,
                ReplayAsNeeded,
                ReplayAll,
            ],
            (Recompute::Always | Recompute::Replay, None) => &[RecomputeAll],
            (Recompute::Always, Some(_)) => &[RecomputeAll, ReplayAll],
            (Recompute::Replay, Some(_)) => &[ReplayAll],
        }
    }

    /// Returns the other lean plan for a whole-batch loss, if it may fit. A replay holds one micro-batch's
    /// activations in every layer, which is more than the layers' inputs of a few micro-batches.
    fn recomputing_all(
        &self,
        schedule: Schedule,
        recompute: Recompute,
    ) -> Result<Option<Candidate>> {
        let graph = &self.costs.layout.graph;
        let is_a_choice = graph.loss.is_some()
            && graph.barrier().is_some()
            && matches!(recompute, Recompute::Auto | Recompute::Always);
        let no_room = vec![0; self.budgets.len()];
        (is_a_choice && self.may_fit(Strategy::RecomputeAll))
            .then(|| self.attempt(schedule.policies()[0], Strategy::RecomputeAll, &no_room))
            .transpose()
    }

    /// Returns false if what the strategy must hold at a whole-batch loss is over a budget by itself.
    fn may_fit(&self, strategy: Strategy) -> bool {
        let layout = self.costs.layout;
        let retain = match strategy {
            _ if layout.graph.barrier().is_none() => return true,
            Strategy::ReplayAsNeeded | Strategy::ReplayAll => return true,
            Strategy::KeepAll => Retain::Activations,
            _ => Retain::Inputs,
        };
        let mut held = vec![0; self.budgets.len()];
        for (node, placed) in layout.nodes.iter().enumerate() {
            if placed.backward && layout.graph.barrier() != Some(node) {
                held[placed.logical] +=
                    layout.turns() as u64 * self.costs.retained_bytes(node, retain);
            }
        }
        held.iter().zip(self.budgets).all(|(held, budget)| held <= budget)
    }

    /// Fits a candidate to the budgets. The scheduler counts only what stages hold between tasks, and
    /// the simulator adds scratch and messages. So each device's room is lowered by what it overshot,
    /// until the plan fits.
    fn squeeze<'c>(
        &self,
        policy: Policy,
        strategy: Strategy,
        mut candidate: Cow<'c, Candidate>,
    ) -> Result<Cow<'c, Candidate>> {
        let mut room = vec![u64::MAX; self.budgets.len()];
        let mut stalled = false;
        let attempts = if self.hasty { HASTY_ATTEMPTS } else { ATTEMPTS };
        for attempt in 1..=attempts {
            let previous_room = room.clone();
            for (device, room) in room.iter_mut().enumerate() {
                let excess =
                    candidate.simulation.peak_bytes[device].saturating_sub(self.budgets[device]);
                if excess > 0 {
                    // With few attempts, a second correction takes twice what it must.
                    let cut = if self.hasty && attempt > 1 { 2 * excess } else { excess };
                    let lowered = candidate.most_held[device].saturating_sub(cut);
                    let last = stalled || attempt == attempts;
                    *room = if last { 0 } else { lowered.min(room.saturating_sub(1)) };
                }
            }
            if room == previous_room {
                break;
            }
            let next = self.attempt(policy, strategy, &room)?;
            // With the same figures, the next attempt would have only one byte less.
            stalled = next.most_held == candidate.most_held
                && next.simulation.peak_bytes == candidate.simulation.peak_bytes;
            candidate = Cow::Owned(next);
        }
        Ok(candidate)
    }

    fn attempt(&self, policy: Policy, strategy: Strategy, room: &[u64]) -> Result<Candidate> {
        let Self { costs, stages, .. } = self;
        let all_in_flight = policy.holds_all(costs.layout);
        let retention = Retention::choose(strategy, costs, stages, room, all_in_flight);
        let order = order(costs, stages, &retention, policy, room);
        let lists = with_transfers(costs.layout, order.actions);
        let simulation = simulate(costs, &lists)?;
        Ok(Candidate { lists, simulation, most_held: order.most_held })
    }

    /// Returns whether `one` is better than `other`. A policy that fills idle time does not get more
    /// memory for a small gain.
    fn beats(&self, policy: Policy, one: &Candidate, other: &Candidate) -> bool {
        let (rank, other_rank) = (self.rank(one), self.rank(other));
        let bytes = |it: &Candidate| it.simulation.peak_bytes.iter().sum::<u64>() as f64;
        let growth = bytes(one) / bytes(other).max(1.0) - 1.0;
        let least_gain = RESOLUTION.max(GAIN_FOR_TWICE_THE_MEMORY * growth.min(1.0));
        let marginal = other_rank.0 == 0
            && rank.2 >= other_rank.2
            && (rank.1.abs_diff(other_rank.1) as f64) < least_gain * rank.1 as f64;
        rank < other_rank && !(policy.recomputes_early && marginal && growth > 0.0)
    }

    /// Ranks a candidate by the bytes that it lacks, then by its length, then by its work. The lowest
    /// is the best.
    fn rank(&self, candidate: &Candidate) -> (u64, Nanoseconds, Nanoseconds) {
        let Simulation { length, busy, .. } = &candidate.simulation;
        (self.shortfall(candidate).1, *length, busy.iter().sum())
    }

    /// Returns the logical device that is furthest over its budget, and by how many bytes.
    fn shortfall(&self, candidate: &Candidate) -> (usize, u64) {
        let peaks = candidate.simulation.peak_bytes.iter().zip(self.budgets);
        let excesses = peaks.map(|(peak, &budget)| peak.saturating_sub(budget)).enumerate();
        excesses.max_by_key(|&(_, excess)| excess).unwrap_or((0, 0))
    }
}
