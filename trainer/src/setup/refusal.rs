//! Says what would help when memory is short.

use anyhow::Result;
use baton_runtime::{Recompute, Schedule};
use bytesize::ByteSize;

use super::Setup;
use super::memory::Allowance;
use crate::error::NoRoom;
use crate::text::size_argument;

/// Returns the error for a setup that has no plan within its budgets.
pub fn explain(setup: &Setup) -> Result<anyhow::Error> {
    let (least, allowances) =
        (setup.least_budgets()?, setup.memory.allowances(&setup.model, &setup.split)?);
    let needs: Vec<(u64, Allowance)> = least.iter().copied().zip(allowances).collect();
    let missing = |(needed, allowance): &(u64, Allowance)| *needed as i64 - allowance.budget();
    let short: Vec<_> = needs.iter().enumerate().filter(|(_, need)| missing(need) > 0).collect();

    let mut message = "the model does not fit its devices' memory:".to_owned();
    let mut totals = setup.memory.totals(&setup.model, &setup.split, &least)?;
    totals.retain(|card| setup.memory.is_on_cards() && card.total_bytes > card.limit_bytes);
    // The parts of a card that is too small for them all would say nothing.
    let are_parts = !totals.is_empty() && setup.memory.is_shared(&setup.model, &setup.split)?;
    for &(device, need @ (needed, allowance)) in short.iter().filter(|_| !are_parts) {
        message += &format!(
            "\n  logical device {device} lacks {} ({} bytes): of its {}, parameters, gradients and optimizer state take {}, \
             and temporary tensors need {} and may take {}",
            ByteSize(missing(need) as u64),
            missing(need),
            ByteSize(allowance.memory),
            ByteSize(allowance.resident),
            ByteSize(*needed),
            ByteSize(allowance.budget().max(0) as u64)
        );
    }
    for card in &totals {
        let (name, [total, limit]) = (
            setup.memory.hardware.name_of(card.index),
            [card.total_bytes, card.limit_bytes].map(ByteSize),
        );
        message += &format!(
            "\n  {name} needs {total} in all, and has {limit} beside what CUDA, NCCL and the allocator may take"
        );
    }
    if !totals.is_empty() {
        message += "\nUse more or larger cards, or fewer replicas";
        return Ok(NoRoom(message + &other_ways(setup)).into());
    }
    message += "\nIt fits with";
    if short.iter().all(|(_, (needed, one))| needed + one.resident <= one.memory) {
        for (device, (needed, one)) in short {
            let proportion =
                (1000.0 * (needed + 1) as f64 / one.memory as f64).ceil().min(1000.0) / 1000.0;
            message += &format!(" --set {}.{device}={proportion}", setup.memory.proportions_key);
        }
        message += ", or with";
    }
    let enough = |(needed, one): &(u64, Allowance)| {
        (needed + one.resident).max(((needed + 1) as f64 / one.proportion).ceil() as u64)
    };
    message += &format!(
        " --device-memory {}",
        size_argument(needs.iter().map(enough).max().unwrap_or(0)).1
    );
    Ok(NoRoom(message + &other_ways(setup)).into())
}

fn other_ways(Setup { split, .. }: &Setup) -> String {
    let mut ways =
        ". A smaller `batch_size` needs less, and `baton tune` looks for a placement that fits"
            .to_owned();
    if split.recompute == Recompute::Never || split.schedule == Schedule::GPipe {
        ways += ". So may \"auto\" for `recompute` and `schedule`";
    }
    ways
}

/// Returns the argument that lifts the proportions, if fewer forward passes than `share` then run twice.
pub fn lift_of_recomputation(setup: &Setup, share: f64) -> Result<Option<String>> {
    if setup.memory.proportions.is_empty() {
        return Ok(None);
    }
    let mut lifted = setup.clone();
    lifted.memory.proportions.clear();
    let helps = lifted.share_memory()?.is_some_and(|plans| plans[0].recomputed_share() < share);
    Ok(helps.then(|| format!("--set {}=null", setup.memory.proportions_key)))
}
