//! The list scheduler: plays an update in simulated time, and gives each idle device the most
//! urgent task that is ready and that the policy and the memory allow.
//!
//! It plays one replica, whose turns it numbers as if they were all the micro-batches.
//!
//! Every stage takes each phase in micro-batch order. No limit ever holds back a device's oldest
//! micro-batch, so the play always ends; whether it stayed within budget is the simulator's to say.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::action::{Action, Pass, Retain};
use super::costs::{Costs, Nanoseconds};
use super::policy::Policy;
use super::retention::Retention;
use super::stages::{Neighbour, Stage};
use super::task::{Phase, Task};

/// This is an action of a physical device, with its simulated times.
pub struct Timed {
    pub device: usize,
    pub action: Action,
    pub start: Nanoseconds,
    /// The action's results may be sent at this time.
    pub end: Nanoseconds,
}

pub struct Order {
    /// The actions are in the order their tasks were started, so each follows all that it depends on.
    pub actions: Vec<Timed>,
    /// This is, per logical device, the most bytes that its stages held between tasks.
    pub most_held: Vec<u64>,
}

/// Puts the stages' actions in order. `room` is what each logical device may hold between tasks.
pub fn order(
    costs: &Costs,
    stages: &[Stage],
    retention: &Retention,
    policy: Policy,
    room: &[u64],
) -> Order {
    let layout = costs.layout;
    let mut on_device = vec![Vec::new(); layout.physical_count];
    for (index, stage) in stages.iter().enumerate() {
        on_device[stage.physical].push(index);
    }
    let state = |_| State { held: vec![0; layout.turns()], ..State::default() };
    let mut play = Play {
        costs,
        stages,
        retention,
        policy,
        room,
        on_device,
        deepest: stages.iter().map(|stage| stage.depth).max().unwrap_or(1),
        states: stages.iter().map(state).collect(),
        held: vec![0; layout.logical_count],
        order: Order { actions: Vec::new(), most_held: vec![0; layout.logical_count] },
    };
    let mut free_at = vec![0; layout.physical_count];
    let mut wake_ups: BinaryHeap<_> = (0..layout.physical_count).map(|d| Reverse((0, d))).collect();
    while let Some(Reverse((now, device))) = wake_ups.pop() {
        if free_at[device] > now {
            continue;
        }
        let Some(task) = play.most_urgent(device, now) else { continue };
        let end = play.start(task, now);
        free_at[device] = end;
        wake_ups.push(Reverse((end, device)));
        let stage = &stages[task.stage];
        for neighbour in stage.producers.iter().chain(&stage.consumers) {
            wake_ups.push(Reverse((end + neighbour.delay, stages[neighbour.stage].physical)));
        }
    }
    play.order
}

/// This says how far one stage has come. The lists hold end times, one for each task started.
#[derive(Default)]
struct State {
    forwards: Vec<Nanoseconds>,
    replays: Vec<Nanoseconds>,
    backwards: Vec<Nanoseconds>,
    weights: usize,
    /// This says whether the next backward pass's activations have been recomputed.
    recomputed: bool,
    /// The stage holds this many bytes for each micro-batch.
    held: Vec<u64>,
}

struct Play<'a> {
    costs: &'a Costs<'a>,
    stages: &'a [Stage],
    retention: &'a Retention,
    policy: Policy,
    room: &'a [u64],
    on_device: Vec<Vec<usize>>,
    deepest: usize,
    states: Vec<State>,
    held: Vec<u64>,
    order: Order,
}

impl Play<'_> {
    fn most_urgent(&self, device: usize, now: Nanoseconds) -> Option<Task> {
        let micro_batches = self.costs.layout.turns();
        let here = &self.on_device[device];
        let forwards_done = here.iter().all(|&stage| {
            self.stages[stage].barrier || self.states[stage].forwards.len() == micro_batches
        });
        let candidates = here.iter().flat_map(|&stage| {
            if self.stages[stage].barrier {
                return [self.loss(stage, now), None, None, None];
            }
            let pass = if forwards_done { Pass::Replay } else { Pass::First };
            let may_turn_back = forwards_done || !self.all_in_flight();
            [
                self.forward(stage, pass, now),
                self.backward(stage, now).filter(|_| may_turn_back),
                self.weights(stage),
                self.early_recompute(stage).filter(|_| may_turn_back),
            ]
        });
        candidates.flatten().min_by_key(|task| {
            let rank = match task.phase {
                Phase::Loss => 0,
                Phase::Forward(_) if self.policy.prefers_forward => 1,
                Phase::Backward { .. } => 2,
                Phase::Forward(_) => 3,
                Phase::Recompute => 4,
                Phase::Weights => 5,
            };
            (rank, task.micro_batch, Reverse(self.stages[task.stage].depth))
        })
    }

    fn all_in_flight(&self) -> bool {
        self.policy.holds_all(self.costs.layout)
    }

    fn loss(&self, stage: usize, now: Nanoseconds) -> Option<Task> {
        let last = self.costs.layout.turns() - 1;
        let ready = self.states[stage].backwards.is_empty()
            && self.stages[stage]
                .producers
                .iter()
                .all(|from| arrived(self.states[from.stage].forwards.get(last), from, now));
        ready.then_some(Task { stage, micro_batch: 0, phase: Phase::Loss })
    }

    fn forward(&self, index: usize, pass: Pass, now: Nanoseconds) -> Option<Task> {
        let (stage, state) = (&self.stages[index], &self.states[index]);
        let first = if pass == Pass::First { 0 } else { self.retention.replay_from };
        let takes_part = |stage: &Stage| !stage.barrier && (pass == Pass::First || stage.replays);
        let ends = |stage: usize| match pass {
            Pass::First => &self.states[stage].forwards,
            Pass::Replay => &self.states[stage].replays,
        };
        let position = ends(index).len();
        let task =
            Task { stage: index, micro_batch: first + position, phase: Phase::Forward(pass) };
        let fed = |from: &Neighbour| {
            !takes_part(&self.stages[from.stage])
                || arrived(ends(from.stage).get(position), from, now)
        };
        if !takes_part(stage)
            || task.micro_batch == self.costs.layout.turns()
            || !stage.producers.iter().all(fed)
        {
            return None;
        }
        let allowed = if !stage.backward || (pass == Pass::First && self.is_replayed(task)) {
            // Nothing will come back to slow this stage down, so it must not flood its consumers.
            stage.consumers.iter().all(|to| {
                !takes_part(&self.stages[to.stage])
                    || position <= ends(to.stage).len() + stage.depth
            })
        } else if pass == Pass::First && self.all_in_flight() {
            true
        } else {
            let within_lead = self.policy.lead.is_none_or(|lead| {
                task.micro_batch < state.backwards.len() + lead * stage.depth
                    && task.micro_batch < state.weights + lead * self.deepest
            });
            within_lead && self.has_room(task)
        };
        allowed.then_some(task)
    }

    /// Returns the micro-batch that is next to run backward here, once it has run forward.
    fn awaiting_backward(&self, stage: usize) -> Option<usize> {
        let state = &self.states[stage];
        let activated = state.forwards.len().min(self.retention.replay_from) + state.replays.len();
        (self.stages[stage].backward && state.backwards.len() < activated)
            .then_some(state.backwards.len())
    }

    fn backward(&self, stage: usize, now: Nanoseconds) -> Option<Task> {
        let micro_batch = self.awaiting_backward(stage)?;
        let fed = |to: &Neighbour| {
            !self.stages[to.stage].backward
                || arrived(self.states[to.stage].backwards.get(micro_batch), to, now)
        };
        if !self.stages[stage].consumers.iter().all(fed) {
            return None;
        }
        let State { recomputed, weights, .. } = self.states[stage];
        let task = |with_weights| Task {
            stage,
            micro_batch,
            phase: Phase::Backward { recomputed, with_weights },
        };
        let may_defer = self.policy.defers_weights
            && micro_batch < weights + self.policy.lead.unwrap_or(1) * self.deepest
            && self.fits(task(false), 0);
        if may_defer { Some(task(false)) } else { (weights == micro_batch).then(|| task(true)) }
    }

    fn weights(&self, stage: usize) -> Option<Task> {
        let state = &self.states[stage];
        let task = Task { stage, micro_batch: state.weights, phase: Phase::Weights };
        (state.weights < state.backwards.len()).then_some(task)
    }

    fn early_recompute(&self, stage: usize) -> Option<Task> {
        let micro_batch = self.awaiting_backward(stage)?;
        let task = Task { stage, micro_batch, phase: Phase::Recompute };
        let recomputes = |&node: &usize| self.retention.recomputes(node, micro_batch);
        let wanted = self.policy.recomputes_early
            && !self.states[stage].recomputed
            && self.stages[stage].nodes.iter().any(recomputes);
        (wanted && self.fits(task, self.oldest(task).1)).then_some(task)
    }

    fn is_replayed(&self, task: Task) -> bool {
        task.micro_batch >= self.retention.replay_from
    }

    fn has_room(&self, task: Task) -> bool {
        let (oldest, reserved) = self.oldest(task);
        task.micro_batch == oldest || self.fits(task, reserved)
    }

    /// Returns the oldest micro-batch that is not finished on the task's logical device, and the bytes
    /// that must stay free for its forward passes in that device's other stages.
    fn oldest(&self, task: Task) -> (usize, u64) {
        let Stage { logical, physical, .. } = self.stages[task.stage];
        let sharing = self.on_device[physical].iter().copied().filter(|&other| {
            let other = &self.stages[other];
            other.logical == logical && other.backward && !other.barrier
        });
        let oldest = sharing.clone().map(|other| self.states[other].weights).min().unwrap_or(0);
        let (pass, micro_batch) = match self.is_replayed(task) {
            true => (Pass::Replay, oldest.max(self.retention.replay_from)),
            false => (Pass::First, oldest),
        };
        let still_to_run = |&other: &usize| match pass {
            Pass::First => self.states[other].forwards.len() <= micro_batch,
            Pass::Replay => {
                self.retention.replay_from + self.states[other].replays.len() <= micro_batch
            }
        };
        let others = sharing.filter(|&other| other != task.stage).filter(still_to_run);
        let forward = |stage| Task { stage, micro_batch, phase: Phase::Forward(pass) };
        (oldest, others.map(|stage| self.held_after(forward(stage))).sum())
    }

    fn fits(&self, task: Task, reserved: u64) -> bool {
        let logical = self.stages[task.stage].logical;
        let (before, after) =
            (self.states[task.stage].held[task.micro_batch], self.held_after(task));
        after <= before || self.held[logical] + after - before + reserved <= self.room[logical]
    }

    /// Returns what the task's stage holds for its micro-batch once it has run.
    fn held_after(&self, task: Task) -> u64 {
        let (costs, layout) = (self.costs, self.costs.layout);
        let held = |node: usize| match task.phase {
            Phase::Forward(pass) => costs
                .retained_bytes(node, self.retention.retain(layout, node, task.micro_batch, pass)),
            Phase::Recompute => costs.retained_bytes(node, Retain::Activations),
            Phase::Backward { with_weights: false, .. } => costs.of_node[node].deferred_bytes,
            Phase::Backward { .. } | Phase::Weights | Phase::Loss => 0,
        };
        let nodes = self.stages[task.stage].nodes.iter().copied();
        nodes.filter(|&node| layout.nodes[node].backward).map(held).sum()
    }

    /// Records the task as started, and returns when it ends.
    fn start(&mut self, task: Task, now: Nanoseconds) -> Nanoseconds {
        let (stage, layout) = (&self.stages[task.stage], self.costs.layout);
        let (first, mut end) = (self.order.actions.len(), now);
        for action in task.actions(layout, stage, self.retention) {
            let start = end;
            end += self.costs.duration(stage.physical, action);
            self.order.actions.push(Timed { device: stage.physical, action, start, end });
        }
        if matches!(task.phase, Phase::Backward { .. }) && !self.policy.defers_weights {
            // GPipe and 1F1B know one undivided backward pass, whose results leave when it ends.
            self.order.actions[first..].iter_mut().for_each(|timed| timed.end = end);
        }
        let after = self.held_after(task);
        let state = &mut self.states[task.stage];
        let before = std::mem::replace(&mut state.held[task.micro_batch], after);
        let (held, most) =
            (&mut self.held[stage.logical], &mut self.order.most_held[stage.logical]);
        *held = *held + after - before;
        *most = (*most).max(*held);
        match task.phase {
            Phase::Forward(Pass::First) => state.forwards.push(end),
            Phase::Forward(Pass::Replay) => state.replays.push(end),
            Phase::Loss => state.backwards = vec![end; layout.turns()],
            Phase::Recompute => state.recomputed = true,
            Phase::Backward { with_weights, .. } => {
                state.backwards.push(end);
                state.weights += usize::from(with_weights);
                state.recomputed = false;
            }
            Phase::Weights => state.weights += 1,
        }
        end
    }
}

fn arrived(sent: Option<&Nanoseconds>, link: &Neighbour, now: Nanoseconds) -> bool {
    sent.is_some_and(|sent| sent + link.delay <= now)
}
