//! Says what `tune` has found: the best few, why the first wins, and what it changes.

use anyhow::Result;
use bytesize::ByteSize;
use serde_json::{Value, json};

use super::search::{Candidate, Search};
use crate::plan::idle_share;
use crate::session::Outcome;
use crate::setup::Setup;
use crate::text::{self, counted, percent, table};

const SHOWN_CANDIDATES: usize = 5;

/// Lists the best few, and the best that keeps the bits.
pub fn ranking(candidates: &[Candidate]) -> Result<Outcome> {
    let heads = [
        "replicas",
        "stages",
        "micro-batches",
        "update",
        "idle",
        "recomputed",
        "fullest device",
        "bits",
    ];
    let (mut rows, mut entries) = (vec![heads.map(String::from).to_vec()], Vec::new());
    let is_shown =
        |(place, it): &(usize, &Candidate)| *place < SHOWN_CANDIDATES || it.has_same_bits;
    for (_, candidate @ Candidate { setup, plans, seconds, has_same_bits, .. }) in
        candidates.iter().enumerate().filter(is_shown)
    {
        let fullest = setup.totals(plans)?.iter().map(|it| it.total_bytes).max().unwrap_or(0);
        let (work, plan) = (&setup.workloads[0], &plans[0]);
        rows.push(vec![
            setup.split.replicas.to_string(),
            candidate.stages().to_string(),
            format!("{} of {}", work.micro_batches, work.rows),
            text::seconds(*seconds),
            percent(idle_share(plan)),
            percent(plan.recomputed_share()),
            ByteSize(fullest).to_string(),
            (if *has_same_bits { "same" } else { "other" }).to_owned(),
        ]);
        entries.push(json!({
            "replicas": setup.split.replicas,
            "stages": candidate.stages(),
            "micro_batch": work.rows,
            "update_seconds": seconds,
            "recomputed_share": plan.recomputed_share(),
            "fullest_bytes": fullest,
            "same_bits": has_same_bits,
        }));
    }
    Ok(Outcome { json: Value::from(entries), text: table(&rows, heads.len() - 1) })
}

/// Says why the first wins, against the best with another number of replicas if there is one.
pub fn reason(candidates: &[Candidate]) -> String {
    let best = &candidates[0];
    let is_other_layout = |it: &&Candidate| it.setup.split.replicas != best.setup.split.replicas;
    let Some(rival) = candidates.iter().find(is_other_layout).or(candidates.get(1)) else {
        return format!("The choice is {}: no other layout that was tried fits.", layout(best));
    };
    let (layouts, factor) = ([best, rival].map(layout), rival.seconds / best.seconds);
    if (factor - 1.0).abs() < 0.005 {
        return format!("The choice is {}, and {} is as fast.", layouts[0], layouts[1]);
    }
    if factor < 1.0 {
        let why = match best.stages() == 1 && rival.stages() > 1 && best.setup.origin.is_of_a_gpu {
            true => "no card waits for another's pass, so uneven passes cost it less",
            false => "it keeps the bits",
        };
        let [best, rival] = &layouts;
        return format!(
            "The choice is {best}: {why}, and {rival} would gain only {} on paper.",
            percent(1.0 - factor)
        );
    }
    let [idle, recomputed] = [idle_share, |plan: &_| baton_runtime::Plan::recomputed_share(plan)]
        .map(|share| [best, rival].map(|it| share(&it.plans[0])));
    // The time is the work, over the share of it in which the devices compute.
    let by_idling = (1.0 - idle[0]) / (1.0 - idle[1]);
    let cause = if by_idling * by_idling >= factor {
        format!(
            "its devices are idle for {} of the time and not {}",
            percent(idle[0]),
            percent(idle[1])
        )
    } else if recomputed[0] < recomputed[1] {
        format!(
            "it recomputes {} of its forward passes and not {}",
            percent(recomputed[0]),
            percent(recomputed[1])
        )
    } else if best.setup.workloads[0].rows != rival.setup.workloads[0].rows {
        "its micro-batches take less time for each sample".to_owned()
    } else {
        "its devices have less work in all".to_owned()
    };
    format!(
        "The choice is {}: it is {factor:.2} times as fast as {}, because {cause}.",
        layouts[0], layouts[1]
    )
}

/// Names what makes the tuned config's weights differ from the original's, if anything does.
pub fn changes(
    &Search { original, original_replicas, .. }: &Search,
    tuned: &Setup,
) -> Option<String> {
    let ([before, after], mut changes) = ([original, tuned].map(|it| &it.workloads[0]), Vec::new());
    if tuned.split.replicas != original_replicas {
        let replicas = counted(tuned.split.replicas, "replica");
        changes.push(format!("{replicas} in place of {original_replicas}, which changes rounding"));
    }
    if after.samples() != before.samples() {
        let (after, before) = (after.samples(), before.samples());
        changes.push(format!("a batch of {after} in place of {before}, which changes the loss and may want another learning rate"));
    } else if after.rows != before.rows {
        let (after, before) = (after.rows, before.rows);
        changes.push(format!("micro-batches of {after} in place of {before}, which changes rounding and dropout but not the batch or the loss"));
    }
    (!changes.is_empty())
        .then(|| format!("the tuned config gives other bits. It has {}", changes.join("; and ")))
}

fn layout(candidate: &Candidate) -> String {
    let rows = candidate.setup.workloads[0].rows;
    let devices = match (candidate.setup.split.replicas, candidate.stages()) {
        (1, 1) => "one device".to_owned(),
        (1, stages) => format!("a pipeline of {stages} stages"),
        (replicas, 1) => format!("{replicas} replicas with no pipeline"),
        (replicas, stages) => format!("{replicas} replicas of {stages} stages"),
    };
    format!("{devices} at micro-batches of {rows}")
}
