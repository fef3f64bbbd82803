//! Finds the fastest schedule that fits the budgets, among those that a split allows.

use super::Recompute;
use super::action::Action;
use super::costs::Costs;
use super::order::order;
use super::policy::{Policy, Schedule};
use super::retention::{Retention, Strategy};
use super::simulate::{Simulation, simulate};
use super::stages::{Stage, stages};
use super::transfers::with_transfers;
use crate::{Error, Result};

/// How often one policy is tried again with less room before it counts as not fitting.
const ATTEMPTS: usize = 8;

pub struct Candidate {
    pub lists: Vec<Vec<Action>>,
    pub simulation: Simulation,
}

/// A pure function of its arguments. `budgets` has one entry per logical device.
pub fn search(
    costs: &Costs,
    budgets: &[u64],
    schedule: Schedule,
    recompute: Recompute,
) -> Result<Candidate> {
    let search = Search { costs, stages: stages(costs), budgets };
    let mut candidates = Vec::new();
    for policy in schedule.policies() {
        for (position, &strategy) in search.strategies(recompute).iter().enumerate() {
            let unlimited = vec![u64::MAX; budgets.len()];
            let (free, most_held) = search.attempt(policy, strategy, &unlimited)?;
            // The first strategy does the least work: if it fits unhindered, no other is faster.
            let settled = position == 0 && search.shortfall(&free).1 == 0;
            candidates.push(search.squeeze(policy, strategy, free, most_held)?);
            candidates.sort_by_key(|one| {
                let work: u64 = one.simulation.busy.iter().sum();
                (search.shortfall(one).1, one.simulation.length, work)
            });
            candidates.truncate(1);
            if settled {
                break;
            }
        }
    }
    let best = candidates.remove(0);
    match search.shortfall(&best) {
        (_, 0) => Ok(best),
        (device, _) => {
            let needed = best.simulation.peak_bytes[device];
            Err(Error::DoesNotFit { device, needed, budget: budgets[device] })
        }
    }
}

struct Search<'a> {
    costs: &'a Costs<'a>,
    stages: Vec<Stage>,
    budgets: &'a [u64],
}

impl Search<'_> {
    fn strategies(&self, recompute: Recompute) -> &'static [Strategy] {
        use Strategy::*;
        let graph = &self.costs.layout.graph;
        match (recompute, graph.barrier()) {
            _ if graph.loss.is_none() => &[KeepAll],
            (Recompute::Never, _) => &[KeepAll],
            (Recompute::Auto, None) => &[KeepAll, RecomputeAsNeeded, RecomputeAll],
            (Recompute::Auto, Some(_)) => {
                &[KeepAll, RecomputeAsNeeded, RecomputeAll, ReplayAsNeeded]
            }
            (Recompute::Always | Recompute::Replay, None) => &[RecomputeAll],
            (Recompute::Always, Some(_)) => &[RecomputeAll, ReplayAll],
            (Recompute::Replay, Some(_)) => &[ReplayAll],
        }
    }

    /// The scheduler counts only what stages hold between tasks, and the simulator adds scratch and
    /// messages. So each device's room is lowered by what it overshot, until the plan fits.
    fn squeeze(
        &self,
        policy: Policy,
        strategy: Strategy,
        mut candidate: Candidate,
        mut most_held: Vec<u64>,
    ) -> Result<Candidate> {
        let mut room = vec![u64::MAX; self.budgets.len()];
        for attempt in 1..=ATTEMPTS {
            if self.shortfall(&candidate).1 == 0 {
                break;
            }
            let previous_room = room.clone();
            for (device, room) in room.iter_mut().enumerate() {
                let excess =
                    candidate.simulation.peak_bytes[device].saturating_sub(self.budgets[device]);
                if excess > 0 {
                    let lowered =
                        most_held[device].saturating_sub(excess).min(room.saturating_sub(1));
                    *room = if attempt == ATTEMPTS { 0 } else { lowered };
                }
            }
            if room == previous_room {
                break;
            }
            (candidate, most_held) = self.attempt(policy, strategy, &room)?;
        }
        Ok(candidate)
    }

    fn attempt(
        &self,
        policy: Policy,
        strategy: Strategy,
        room: &[u64],
    ) -> Result<(Candidate, Vec<u64>)> {
        let Self { costs, stages, .. } = self;
        let all_in_flight = policy.holds_all(costs.layout);
        let retention = Retention::choose(strategy, costs, stages, room, all_in_flight);
        let order = order(costs, stages, &retention, policy, room);
        let lists = with_transfers(costs.layout, order.actions);
        let simulation = simulate(costs, &lists)?;
        Ok((Candidate { lists, simulation }, order.most_held))
    }

    /// The logical device that is furthest over its budget, and by how many bytes.
    fn shortfall(&self, candidate: &Candidate) -> (usize, u64) {
        let peaks = candidate.simulation.peak_bytes.iter().zip(self.budgets);
        let excesses = peaks.map(|(peak, &budget)| peak.saturating_sub(budget)).enumerate();
        excesses.max_by_key(|&(_, excess)| excess).unwrap_or((0, 0))
    }
}
