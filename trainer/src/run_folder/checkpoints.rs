//! Names a run's checkpoints, finds the one that is meant, and moves or removes one.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::Result;
use baton_data::storage;
use baton_runtime::{Checkpoint, Error, Pipeline, Snapshot, TensorFile};
use tracing::warn;

use super::{CHECKPOINTS, RunState, bucket};
use crate::error::OrBadInput;
use crate::{bad_input, files, model_folder};

pub(super) const STATE: &str = "state.json";
const WEIGHTS: &str = "weights.safetensors";
/// A sharded checkpoint has this index, which stands for its weights.
const SHARDS: &str = "shards.json";
/// This ends the name of a checkpoint that follows one of the same weights, saved before their
/// validation.
pub const SCORED: &str = "-scored";

/// Says which of a run's checkpoints is meant.
#[derive(Clone, Copy, PartialEq)]
pub enum Pick {
    Newest,
    Best,
    BestElseNewest,
}

/// Names a checkpoint by its updates and epochs, since an epoch's validation changes the state
/// without an update.
pub fn checkpoint_name(pipeline: &Pipeline, state: &RunState) -> String {
    format!("update-{:08}-epoch-{}", pipeline.progress().updates(), state.epochs_done)
}

/// Opens a checkpoint in a folder or a bucket.
pub fn open_checkpoint(folder: &Path) -> baton_runtime::Result<Checkpoint> {
    match storage::is_remote(folder) {
        true => Checkpoint::open_with(folder, storage::fetch),
        false => Checkpoint::open(folder),
    }
}

/// Returns the folder of a run's newest checkpoint, whole or not.
pub fn newest(run: &Path) -> Result<Option<PathBuf>> {
    Ok(newest_first(run)?.into_iter().next())
}

/// Returns the state of a run's newest checkpoint that is not damaged.
pub fn newest_state(run: &Path) -> Result<Option<RunState>> {
    let read = |_| Ok(newest_whole(run, |checkpoint| checkpoint.caller_state())?.0);
    newest(run)?.map(read).transpose()
}

/// Opens the weights at `path`, which is a run's folder, a checkpoint, a weights file, or a model in
/// Hugging Face's layout.
pub fn weights(path: &Path, pick: Pick) -> Result<TensorFile> {
    if !path.join(CHECKPOINTS).exists()
        && !path.join(STATE).exists()
        && let Some(weights) = model_folder::weights(path)?
    {
        return Ok(weights);
    }
    let of_checkpoint = |folder: &Path| open_checkpoint(folder)?.weights();
    if !files::is_folder(path)? {
        // A checkpoint's state has the checksum. Without a whole one, the file is all there is.
        let real = path.canonicalize().unwrap_or_else(|_| path.to_owned());
        let folder = real.parent().filter(|_| real.ends_with(WEIGHTS) || real.ends_with(SHARDS));
        let checkpoint = match folder.map(open_checkpoint) {
            Some(opened) if !opened.as_ref().is_err_and(is_damage) => opened.or_bad_input()?,
            Some(Err(fault)) if real.ends_with(SHARDS) => return Err(fault).or_bad_input(),
            Some(Err(fault)) if folder.is_some_and(|it| it.join(STATE).exists()) => {
                warn!("these weights cannot be checked, and may be damaged too: {fault}");
                return files::tensors(path);
            }
            _ => return files::tensors(path),
        };
        let verified = checkpoint.weights().or_bad_input()?;
        // The file is opened under the name that was given.
        let is_open = real == path || verified.path().ends_with(SHARDS);
        return if is_open { Ok(verified) } else { files::tensors(path) };
    }
    if newest(path)?.is_none() {
        return match files::exists(&path.join(STATE))? {
            true => of_checkpoint(path).or_bad_input(),
            false => Err(bad_input!(
                "{} holds no checkpoint of Baton's. For another program's, give the file with the \
                 weights, such as DeepSpeed's mp_rank_00_model_states.pt",
                path.display()
            )),
        };
    }
    if pick != Pick::Newest {
        let best = newest_state(path)?.and_then(|state| state.best);
        match (best.map(|best| of_checkpoint(&path.join(CHECKPOINTS).join(best.checkpoint))), pick)
        {
            (Some(Ok(weights)), _) => return Ok(weights),
            (Some(Err(fault)), _) if !is_damage(&fault) => return Err(unusable(&fault)),
            (Some(Err(fault)), Pick::Best) => {
                return Err(bad_input!("the best checkpoint is lost: {fault}"));
            }
            (Some(Err(fault)), _) => {
                warn!("the best checkpoint is lost, so the newest is used: {fault}")
            }
            (None, Pick::Best) => {
                let why = "it needs `trainer.monitor` and a validation";
                return Err(bad_input!("{} has no best checkpoint: {why}", path.display()));
            }
            (None, _) => {}
        }
    }
    Ok(newest_whole(path, |checkpoint| checkpoint.weights())?.0)
}

/// Fails if writing `file`, which `flag` named, would change a run's checkpoints, or a copy of one.
pub(super) fn refuse_among_checkpoints(file: &Path, flag: &str) -> Result<()> {
    // Finds a bucket that cannot be used before any work is done.
    files::exists(file)?;
    let is_checkpoint = |folder: &Path| {
        let has = |name| storage::exists(&folder.join(name)).unwrap_or(false);
        has(STATE) && (has("optimizer.safetensors") || has(SHARDS))
    };
    let is_of_a_run = |folder: &Path| {
        let run = folder.parent().filter(|_| folder.ends_with(CHECKPOINTS));
        run.is_some_and(|run| matches!(newest(run), Ok(Some(_))))
    };
    let real = if storage::is_remote(file) {
        file.parent().map(Path::to_owned)
    } else {
        let absolute = std::path::absolute(file).or_bad_input()?;
        absolute.ancestors().skip(1).find_map(|folder| folder.canonicalize().ok())
    };
    let is_alike = |folder: &&Path| storage::is_remote(folder) == storage::is_remote(file);
    if real.is_some_and(|real| {
        real.ancestors().take_while(is_alike).any(|it| is_checkpoint(it) || is_of_a_run(it))
    }) {
        return Err(bad_input!(
            "{} is among a run's checkpoints. Give another place with {flag}",
            file.display()
        ));
    }
    Ok(())
}

pub(super) fn rename(folder: &Path, to: &Path) -> io::Result<()> {
    if storage::is_remote(folder) {
        bucket::move_checkpoint(folder, to)
    } else {
        fs::rename(folder, to)
    }
}

/// Removes a checkpoint so that a kill leaves nothing that passes for one.
pub(super) fn remove(folder: &Path) -> io::Result<()> {
    if storage::is_remote(folder) {
        return bucket::remove_checkpoint(folder);
    }
    let doomed = folder.with_added_extension(Snapshot::PARTIAL_EXTENSION);
    fs::rename(folder, &doomed).and_then(|()| fs::remove_dir_all(&doomed))
}

/// Tells whether the fault is damage. Only then may a checkpoint be passed over.
pub(super) fn is_damage(fault: &Error) -> bool {
    matches!(fault, Error::Damaged { .. })
}

/// Makes the error for a checkpoint whose fault is not damage.
pub(super) fn unusable(fault: &Error) -> anyhow::Error {
    match fault {
        Error::File { .. } => bad_input!(
            "{fault}. The checkpoint may be whole, so it is not skipped. Mend that, or move it out of the run"
        ),
        // The fault is with the ranks that were checking it.
        _ => fault.clone().into(),
    }
}

/// Returns what `read` gives for the newest checkpoint that is not damaged, and the folders passed over.
pub(super) fn newest_whole<T>(
    run: &Path,
    read: impl Fn(Checkpoint) -> baton_runtime::Result<T>,
) -> Result<(T, Vec<PathBuf>)> {
    let (mut damaged, mut faults) = (Vec::new(), Vec::new());
    for folder in newest_first(run)? {
        match open_checkpoint(&folder).and_then(&read) {
            Ok(whole) => {
                faults.iter().for_each(|fault| warn!("skipping a checkpoint: {fault}"));
                return Ok((whole, damaged));
            }
            Err(fault) if !is_damage(&fault) => return Err(unusable(&fault)),
            Err(fault) => {
                damaged.push(folder);
                faults.push(fault.to_string());
            }
        }
    }
    Err(bad_input!(
        "{} has no whole checkpoint. Restore one from a copy, or start again in a new folder:\n  {}",
        run.display(),
        faults.join("\n  ")
    ))
}

/// Returns the updates and epochs that a checkpoint's name counts, or `None` for any other name.
pub(super) fn number(folder: &Path) -> Option<(u64, u64)> {
    let name = folder.file_name()?.to_str()?.trim_end_matches(SCORED);
    let (update, epoch) = name.strip_prefix("update-")?.split_once("-epoch-")?;
    update.parse().ok().zip(epoch.parse().ok())
}

pub(super) fn newest_first(run: &Path) -> Result<Vec<PathBuf>> {
    let folder = run.join(CHECKPOINTS);
    let listed = if storage::is_remote(run) { bucket::checkpoints(run) } else { entries(&folder) };
    let mut found =
        listed.map_err(|error| bad_input!("cannot list {}: {error}", folder.display()))?;
    found.retain(|folder| number(folder).is_some());
    found.sort_by_cached_key(|folder| std::cmp::Reverse((number(folder), folder.clone())));
    Ok(found)
}

fn entries(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match fs::read_dir(folder) {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect(),
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory)
                && !folder.is_symlink() =>
        {
            Ok(Vec::new())
        }
        Err(error) => Err(error),
    }
}
