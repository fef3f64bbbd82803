//! Says what would help when memory is short.

use anyhow::Result;
use baton_runtime::{Error, Plan, Recompute, Schedule};
use bytesize::ByteSize;

use super::memory::{Allowance, Memory};
use super::{Setup, predicted_bytes};
use crate::error::NoRoom;

/// Each round plans anew, so with more devices than this all are raised together.
const MOST_DEVICES_ONE_BY_ONE: usize = 16;

pub fn plans_or_advice(setup: &Setup) -> Result<Vec<Plan>> {
    // The loop raises each budget that falls short to what its device needs, until there are plans.
    let mut split = setup.split.clone();
    let mut rounds = 0;
    let plans = loop {
        match (setup.plans(&split), &mut split.budgets) {
            (Err(Error::DoesNotFit { device, needed, .. }), Some(budgets)) => {
                (budgets[device], rounds) = (needed, rounds + 1);
                if budgets.len() > MOST_DEVICES_ONE_BY_ONE && rounds > 1 {
                    budgets.iter_mut().for_each(|budget| *budget = needed.max(*budget));
                }
            }
            (other, _) => break other?,
        }
    };
    let allowances = setup.memory.allowances(&setup.model, &setup.split)?;
    // A raised budget counts as needed in full, since that is the one known to give a plan.
    let budgets = setup.split.budgets.iter().flatten().zip(split.budgets.iter().flatten());
    let needed = budgets
        .zip(predicted_bytes(&plans))
        .map(|((given, &raised), peak)| if raised > *given { raised } else { peak });
    let needs: Vec<(u64, Allowance)> = needed.zip(allowances).collect();
    let missing = |(needed, allowance): &(u64, Allowance)| *needed as i64 - allowance.budget();
    let short: Vec<_> = needs.iter().enumerate().filter(|(_, need)| missing(need) > 0).collect();
    if short.is_empty() {
        return Ok(plans);
    }

    let mut message = "the model does not fit its devices' memory:".to_owned();
    for &(device, need @ (needed, allowance)) in &short {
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
    message +=
        &format!(" --device-memory {}", as_argument(needs.iter().map(enough).max().unwrap_or(0)));
    message +=
        ". A smaller `batch_size` needs less, and `baton tune` looks for a placement that fits";
    if setup.split.recompute == Recompute::Never || setup.split.schedule == Schedule::GPipe {
        message += ". So may \"auto\" for `recompute` and `schedule`";
    }
    Err(NoRoom(message).into())
}

/// Returns the argument that lifts the proportions, if fewer forward passes than `share` then run twice.
pub fn lift_of_recomputation(setup: &Setup, share: f64) -> Result<Option<String>> {
    if setup.memory.proportions.is_empty() {
        return Ok(None);
    }
    let mut lifted: Memory = setup.memory.clone();
    lifted.proportions.clear();
    let plans = setup.plans(&setup.split_with(setup.split.placement.clone(), &lifted)?);
    let helps = plans.is_ok_and(|plans| plans[0].recomputed_share() < share);
    Ok(helps.then(|| format!("--set {}=null", lifted.proportions_key)))
}

/// Formats a size for `--device-memory`, rounded up to whole KiB, or to whole MiB from 100 MiB on.
fn as_argument(bytes: u64) -> String {
    match bytes >> 20 {
        100.. => format!("{}MiB", bytes.div_ceil(1 << 20)),
        _ => format!("{}KiB", bytes.div_ceil(1 << 10)),
    }
}
