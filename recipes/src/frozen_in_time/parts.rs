//! Applies what a config says of parts of the model: which are frozen, and how each is optimised.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use baton_runtime::{Model, Optimizer};
use baton_stages::frozen_in_time::weights::{is_of_time, tower_of};
use baton_trainer::Job;

use super::config::{FREEZE, FrozenInTimeConfig, GROUP_RATES};

const TIME: &str = "time_attention";

pub fn freeze(job: &Job, model: &mut Model) -> Result<()> {
    for part in &FrozenInTimeConfig::of(job)?.freeze {
        let names = parameters(job, FREEZE, model, part)?;
        if names.is_empty() {
            tracing::warn!("`{FREEZE}` names `{part}`, which has no parameters in this model");
        }
        model.freeze_where(|name| names.contains(name));
    }
    Ok(())
}

pub fn optimizer(job: &Job, model: &Model) -> Result<Optimizer> {
    let config = &FrozenInTimeConfig::of(job)?.optimizer;
    let (mut optimizer, mut factors) = (config.adamw.clone(), BTreeMap::new());
    let mut parts = Vec::new();
    for (part, factor) in &config.rate_factors {
        parts.push((part == TIME, parameters(job, GROUP_RATES, model, part)?, *factor));
    }
    // Time attention wins over the layers that hold it, and fewer layers over more.
    parts.sort_by_key(|(is_time, names, _)| (*is_time, Reverse(names.len())));
    for (_, names, factor) in parts {
        factors.extend(names.into_iter().map(|name| (name, factor)));
    }
    optimizer.group_factors = Arc::new(move |name| (factors.get(name).map_or(1.0, |it| *it), 1.0));
    if !config.decays_norms_and_biases {
        let matrices = model.parameter_shapes().filter(|(_, shape)| shape.len() > 1);
        let matrices = BTreeSet::from_iter(matrices.map(|(name, _)| name.to_owned()));
        optimizer.decays = Arc::new(move |name| matrices.contains(name));
    }
    Ok(optimizer)
}

/// Returns the parameters of a part that `key` names: layers as `plan` prints them, or one of two words.
fn parameters(job: &Job, key: &str, model: &Model, part: &str) -> Result<BTreeSet<String>> {
    let those = |test: fn(&str) -> bool| {
        let names = model.parameter_shapes().map(|(name, _)| name);
        Ok(names.filter(|name| test(name)).map(String::from).collect())
    };
    match part {
        TIME => those(is_of_time),
        "loss" => those(|name| tower_of(name).is_none()),
        layers => model.parameters_of(layers).map_err(|error| {
            job.fault(key, format!("{error}. `time_attention` and `loss` can be named too"))
        }),
    }
}
