//! What the tests share. A `net` describes a model once, for the runtime and for the `reference`,
//! and a `rig` runs the one against the other. `nets` has small ready ones, and `draw` random ones.

pub mod draw;
mod net;
mod nets;
mod reference;
mod rehearsal;
mod rig;
mod warnings;
mod watchdog;

use std::collections::BTreeMap;

use baton_runtime::{Recompute, Schedule, Split};
pub use net::{Net, Node, Ops};
pub use nets::*;
pub use rehearsal::{as_on_a_gpu, rehearse};
pub use rig::{Rig, indexed};
use tch::Tensor;
pub use warnings::warnings_with;
pub use watchdog::Watchdog;

pub type Tensors = BTreeMap<String, Tensor>;

pub const SCHEDULES: [Schedule; 4] =
    [Schedule::Auto, Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::ZeroBubble];

/// Returns `value` after `change`, for the runtime's structs, which cannot be written as literals.
pub fn changed<T>(mut value: T, change: impl FnOnce(&mut T)) -> T {
    change(&mut value);
    value
}

/// Returns that many copies of the split, with no limits on memory.
pub fn replicated(split: &Split, replicas: usize) -> Split {
    changed(split.clone(), |split| {
        (split.devices, split.replicas, split.budgets) =
            (split.devices.repeat(replicas), replicas, None);
    })
}

/// Yields the split under every schedule, with activations kept, recomputed and replayed.
pub fn variants(split: &Split) -> impl Iterator<Item = Split> {
    let modes = [Recompute::Never, Recompute::Always, Recompute::Replay];
    let pairs = SCHEDULES.into_iter().flat_map(move |schedule| modes.map(|mode| (schedule, mode)));
    pairs.map(|pair| changed(split.clone(), |split| (split.schedule, split.recompute) = pair))
}

#[track_caller]
pub fn assert_near(what: &str, actual: &Tensor, expected: &Tensor, relative: f64) {
    assert_eq!(actual.size(), expected.size(), "{what}");
    let largest = |tensor: &Tensor| tensor.abs().max().double_value(&[]);
    let (error, size) = (largest(&(actual - expected)), largest(expected));
    assert!(error <= relative * size + 1e-6, "{what} is off by {error} in {size}");
}

#[track_caller]
pub fn assert_close(actual: &Tensors, expected: &Tensors) {
    assert_eq!(actual.keys().collect::<Vec<_>>(), expected.keys().collect::<Vec<_>>());
    for (name, expected) in expected {
        assert_near(name, &actual[name], expected, 1e-4);
    }
}

pub fn bits(tensors: &Tensors) -> BTreeMap<String, Vec<u32>> {
    let bits = |tensor: &Tensor| {
        Vec::<f32>::try_from(tensor.reshape([-1])).unwrap().into_iter().map(f32::to_bits).collect()
    };
    tensors.iter().map(|(name, tensor)| (name.clone(), bits(tensor))).collect()
}

/// Returns the message of the error that `result` must be.
#[track_caller]
pub fn message<T>(result: baton_runtime::Result<T>) -> String {
    result.err().expect("it should have failed").to_string()
}

#[track_caller]
pub fn assert_mentions(message: &str, parts: &[&str]) {
    for part in parts {
        assert!(message.contains(part), "`{part}` is not in: {message}");
    }
}
