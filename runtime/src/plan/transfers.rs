//! Turns one replica's timed actions into one list for each device of every replica, with sends
//! and receives added.

use super::action::Action;
use super::costs::Nanoseconds;
use super::layout::Layout;
use super::order::Timed;

/// Returns each device's list. The lists are views of one sequence in which each send is directly
/// followed by its receive. So both ends of a link see one order, and no transfer needs a buffer to go
/// through.
pub fn with_transfers(layout: &Layout, timed: Vec<Timed>) -> Vec<Vec<Action>> {
    let ending: &[Action] = match layout.graph.loss {
        Some(_) => &[Action::Reduce, Action::Verdict, Action::Step, Action::Refresh],
        None => &[Action::Verdict],
    };
    let last = Nanoseconds::MAX;
    let ending = ending.iter().flat_map(|&action| {
        let at_last = move |device| Timed { device, action, start: last, end: last };
        (0..layout.physical_count).map(at_last)
    });
    let mut sequence = Vec::with_capacity(2 * layout.replicas * timed.len());
    for Timed { device, action, start, end } in timed.into_iter().chain(ending) {
        for replica in 0..layout.replicas {
            let Some(action) = in_replica(layout, action, replica) else { continue };
            let device = replica * layout.physical_count + device;
            sequence.push((start, device, action));
            for message in layout.yields(device, action) {
                let to = layout.destination(message);
                if to != device {
                    sequence.push((end, device, Action::Send { message, to }));
                }
            }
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
