//! Removes the checkpoints that may go.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use tracing::warn;

use super::RunState;
use super::checkpoints::{is_damage, newest_first, open_checkpoint, remove};

/// Such a function gives the name of the best checkpoint, as the one in that folder knows it.
type ReadBest<'a> = &'a dyn Fn(&Path) -> baton_runtime::Result<Option<String>>;

/// A pruner keeps the newest `keep_last` checkpoints, and the best as each of those knows it. So a run
/// that has to go back to any of them still has its best.
///
/// It reads no checkpoint twice, and does not look at the folder while that has too few for any to go.
pub struct Pruner {
    keep_last: usize,
    /// The run has this many checkpoints. It is `None` until they have been listed.
    count: Option<usize>,
    /// This has the best of each kept checkpoint that has been read.
    bests: BTreeMap<PathBuf, Option<String>>,
}

impl Pruner {
    pub fn new(keep_last: usize) -> Self {
        Self { keep_last, count: None, bests: BTreeMap::new() }
    }

    /// `added` counts the checkpoints since the last call. `check_owner` comes before each removal.
    pub(super) fn prune(&mut self, run: &Path, added: usize, check_owner: impl Fn() -> Result<()>) {
        let read_best = |folder: &Path| {
            let state: RunState = open_checkpoint(folder)?.caller_state()?;
            Ok(state.best.map(|best| best.checkpoint))
        };
        if let Err(error) = self.try_to_prune(run, added, &read_best, check_owner) {
            warn!("old checkpoints are not removed: {error:#}");
        }
    }

    fn try_to_prune(
        &mut self,
        run: &Path,
        added: usize,
        read_best: ReadBest,
        check_owner: impl Fn() -> Result<()>,
    ) -> Result<()> {
        self.count = self.count.map(|count| count + added).filter(|&count| count <= self.keep_last);
        if self.count.is_some() {
            return Ok(());
        }
        let folders = newest_first(run)?;
        let mut count = folders.len();
        if count <= self.keep_last {
            self.count = Some(count);
            return Ok(());
        }
        let (mut known, mut bests) = (std::mem::take(&mut self.bests), BTreeSet::new());
        for folder in folders {
            if self.bests.len() < self.keep_last {
                match known.remove(&folder).map_or_else(|| read_best(&folder), Ok) {
                    Ok(best) => {
                        bests.extend(best.as_ref().map(|name| folder.with_file_name(name)));
                        self.bests.insert(folder, best);
                    }
                    // A damaged checkpoint is no stand-in for an older one.
                    Err(fault) if is_damage(&fault) => {}
                    // Any older one may be its best.
                    Err(fault) => return Err(fault.into()),
                }
            } else if !bests.contains(&folder) {
                check_owner()?;
                match remove(&folder) {
                    Ok(()) => count -= 1,
                    Err(error) => warn!("cannot remove {}: {error}", folder.display()),
                }
            }
        }
        self.count = Some(count);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::fs;

    use super::*;
    use crate::run_folder::CHECKPOINTS;

    fn name(update: usize) -> String {
        format!("update-{update:08}-epoch-0")
    }

    #[test]
    fn no_checkpoint_is_read_twice_and_none_before_one_may_go() {
        let (run, reads) = (tempfile::tempdir().unwrap(), Cell::new(0));
        let read_best = |_: &Path| {
            reads.set(reads.get() + 1);
            Ok(Some(name(3)))
        };
        let mut pruner = Pruner::new(50);
        for update in 1..=80 {
            fs::create_dir_all(run.path().join(CHECKPOINTS).join(name(update))).unwrap();
            pruner.try_to_prune(run.path(), 1, &read_best, || Ok(())).unwrap();
            assert_eq!(reads.get(), if update <= 50 { 0 } else { update - 1 });
        }
        let left = newest_first(run.path()).unwrap();
        let left = left.iter().map(|folder| folder.file_name().unwrap().to_str().unwrap());
        assert_eq!(Vec::from_iter(left), Vec::from_iter((31..=80).rev().chain([3]).map(name)));
    }
}
