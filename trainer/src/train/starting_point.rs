//! Finds the checkpoint that a run goes on from. The leader chooses, and the ranks share the work of
//! checking its files, so that none reads them all.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_runtime::{Checkpoint, Error};
use serde::{Deserialize, Serialize};

use crate::error::OrBadInput;
use crate::run_folder::{Claim, RunFolder, RunState, open_checkpoint};
use crate::session::Ranks;

const ORDERS: &str = "the starting point";

/// The leader gives these to the other ranks. Each path is a checkpoint's, within the run.
#[derive(Serialize, Deserialize)]
enum Order {
    /// The ranks take these files in turn. So under the layout that saved them, each has its own.
    Verify(PathBuf, Vec<String>),
    Start(Option<PathBuf>, Box<RunState>),
}

/// This is the first file that a rank could not verify, and why.
type Finding = Option<(String, Error)>;

/// Returns the checkpoint and the state to start from. Only the leader has the claim.
pub fn find(
    ranks: &Ranks,
    claim: Option<&mut Claim>,
    run: &Path,
) -> Result<(Option<Checkpoint>, RunState)> {
    match claim {
        Some(claim) => lead(ranks, claim, run),
        None => follow(ranks, run),
    }
}

fn lead(ranks: &Ranks, claim: &mut Claim, run: &Path) -> Result<(Option<Checkpoint>, RunState)> {
    let name = |found: &Checkpoint| found.folder().strip_prefix(run).unwrap_or(run).to_owned();
    let verify = |checkpoint: &Checkpoint, files: &[&str]| {
        let files = Vec::from_iter(files.iter().map(|&file| file.to_owned()));
        let findings = ranks
            .on_leader(ORDERS, || Ok(Order::Verify(name(checkpoint), files.clone())))
            .and_then(|_| verify_share(ranks, &files, Ok(checkpoint)))
            .map_err(|error| {
                error.downcast().unwrap_or_else(|it| Error::Failed(format!("{it:#}")))
            })?;
        let first = findings.into_iter().enumerate().find_map(|(rank, it)| Some((rank, it?)));
        match first {
            None => Ok(()),
            Some((0, (_, fault))) => Err(fault),
            // To a rank that has another folder, a whole checkpoint looks damaged.
            Some((rank, (file, fault))) => checkpoint.verify_file(&file).and(Err(Error::Invalid(format!(
                "rank {rank} cannot read what rank 0 can: {fault}. The run's folder must be on a file \
                 system or in a bucket that all ranks share"
            )))),
        }
    };
    let (mut start, found) = (None, claim.starting_point(&verify));
    ranks.on_leader(ORDERS, || {
        let (checkpoint, state) = start.insert(found?);
        Ok(Order::Start(checkpoint.as_ref().map(name), Box::new(state.clone())))
    })?;
    Ok(start.expect("it has not failed"))
}

fn follow(ranks: &Ranks, run: &Path) -> Result<(Option<Checkpoint>, RunState)> {
    // An open checkpoint knows which files it has checked, and has the copies of those in a bucket.
    let mut opened = BTreeMap::new();
    loop {
        match ranks.on_leader(ORDERS, || unreachable!("the leader has the claim"))? {
            Order::Verify(name, files) => {
                let found = open_checkpoint(&run.join(&name));
                verify_share(ranks, &files, found.as_ref())?;
                opened.extend(found.ok().map(|checkpoint| (name, checkpoint)));
            }
            Order::Start(None, state) => return Ok((None, *state)),
            Order::Start(Some(name), state) => {
                RunFolder::check_shared(&run.join(&name))?;
                let found =
                    opened.remove(&name).map_or_else(|| open_checkpoint(&run.join(name)), Ok);
                return Ok((Some(found.or_bad_input()?), *state));
            }
        }
    }
}

/// Checks this rank's share of the files, and returns every rank's finding.
fn verify_share(
    ranks: &Ranks,
    files: &[String],
    checkpoint: Result<&Checkpoint, &Error>,
) -> Result<Vec<Finding>> {
    let verify = |file: &str| checkpoint.map_err(Error::clone)?.verify_file(file);
    let mut own = files.iter().skip(ranks.rank()).step_by(ranks.group().size());
    let finding = own.find_map(|file| Some((file.clone(), verify(file).err()?)));
    let findings = ranks.gather("the checksums", Ok(finding))?;
    if let (Ok(checkpoint), true) = (checkpoint, findings.iter().all(Option::is_none)) {
        files.iter().for_each(|file| checkpoint.trust_file(file));
    }
    Ok(findings)
}
