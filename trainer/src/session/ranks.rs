//! Describes this process as one rank of a run. For a process that runs alone, all of this does nothing.

use std::process::Child;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use baton_runtime::{Error, ProcessGroup};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tch::Tensor;

use super::launch::{Launch, Origin, Starter};
use crate::{bad_input, error};

/// Stands for the processes that run a job together. The default is a process that runs alone.
///
/// Every rank runs the same code, and so comes to the same exchanges in the same order. Rank 0, the
/// leader, alone writes files.
#[derive(Clone, Default)]
pub struct Ranks(pub(super) Option<Arc<Member>>);

pub(super) struct Member {
    pub launch: Launch,
    pub group: OnceLock<ProcessGroup>,
    /// `--processes` has started these, from rank 1 on.
    pub children: Mutex<Vec<Child>>,
    /// The thread that ends the process holds this.
    pub ending: Mutex<()>,
}

impl Ranks {
    /// Uses a group that the caller has joined, and that the caller finishes. `local_rank` counts among
    /// the ranks of this machine, and chooses the GPUs.
    ///
    /// If a job fails on this rank, call [`ProcessGroup::fail`], so that the others do not wait for it.
    pub fn of_group(group: ProcessGroup, local_rank: usize) -> Self {
        let launch =
            Launch { rank: group.rank(), size: group.size(), local_rank, origin: Origin::Joined };
        let ranks = Self::of_launch(Some(launch).filter(|launch| launch.size > 1));
        ranks.0.iter().for_each(|member| _ = member.group.set(group.clone()));
        ranks
    }

    pub(super) fn of_launch(launch: Option<Launch>) -> Self {
        let (group, children, ending) = Default::default();
        Self(launch.map(|launch| Arc::new(Member { launch, group, children, ending })))
    }

    /// Waits for the other ranks, unless they have met. With `is_guarded`, the process ends by itself
    /// when the group fails.
    pub(crate) fn join(&self, timeout: Duration, is_guarded: bool) -> Result<()> {
        let Some(member) = self.0.as_ref().filter(|it| it.group.get().is_none()) else {
            return Ok(());
        };
        let mut rendezvous = member.launch.rendezvous(&mut member.children())?;
        rendezvous.timeout = timeout;
        is_guarded.then(|| self.guard(member.clone())).transpose()?;
        let _ = member.group.set(ProcessGroup::join(rendezvous)?);
        Ok(())
    }

    pub(crate) fn launch(&self) -> Option<&Launch> {
        Some(&self.0.as_ref()?.launch)
    }

    /// Returns this process's number, from 0.
    pub fn rank(&self) -> usize {
        self.launch().map_or(0, |launch| launch.rank)
    }

    /// Returns the number of processes.
    pub fn size(&self) -> usize {
        self.launch().map_or(1, |launch| launch.size)
    }

    /// Tells whether this is rank 0.
    pub fn is_leader(&self) -> bool {
        self.rank() == 0
    }

    /// Tells whether there is no other rank.
    pub fn is_alone(&self) -> bool {
        self.0.is_none()
    }

    /// Tells whether `--processes` made this rank, and not a launcher.
    pub(crate) fn is_by_processes(&self) -> bool {
        self.launch().is_some_and(|launch| {
            matches!(launch.origin, Origin::Parent | Origin::Started { by: Starter::Parent, .. })
        })
    }

    #[doc(hidden)]
    pub fn group(&self) -> ProcessGroup {
        self.0.as_ref().and_then(|member| member.group.get().cloned()).unwrap_or_default()
    }

    /// Returns every rank's value, in order. If any has an error, all fail with one. `label` names
    /// the exchange in messages.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        own: Result<T>,
    ) -> Result<Vec<T>> {
        let all = self.gather_with_tensors(label, own, |_| Vec::new())?;
        Ok(all.into_iter().map(|(value, _)| value).collect())
    }

    /// Works as [`Self::gather`] does, and also sends each rank the tensors that `tensors_for` it.
    #[doc(hidden)]
    pub fn gather_with_tensors<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        own: Result<T>,
        tensors_for: impl Fn(usize) -> Vec<Tensor>,
    ) -> Result<Vec<(T, Vec<Tensor>)>> {
        let (shared, own_error) = match own {
            Ok(value) => (Ok(value), None),
            Err(error) => (Err(self.as_shared(&error)), Some(error)),
        };
        let all = self.group().exchange_with_tensors(label, shared, tensors_for);
        own_error.map_or(Ok(()), Err)?;
        all?.into_iter().map(|(value, tensors)| Ok((value?, tensors))).collect()
    }

    /// Makes a failure on any rank one on all, at this point. So all can still save together.
    pub fn agree<T>(&self, label: &str, own: Result<T>) -> Result<T> {
        let mut kept = None;
        self.gather(label, own.map(|value| kept = Some(value)))?;
        Ok(kept.expect("no rank has failed"))
    }

    /// Runs `decide` on the leader alone, and gives its result to all.
    pub fn on_leader<T: Serialize + DeserializeOwned>(
        &self,
        label: &str,
        decide: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let mut all =
            self.gather(label, self.is_leader().then(decide).transpose().map(Vec::from_iter))?;
        Ok(all.swap_remove(0).swap_remove(0))
    }

    /// Refuses to go on unless every rank has this object, and names the first key that differs.
    pub fn same(&self, own: Value) -> Result<()> {
        let all = self.gather("what the ranks were given", Ok(own))?;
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

    /// Words an error as the other ranks are to report it, with its exit status.
    pub(super) fn as_shared(&self, error: &anyhow::Error) -> Error {
        let text = format!("rank {}: {error:#}", self.rank());
        match error.downcast_ref::<Error>() {
            // The runtime has told every rank of these, and they name their place.
            Some(common @ (Error::Failed(_) | Error::Lost { .. })) => common.clone(),
            _ if error::exit_status(error) == 2 => Error::Invalid(text),
            _ => Error::Failed(text),
        }
    }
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
