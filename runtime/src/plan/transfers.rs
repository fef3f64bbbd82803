//! Turns timed actions into one list per physical device, with sends and receives added.

use super::action::Action;
use super::costs::Nanoseconds;
use super::layout::Layout;
use super::order::Timed;

/// The lists are views of one sequence in which each send is directly followed by its receive.
/// So both ends of a link see one order, and no transfer needs a buffer to go through.
pub fn with_transfers(layout: &Layout, timed: Vec<Timed>) -> Vec<Vec<Action>> {
    let ending: &[Action] = match layout.graph.loss {
        Some(_) => &[Action::Reduce, Action::Verdict, Action::Step, Action::Refresh],
        None => &[Action::Verdict],
    };
    let last = Nanoseconds::MAX;
    let ending = ending.iter().flat_map(|&action| {
        (0..layout.physical_count).map(move |device| Timed {
            device,
            action,
            start: last,
            end: last,
        })
    });
    let mut sequence = Vec::new();
    for Timed { device, action, start, end } in timed.into_iter().chain(ending) {
        sequence.push((start, device, action));
        for message in layout.yields(device, action) {
            let to = layout.destination(message);
            if to != device {
                sequence.push((end, device, Action::Send { message, to }));
            }
        }
    }
    // Stable, so that among equal times an action still follows what it depends on.
    sequence.sort_by_cached_key(|&(time, ..)| time);
    let mut lists = vec![Vec::new(); layout.physical_count];
    for (_, device, action) in sequence {
        lists[device].push(action);
        if let Action::Send { message, to } = action {
            lists[to].push(Action::Receive { message, from: device });
        }
    }
    lists
}
