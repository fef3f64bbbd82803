//! Finds this process's rank in a run, as torchrun or Slurm says, or as `--processes` arranges.

use std::net::{Ipv4Addr, TcpListener};
use std::process::{Child, Command, Stdio};
use std::str::FromStr;

use anyhow::{Context, Result};
use baton_runtime::Rendezvous;

use crate::bad_input;

/// This variable is set for the processes that `--processes` starts, which get the same arguments.
const SPAWNED: &str = "BATON_SPAWNED";
const AGENT_STORE: &str = "TORCHELASTIC_USE_AGENT_STORE";

/// These variables give the rank, the size and the local rank. The first set that is present counts,
/// so torchrun inside an `srun` step decides. Only a step has the last size: a batch script has
/// none.
const LAUNCHERS: [[&str; 3]; 2] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"],
];

#[derive(Debug, Clone, PartialEq)]
pub struct Launch {
    pub rank: usize,
    pub size: usize,
    /// It counts among the ranks of this machine.
    pub local_rank: usize,
    pub origin: Origin,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Origin {
    /// This process is to start the others.
    Parent,
    /// The caller has joined the group.
    Joined,
    Started {
        host: String,
        port: u16,
        by: Starter,
    },
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Starter {
    Parent,
    Launcher,
    LauncherWithStore,
}

impl Launch {
    /// Reads the launch from the environment. It returns `None` for a process that runs alone.
    pub fn read(
        processes: Option<usize>,
        variable: impl Fn(&str) -> Option<String>,
    ) -> Result<Option<Self>> {
        let variable = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let launcher = LAUNCHERS.into_iter().find(|[_, size, _]| variable(size).is_some());
        let size = launcher.map_or(Ok(1), |[_, size, _]| parsed(size, variable(size)))?;
        let Some([rank, size_name, local_rank]) = launcher.filter(|_| size != 1) else {
            let parent = |size| Self { rank: 0, size, local_rank: 0, origin: Origin::Parent };
            return Ok(processes.filter(|&size| size > 1).map(parent));
        };
        let by = match (variable(SPAWNED), processes) {
            (Some(_), _) => Starter::Parent,
            (None, Some(_)) => {
                return Err(bad_input!(
                    "{size_name} is {size}, so a launcher has started the processes. Leave out --processes"
                ));
            }
            _ if variable(AGENT_STORE).as_deref() == Some("True") => Starter::LauncherWithStore,
            _ => Starter::Launcher,
        };
        let needed = |name| {
            variable(name).ok_or_else(|| {
                bad_input!("{size_name} is {size}, but {name} is not set. Export it to every rank")
            })
        };
        let rank = parsed(rank, Some(needed(rank)?))?;
        let (host, port) = (needed("MASTER_ADDR")?, needed("MASTER_PORT")?);
        let (host, port) = (host.trim().to_owned(), parsed("MASTER_PORT", Some(port))?);
        let local_rank = parsed(local_rank, variable(local_rank))?;
        Ok(Some(Self { rank, size, local_rank, origin: Origin::Started { host, port, by } }))
    }

    /// Says where the ranks meet. A parent starts the others here, with a store that only this
    /// machine can reach.
    pub fn rendezvous(&self, children: &mut Vec<Child>) -> Result<Rendezvous> {
        if let Origin::Started { host, port, by } = &self.origin {
            let mut rendezvous = Rendezvous::new(self.rank, self.size, host, *port);
            rendezvous.launcher_has_store = *by == Starter::LauncherWithStore;
            return Ok(rendezvous);
        }
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let (host, port) = (Ipv4Addr::LOCALHOST.to_string(), listener.local_addr()?.port());
        for rank in 1..self.size {
            let numbers = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", self.size)];
            let child = Command::new(std::env::current_exe()?)
                .args(std::env::args_os().skip(1))
                .envs(numbers.map(|(name, number)| (name, number.to_string())))
                .envs([("MASTER_ADDR", &*host), ("MASTER_PORT", &port.to_string()), (SPAWNED, "1")])
                .stdin(Stdio::null())
                .spawn();
            children.push(child.with_context(|| format!("cannot start rank {rank}"))?);
        }
        let mut rendezvous = Rendezvous::new(0, self.size, &host, port);
        rendezvous.listener = Some(listener);
        Ok(rendezvous)
    }
}

/// Parses a variable's value, which is zero if it is absent.
fn parsed<T: FromStr + Default>(name: &str, value: Option<String>) -> Result<T> {
    let Some(value) = value else { return Ok(T::default()) };
    let no_number = |_| bad_input!("{name} is {value:?}, which is not a number in range");
    value.trim().parse().map_err(no_number)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(processes: Option<usize>, variables: &str) -> Result<Option<[usize; 3]>, String> {
        let variable = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        let launch = Launch::read(processes, variable).map_err(|error| error.to_string())?;
        Ok(launch.map(|launch| [launch.rank, launch.size, launch.local_rank]))
    }

    const MASTER: &str = "MASTER_ADDR=node1 MASTER_PORT=29500";
    const STEP: &str = "SLURM_PROCID=5 SLURM_STEP_NUM_TASKS=8 SLURM_LOCALID=1";

    #[test]
    fn torchrun_wins_over_slurm_and_a_batch_script_is_no_launch() {
        assert_eq!(read(None, &format!("{MASTER} {STEP}")), Ok(Some([5, 8, 1])));
        let both = format!("{MASTER} {STEP} RANK=3 WORLD_SIZE=4 LOCAL_RANK=2");
        assert_eq!(read(None, &both), Ok(Some([3, 4, 2])));
        assert_eq!(read(None, &format!("{STEP} RANK=0 WORLD_SIZE=1")), Ok(None));
        assert_eq!(read(None, "SLURM_PROCID=0 SLURM_NTASKS=8"), Ok(None));
        assert_eq!(read(Some(2), "SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1"), Ok(Some([0, 2, 0])));
    }

    #[test]
    fn a_launch_that_lacks_something_says_what() {
        for (processes, variables, expected) in [
            (None, STEP.to_owned(), "MASTER_ADDR is not set"),
            (None, format!("{MASTER} WORLD_SIZE=2"), "RANK is not set"),
            (None, format!("MASTER_PORT=70000 {MASTER} {STEP}"), "MASTER_PORT is \"70000\""),
            (Some(2), format!("{MASTER} {STEP}"), "Leave out --processes"),
        ] {
            let refusal = read(processes, &variables).unwrap_err();
            assert!(refusal.contains(expected), "{refusal}");
        }
    }
}
