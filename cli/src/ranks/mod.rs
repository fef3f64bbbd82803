//! This process as one rank of a run. For a process that runs alone, all of this does nothing.
//!
//! Every rank runs the same code, and so comes to the same exchanges in the same order. Rank 0,
//! the leader, alone writes files and tells what the run does.

mod ending;
mod launch;

use std::sync::{LazyLock, OnceLock};

use anyhow::Result;
use baton_runtime::{Error, Group};
pub use ending::exit;
use launch::{Launch, Origin, Starter};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::args::{LaunchArguments, MachineArguments};
use crate::config::Config;
use crate::console;
use crate::fault::{self, bad_input};

static LAUNCH: OnceLock<Option<Launch>> = OnceLock::new();
static GROUP: OnceLock<Group> = OnceLock::new();

/// Finds out whether this process is one of several. Only the commands that can span them call it.
pub fn prepare(arguments: &LaunchArguments) -> Result<()> {
    let processes = arguments.processes.map(usize::from);
    let launch = Launch::read(processes, |name| std::env::var(name).ok())?;
    LAUNCH.get_or_init(|| launch);
    if !is_leader() {
        console::show_only_errors();
    }
    Ok(())
}

/// Waits for the other ranks, and refuses to go on unless all were asked for the same. `command`
/// has the arguments that must agree besides the machine's.
pub fn join(config: &Config, machine: &MachineArguments, command: Value) -> Result<()> {
    let Some(launch) = launch() else { return Ok(()) };
    let mut rendezvous = launch.rendezvous(&mut ending::children())?;
    rendezvous.timeout = config.pipeline.timeout;
    ending::guard()?;
    let group = Group::join(rendezvous)?;
    GROUP.get_or_init(|| group);
    let mut asked = json!({
        "Baton's version": env!("CARGO_PKG_VERSION"),
        "the nccl feature": cfg!(feature = "nccl"),
        "--replicas": machine.replicas,
        "--threads": machine.threads,
        "--schedule": machine.schedule.map(|schedule| format!("{schedule:?}")),
        "--device-memory": machine.device_memory,
    });
    for more in [command, config.document.clone()] {
        more.as_object().into_iter().flatten().for_each(|(key, value)| asked[key] = value.clone());
    }
    same(asked)
}

/// `None` for a process that runs alone.
pub fn launch() -> Option<&'static Launch> {
    LAUNCH.get()?.as_ref()
}

pub fn rank() -> usize {
    launch().map_or(0, |launch| launch.rank)
}

pub fn is_leader() -> bool {
    rank() == 0
}

pub fn is_alone() -> bool {
    launch().is_none()
}

/// Whether `--processes` made this rank, and not a launcher.
pub fn is_by_processes() -> bool {
    launch().is_some_and(|launch| {
        matches!(launch.origin, Origin::Parent | Origin::Started { by: Starter::Parent, .. })
    })
}

pub fn group() -> &'static Group {
    static ALONE: LazyLock<Group> = LazyLock::new(Group::default);
    GROUP.get().unwrap_or(&ALONE)
}

/// Every rank's value, in order. If any has an error, all fail with one.
pub fn gather<T: Serialize + DeserializeOwned>(label: &str, own: Result<T>) -> Result<Vec<T>> {
    let (shared, own_error) = match own {
        Ok(value) => (Ok(value), None),
        Err(error) => (Err(as_shared(&error)), Some(error)),
    };
    let all = group().exchange(label, shared);
    own_error.map_or(Ok(()), Err)?;
    Ok(all?.into_iter().collect::<Result<_, _>>()?)
}

/// Makes a failure on any rank one on all, at this point. So all can still save together.
pub fn agree<T>(label: &str, own: Result<T>) -> Result<T> {
    let mut kept = None;
    gather(label, own.map(|value| kept = Some(value)))?;
    Ok(kept.expect("no rank has failed"))
}

/// What `decide` gives on the leader, where alone it runs.
pub fn from_leader<T: Serialize + DeserializeOwned>(
    label: &str,
    decide: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut all = gather(label, is_leader().then(decide).transpose().map(Vec::from_iter))?;
    Ok(all.swap_remove(0).swap_remove(0))
}

/// Refuses to go on unless every rank has this object, and names the first key that differs.
pub fn same(own: Value) -> Result<()> {
    let all = gather("what the ranks were given", Ok(own))?;
    let differing = |(rank, other)| Some((rank, difference(&all[0], other)?));
    let Some((rank, (key, values))) = all.iter().enumerate().find_map(differing) else {
        return Ok(());
    };
    let [first, other] = values.map(|value| match value {
        Value::Null => "not set".to_owned(),
        _ => value.to_string(),
    });
    Err(bad_input!(
        "the ranks differ: `{key}` is {first} on rank 0, and {other} on rank {rank}. Give all of \
         them the same config, arguments and data"
    ))
}

fn difference<'a>(one: &'a Value, other: &'a Value) -> Option<(String, [&'a Value; 2])> {
    let Some((first, second)) = one.as_object().zip(other.as_object()) else {
        return (one != other).then(|| (String::new(), [one, other]));
    };
    first.keys().chain(second.keys()).find_map(|key| {
        let (inner, values) = difference(&one[key], &other[key])?;
        Some((if inner.is_empty() { key.clone() } else { format!("{key}.{inner}") }, values))
    })
}

/// An error as the other ranks are to report it, with its exit status.
fn as_shared(error: &anyhow::Error) -> Error {
    let text = format!("rank {}: {error:#}", rank());
    match error.downcast_ref::<Error>() {
        // The runtime has told every rank of these, and they name their place.
        Some(common @ (Error::Failed(_) | Error::Lost { .. })) => common.clone(),
        _ if fault::exit_status(error) == 2 => Error::Invalid(text),
        _ => Error::Failed(text),
    }
}
