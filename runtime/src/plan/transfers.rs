//! Turns one replica's timed actions into one list for each device of every replica, with sends,
//! receives and collectives added.

use super::action::{Action, Collective};
use super::costs::Nanoseconds;
use super::layout::Layout;
use super::order::Timed;

/// Returns each device's list. The lists are views of one sequence, in which each send is directly
/// followed by its receive, and a collective comes at one point for all replicas. So all ends see one
/// order, and no transfer needs a buffer to go through.
pub fn with_transfers(layout: &Layout, timed: Vec<Timed>) -> Vec<Vec<Action>> {
    let last = Nanoseconds::MAX;
    let ending = ending(layout).into_iter();
    let ending = ending.map(|(device, action)| Timed { device, action, start: last, end: last });
    let mut sequence = Vec::with_capacity(2 * layout.replicas * timed.len());
    for Timed { device, action, start, end } in timed.into_iter().chain(ending) {
        let copy = |replica: usize| replica * layout.physical_count + device;
        for replica in 0..layout.replicas {
            let Some(action) = in_replica(layout, action, replica) else { continue };
            sequence.push((start, copy(replica), action));
            for message in layout.yields(copy(replica), action) {
                let to = layout.destination(copy(replica), message);
                if to != copy(replica) {
                    sequence.push((end, copy(replica), Action::Send { message, to }));
                }
            }
        }
        if let Some(bucket) = completed_bucket(layout, action) {
            let action = Action::Start(Collective::ReduceScatter { bucket });
            sequence.extend((0..layout.replicas).map(|replica| (end, copy(replica), action)));
        }
    }
    // Among equal times an action still follows what it depends on.
    let mut order: Vec<_> = sequence.iter().map(|&(time, ..)| time).zip(0_usize..).collect();
    order.sort_by_key(|&(time, _)| time);
    let mut lists = vec![Vec::new(); layout.device_count()];
    for (_, device, action) in order.into_iter().map(|(_, index)| sequence[index]) {
        lists[device].push(action);
        if let Action::Send { message, to } = action {
            lists[to].push(Action::Receive { message, from: device });
        }
    }
    lists
}

/// Returns the bucket that replicas can exchange once this action of the last turn has run. A tied
/// bucket waits for the ending, so that no device stops for another's share while it has work.
fn completed_bucket(layout: &Layout, action: Action) -> Option<usize> {
    let node = match action {
        Action::WeightBackward { node, micro_batch } if micro_batch + 1 == layout.turns() => node,
        Action::Loss { node } => node,
        _ => return None,
    };
    layout.nodes[node].own_bucket.filter(|_| layout.replicas > 1)
}

/// Returns the actions that follow the passes, each with its physical device in a replica.
fn ending(layout: &Layout) -> Vec<(usize, Action)> {
    let on_all = |action| (0..layout.physical_count).map(move |device| (device, action));
    if layout.graph.loss.is_none() {
        return on_all(Action::Verdict).collect();
    }
    let exchanged = || layout.buckets.iter().filter(|_| layout.replicas > 1);
    let tied = exchanged().filter(|bucket| bucket.is_tied && bucket.has_gradients);
    let scatters = tied.map(|it| (it.owner, Collective::ReduceScatter { bucket: it.index }));
    let gathers = exchanged().map(|it| (it.owner, Collective::AllGather { bucket: it.index }));
    let start = |(device, collective)| (device, Action::Start(collective));
    scatters
        .map(start)
        .chain([Action::Reduce, Action::Verdict, Action::Step].into_iter().flat_map(on_all))
        .chain(gathers.map(start))
        .chain([Action::Publish, Action::Refresh].into_iter().flat_map(on_all))
        .collect()
}

/// Gives the action its micro-batch in that replica, since the scheduler numbers a replica's turns. It
/// returns `None` if the replica has no such action.
fn in_replica(layout: &Layout, mut action: Action, replica: usize) -> Option<Action> {
    match &mut action {
        Action::Forward { micro_batch, .. }
        | Action::Recompute { micro_batch, .. }
        | Action::InputBackward { micro_batch, .. }
        | Action::WeightBackward { micro_batch, .. } => {
            *micro_batch = *micro_batch * layout.replicas + replica;
            (*micro_batch < layout.micro_batches).then_some(action)
        }
        Action::Loss { .. } => (replica == 0).then_some(action),
        _ => Some(action),
    }
}
