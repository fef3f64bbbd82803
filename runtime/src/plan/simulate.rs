//! Runs a schedule without tensors, to check it and to find its time and memory.
//!
//! The check is stricter than any transport: a send and its receive must meet, with no buffer
//! between them, and so must all replicas at a collective. The clocks are not, since real transfers
//! overlap with computing.

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::action::{Action, Collective, Message, Retain};
use super::costs::{Costs, Nanoseconds};
use super::layout::{Place, Route};
use crate::{Error, Result};

#[derive(Debug, Clone, Default)]
pub struct Simulation {
    pub length: Nanoseconds,
    /// This is the time that each device of every replica spends computing.
    pub busy: Vec<Nanoseconds>,
    /// This is the peak of temporary bytes per logical device, in the replica that takes the most.
    pub peak_bytes: Vec<u64>,
    /// These are, per device, the start and end of each of its actions that computes.
    pub times: Vec<Vec<(Nanoseconds, Nanoseconds)>>,
}

/// Simulates the lists. It fails if they would get stuck, or would leave any work undone or any message
/// unread.
pub fn simulate(costs: &Costs, lists: &[Vec<Action>]) -> Result<Simulation> {
    let layout = costs.layout;
    let mut walk = Walk {
        costs,
        lists,
        next: vec![0; lists.len()],
        clocks: vec![0; lists.len()],
        links_free_at: vec![0; lists.len()],
        mailboxes: vec![FxHashMap::default(); lists.len()],
        runnable: (0..lists.len()).rev().collect(),
        is_waiting: vec![false; lists.len()],
        at_verdict: 0,
        at_collective: vec![0; layout.physical_count],
        holdings: vec![vec![None; layout.micro_batches]; layout.nodes.len()],
        finished: vec![vec![0; layout.replicas]; layout.nodes.len()],
        bytes: vec![vec![0; layout.logical_count]; layout.replicas],
        result: Simulation {
            length: 0,
            busy: vec![0; lists.len()],
            peak_bytes: vec![0; layout.logical_count],
            times: vec![Vec::new(); lists.len()],
        },
    };
    while let Some(device) = walk.runnable.pop() {
        while walk.advance(device)? {}
    }
    if let Some((device, action)) = (0..lists.len()).find_map(|d| Some((d, walk.current(d)?))) {
        return Err(refusal(format!("device {device} would wait for ever at {action:?}")));
    }
    let unfinished = |node: usize| {
        let expected = layout.graph.is_loss(node) || layout.nodes[node].backward;
        expected && walk.finished[node].iter().sum::<usize>() != layout.micro_batches
    };
    if (0..layout.nodes.len()).any(unfinished)
        || walk.holdings.iter().flatten().any(Option::is_some)
        || walk.mailboxes.iter().any(|mailbox| !mailbox.is_empty())
    {
        return Err(refusal("it would leave work undone".to_owned()));
    }
    walk.result.length = walk.clocks.into_iter().max().unwrap_or(0);
    Ok(walk.result)
}

fn refusal(reason: String) -> Error {
    Error::Invalid(format!("the schedule is refused: {reason}"))
}

/// This is what a node has for a micro-batch between two of its actions.
#[derive(Clone, Copy, PartialEq)]
enum Holding {
    Retained(Retain),
    WeightWork,
}

/// A charge says who is charged, and how many bytes.
type Charge = Option<(Place, u64)>;

#[derive(Clone, Copy)]
struct Delivery {
    at: Nanoseconds,
    charge: Charge,
}

struct Walk<'a> {
    costs: &'a Costs<'a>,
    lists: &'a [Vec<Action>],
    next: Vec<usize>,
    clocks: Vec<Nanoseconds>,
    /// A device sends its buckets one after another. They are far larger than other messages.
    links_free_at: Vec<Nanoseconds>,
    mailboxes: Vec<FxHashMap<Message, Delivery>>,
    /// These devices may be able to go on.
    runnable: Vec<usize>,
    /// This says, per device, whether it is counted as waiting at the verdict or at a collective.
    is_waiting: Vec<bool>,
    at_verdict: usize,
    /// This counts, per physical device, the replicas that wait at a collective.
    at_collective: Vec<usize>,
    /// There is one holding per node and micro-batch.
    holdings: Vec<Vec<Option<Holding>>>,
    /// This counts, per node and replica, the micro-batches for which its last action has run.
    finished: Vec<Vec<usize>>,
    /// These are the bytes held now, per replica and logical device.
    bytes: Vec<Vec<u64>>,
    result: Simulation,
}

impl Walk<'_> {
    fn current(&self, device: usize) -> Option<Action> {
        self.lists[device].get(self.next[device]).copied()
    }

    /// Runs the device's next action if it can, and says whether it did.
    fn advance(&mut self, device: usize) -> Result<bool> {
        match self.current(device) {
            None => return Ok(false),
            Some(Action::Send { message, to }) => return self.transfer(message, device, to, to),
            Some(Action::Receive { message, from }) => {
                return self.transfer(message, from, device, from);
            }
            Some(Action::Verdict | Action::Start(_)) if self.is_waiting[device] => {
                return Ok(false);
            }
            Some(Action::Verdict) => return Ok(self.verdict(device)),
            Some(Action::Start(collective)) => return self.collective(device, collective),
            Some(action) => self.compute(device, action)?,
        }
        self.next[device] += 1;
        Ok(true)
    }

    /// Lets all devices go on if this one is the last to vote.
    fn verdict(&mut self, device: usize) -> bool {
        (self.is_waiting[device], self.at_verdict) = (true, self.at_verdict + 1);
        if self.at_verdict < self.lists.len() {
            return false;
        }
        let delay = if self.lists.len() > 1 { self.costs.latency() } else { 0 };
        let latest = self.clocks.iter().copied().max().unwrap_or(0);
        self.clocks.fill(latest + delay);
        self.at_verdict = 0;
        (0..self.lists.len()).for_each(|device| self.go_on(device));
        true
    }

    /// Runs the collective if this device's replica is the last to come to it. It is one all-to-all,
    /// which starts when every link is free, and takes a latency and each device's time to send.
    fn collective(&mut self, device: usize, collective: Collective) -> Result<bool> {
        let (costs, layout) = (self.costs, self.costs.layout);
        let (action, physical) = (Action::Start(collective), device % layout.physical_count);
        self.is_waiting[device] = true;
        self.at_collective[physical] += 1;
        let members = (physical..self.lists.len()).step_by(layout.physical_count);
        if self.at_collective[physical] < layout.replicas
            || members.clone().any(|member| self.current(member) != Some(action))
        {
            return Ok(false);
        }
        self.at_collective[physical] = 0;
        members.clone().try_for_each(|member| self.compute(member, action))?;
        let ready = |member: usize| self.clocks[member].max(self.links_free_at[member]);
        let (start, done) = (members.clone().map(ready).max(), Message::Done(collective));
        let end =
            start.unwrap_or(0) + costs.latency() + costs.sending_time(costs.message_bytes(done));
        for member in members {
            self.links_free_at[member] = end;
            self.deliver(member, done, end);
            self.go_on(member);
        }
        Ok(true)
    }

    fn go_on(&mut self, device: usize) {
        self.is_waiting[device] = false;
        self.next[device] += 1;
        self.runnable.push(device);
    }

    /// Makes the transfer if both ends have come to it, and lets the `other` end go on.
    fn transfer(&mut self, message: Message, from: usize, to: usize, other: usize) -> Result<bool> {
        let send = Action::Send { message, to };
        if (self.current(from), self.current(to))
            != (Some(send), Some(Action::Receive { message, from }))
        {
            return Ok(false);
        }
        let sent = self.take(from, message, send)?;
        self.release(sent.charge);
        let duration = self.costs.sending_time(self.costs.message_bytes(message));
        let mut end = self.clocks[from] + duration;
        if sent.charge.is_none() {
            end = end.max(self.links_free_at[from] + duration);
            self.links_free_at[from] = end;
        }
        self.deliver(to, message, end + self.costs.latency());
        self.next[from] += 1;
        self.next[to] += 1;
        self.runnable.push(other);
        Ok(true)
    }

    fn compute(&mut self, device: usize, action: Action) -> Result<()> {
        let (costs, layout) = (self.costs, self.costs.layout);
        let mut inputs = SmallVec::<[Charge; 2]>::new();
        for message in layout.needs(device, action) {
            let delivery = self.take(device, message, action)?;
            self.clocks[device] = self.clocks[device].max(delivery.at);
            inputs.push(delivery.charge);
        }
        let (start, duration) = (self.clocks[device], costs.duration(device, action));
        self.clocks[device] += duration;
        self.result.busy[device] += duration;
        self.result.times[device].extend(action.computes().then_some((start, start + duration)));
        if let Some(node) = action.node() {
            let place = Place { logical: layout.nodes[node].logical, device };
            let working = Some((place, costs.working_bytes(node, action)));
            self.charge(working);
            self.release(working);
            inputs.into_iter().for_each(|charge| self.release(charge));
            self.update_holding(node, place, action)?;
        }
        for message in layout.yields(device, action) {
            self.deliver(device, message, self.clocks[device]);
        }
        Ok(())
    }

    fn update_holding(&mut self, node: usize, place: Place, action: Action) -> Result<()> {
        let layout = self.costs.layout;
        let Some((_, micro_batch)) = action.node_and_micro_batch() else {
            self.finished[node][0] = layout.micro_batches;
            return Ok(());
        };
        let retained = |retain| Some(Holding::Retained(retain));
        let (expected, after) = match action {
            Action::Forward { retain: Retain::Nothing, .. } => (None, None),
            Action::Forward { retain, .. } => (None, retained(retain)),
            Action::Recompute { .. } => (retained(Retain::Inputs), retained(Retain::Activations)),
            Action::InputBackward { .. } => {
                (retained(Retain::Activations), Some(Holding::WeightWork))
            }
            _ => (Some(Holding::WeightWork), None),
        };
        let before = std::mem::replace(&mut self.holdings[node][micro_batch], after);
        let last = matches!(action, Action::WeightBackward { .. }) || !layout.nodes[node].backward;
        // Gradients are added in micro-batch order, or the bits would depend on the schedule.
        let finished = &mut self.finished[node][place.device / layout.physical_count];
        let in_order =
            expected != Some(Holding::WeightWork) || *finished == micro_batch / layout.replicas;
        if before != expected || !in_order {
            return Err(refusal(format!("{action:?} comes out of turn")));
        }
        *finished += usize::from(last);
        let costs = self.costs;
        let charge = |holding| {
            let bytes = match holding {
                Holding::Retained(retain) => costs.retained_bytes(node, retain),
                Holding::WeightWork => costs.of_node[node].deferred_bytes,
            };
            (place, bytes)
        };
        self.release(before.map(charge));
        self.charge(after.map(charge));
        Ok(())
    }

    fn take(&mut self, device: usize, message: Message, action: Action) -> Result<Delivery> {
        let delivery = self.mailboxes[device].remove(&message);
        delivery.ok_or_else(|| refusal(format!("{action:?} comes before its input {message:?}")))
    }

    /// Puts a message into a device's mailbox. It is charged to its user if that is on this device,
    /// else to its maker.
    fn deliver(&mut self, device: usize, message: Message, at: Nanoseconds) {
        let (costs, layout) = (self.costs, self.costs.layout);
        let charge = layout.route(message).map(|Route { edge, maker, user }| {
            (if user.device == device { user } else { maker }, costs.edge_bytes(edge))
        });
        self.charge(charge);
        self.mailboxes[device].insert(message, Delivery { at, charge });
    }

    fn charge(&mut self, charge: Charge) {
        if let Some((place, bytes)) = charge {
            *self.held(place) += bytes;
            self.result.peak_bytes[place.logical] =
                self.result.peak_bytes[place.logical].max(*self.held(place));
        }
    }

    fn release(&mut self, charge: Charge) {
        if let Some((place, bytes)) = charge {
            *self.held(place) -= bytes;
        }
    }

    fn held(&mut self, place: Place) -> &mut u64 {
        &mut self.bytes[place.device / self.costs.layout.physical_count][place.logical]
    }
}
