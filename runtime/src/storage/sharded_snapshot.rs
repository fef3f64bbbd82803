use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::marker::PhantomData;
use std::path::Path;

use baton_torch_ext::memory::release_freed_pages;
use serde::Serialize;
use tch::{Device, Kind, Tensor};

use super::checkpoint::{MOMENTS, STATE, State, TENSOR_FILES};
use super::receipts::{Receipt, Receipts};
use super::shard_index::{INDEX, Place, Places, ShardIndex, shard_name};
use super::{Snapshot, folder, safetensors_format};
use crate::execute::Slot;
use crate::{Error, Pipeline, Result};

/// Such a function writes a file's bytes.
type Fill<'a> = &'a mut dyn FnMut(&mut dyn Write) -> io::Result<()>;

/// A sharded snapshot is one rank's part of a [`Checkpoint`](crate::Checkpoint): the weights and
/// optimizer state that its devices own. No tensor passes from one rank to another.
///
/// Every rank takes one and writes it, and all get the same result. If a rank drops its own, the save
/// fails on the others. Like a [`Snapshot`], it shares the devices' tensors until
/// [`Self::into_owned`], after which any thread may write it while training goes on.
pub struct ShardedSnapshot<'pipeline> {
    /// There is one map for each of [`TENSOR_FILES`]. A tensor's parts follow one another.
    tensors: [BTreeMap<String, Vec<Tensor>>; 2],
    index: ShardIndex,
    state: State,
    receipts: Receipts,
    is_owned: bool,
    pipeline: PhantomData<&'pipeline ()>,
}

impl<'pipeline> ShardedSnapshot<'pipeline> {
    /// Takes this rank's shards. Every rank calls this, and the `caller_state` of rank 0 is saved.
    pub fn take(pipeline: &'pipeline Pipeline, caller_state: &impl Serialize) -> Result<Self> {
        let receipts = Receipts::listen(&pipeline.group);
        let (mut tensors, mut places) = <([BTreeMap<_, Vec<_>>; 2], [Places; 2])>::default();
        let moments = MOMENTS.map(|(prefix, slot)| (1, prefix, slot));
        for (file, prefix, slot) in [(0, "", Slot::Weight)].into_iter().chain(moments) {
            let specs = &pipeline.model.parameters;
            let key = |parameter: usize| format!("{prefix}{}", specs[parameter].name);
            let mut own: BTreeMap<usize, i64> = BTreeMap::new();
            for (parameter, shard) in pipeline.read_own(slot)? {
                *own.entry(parameter).or_default() += shard.numel() as i64;
                tensors[file].entry(key(parameter)).or_default().push(shard);
            }
            // Replicas take the devices in order, so the ranks have a parameter's runs in order too.
            let mut runs = vec![Vec::new(); specs.len()];
            for (rank, own) in pipeline.group.exchange("the shards", own)?.into_iter().enumerate() {
                own.into_iter()
                    .for_each(|(parameter, length)| runs[parameter].push((rank, length)));
            }
            let is_saved = |(_, runs): &(_, Vec<_>)| slot == Slot::Weight || !runs.is_empty();
            for (parameter, runs) in runs.into_iter().enumerate().filter(is_saved) {
                let (key, place) =
                    (key(parameter), Place { shape: specs[parameter].shape.clone(), runs });
                if !place.is_whole() {
                    return Err(Error::Failed(format!("after the failure, `{key}` is not whole")));
                }
                places[file].insert(key, place);
            }
        }
        let [weights, optimizer] = places;
        let index = ShardIndex { ranks: pipeline.group.size(), weights, optimizer };
        let state = State::of(pipeline, caller_state)?;
        Ok(Self { tensors, index, state, receipts, is_owned: false, pipeline: PhantomData })
    }

    /// Returns the size of this rank's shards on disk, and in memory once they are owned.
    pub fn bytes(&self) -> u64 {
        let parts = self.tensors.iter().flat_map(BTreeMap::values).flatten();
        parts.map(|part| 4 * part.numel() as u64).sum()
    }

    /// Copies this rank's shards to the host's memory, which is freed as they are written.
    pub fn into_owned(self) -> Result<ShardedSnapshot<'static>> {
        let Self { mut tensors, index, state, receipts, .. } = self;
        // Between two updates, the memory of their activations is idle.
        release_freed_pages();
        for part in tensors.iter_mut().flat_map(BTreeMap::values_mut).flatten() {
            *part = part.f_to_device_(Device::Cpu, Kind::Float, false, true)?;
        }
        Ok(ShardedSnapshot {
            tensors,
            index,
            state,
            receipts,
            is_owned: true,
            pipeline: PhantomData,
        })
    }

    /// Writes this rank's shards of a checkpoint, in a folder that does not exist yet and that all
    /// ranks share. It returns once the checkpoint is whole, or is known to be absent.
    pub fn write(mut self, folder: &Path) -> Result<()> {
        let partial = folder.with_added_extension(Snapshot::PARTIAL_EXTENSION);
        let rank = self.receipts.rank();
        // The shards are synced last, so that their memory is free during that wait.
        let mut unsynced = Vec::new();
        let mut fill_file = |name: &str, fill: Fill| {
            folder::fill_file(&partial, name, fill).map(|file| unsynced.push(file))
        };
        let own = match rank == 0 && folder.exists() {
            true => Err("it exists already".to_owned()),
            false => self.write_shards(&mut fill_file),
        };
        let own = own.and_then(|files| {
            let synced = unsynced.iter().try_for_each(File::sync_all).and(folder::sync(&partial));
            synced
                .map(|()| files)
                .map_err(|why| format!("rank {rank} cannot write its shards: {why}"))
        });
        drop(unsynced);
        let store =
            &mut |name: &str, fill: Fill| folder::fill_file(&partial, name, fill)?.sync_all();
        let publish = |files: &BTreeMap<String, u32>| {
            // Ranks on two machines may each have a folder of this path.
            if let Some(name) = files.keys().find(|name| !partial.join(name).exists()) {
                return Err(format!("rank 0 does not see {name}. All ranks must share the folder"));
            }
            folder::publish(&partial, folder).map_err(|error| error.to_string())
        };
        // A full disk gets its space back.
        self.finish(folder, own, store, publish, || drop(fs::remove_dir_all(&partial)))
    }

    /// Does what [`Self::write`] does in a place that is no folder, such as a bucket, which errors call
    /// `folder`. `store` gets each file's name and a function that writes its bytes. Once all shards
    /// are stored, rank 0 stores `state.json`, which makes the checkpoint whole.
    pub fn write_with(
        mut self,
        folder: &Path,
        mut store: impl FnMut(&str, &mut dyn FnMut(&mut dyn Write) -> io::Result<()>) -> io::Result<()>,
    ) -> Result<()> {
        let own = self.write_shards(&mut store);
        self.finish(folder, own, &mut store, |_| Ok(()), || ())
    }

    /// Takes the place of a write on a rank that cannot begin one. The save fails on every rank for
    /// this reason, and the error is that which the others get.
    pub fn abandon(self, folder: &Path, reason: &str) -> Error {
        let own = Err(format!("rank {}: {reason}", self.receipts.rank()));
        let ended = self.finish(folder, own, &mut |_, _| Ok(()), |_| Ok(()), || ());
        ended.expect_err("a receipt has failed")
    }

    /// Stores this rank's files, and frees the tensors of each as soon as it is stored.
    fn write_shards(&mut self, store: &mut impl FnMut(&str, Fill) -> io::Result<()>) -> Receipt {
        let (rank, mut files) = (self.receipts.rank(), BTreeMap::new());
        let sets = std::mem::take(&mut self.tensors).into_iter();
        let places = [&self.index.weights, &self.index.optimizer];
        for ((whole, tensors), places) in TENSOR_FILES.into_iter().zip(sets).zip(places) {
            let shape = |(key, parts): (&String, &Vec<Tensor>)| match &places[key] {
                Place { shape, runs } if runs.len() == 1 => (key.clone(), shape.clone()),
                _ => (key.clone(), vec![parts.iter().map(Tensor::numel).sum::<usize>() as i64]),
            };
            let shapes = tensors.iter().map(shape).collect();
            let parts = |key: &str| Ok(tensors[key].iter().map(Tensor::shallow_clone).collect());
            let name = shard_name(whole, rank, self.index.ranks);
            let stored = store(&name, &mut |file| {
                files.insert(
                    name.clone(),
                    safetensors_format::write_parts(
                        file,
                        safetensors_format::SHARD,
                        &[],
                        &shapes,
                        parts,
                    )?,
                );
                Ok(())
            });
            stored.map_err(|error| format!("rank {rank} cannot write {name}: {error}"))?;
            drop(tensors);
            if self.is_owned {
                release_freed_pages();
            }
        }
        Ok(files)
    }

    /// Waits for all ranks' receipts. If none has failed, rank 0 adds the index and the state, and then
    /// calls `publish` with the checksums. `discard` is called only where no rank can still do that.
    fn finish(
        self,
        folder: &Path,
        own: Receipt,
        store: &mut impl FnMut(&str, Fill) -> io::Result<()>,
        publish: impl FnOnce(&BTreeMap<String, u32>) -> Result<(), String>,
        discard: impl Fn(),
    ) -> Result<()> {
        let Self { index, mut state, receipts, .. } = self;
        let is_leader = receipts.rank() == 0;
        let all = receipts.exchange(own).inspect_err(|_| {
            if is_leader {
                discard();
            }
        })?;
        state.files = all.inspect_err(|_| discard()).map_err(|why| Error::file(folder, why))?;
        if is_leader {
            let mut put = |name: &str, text: serde_json::Result<String>| {
                let stored = text.map_err(io::Error::from).and_then(|text| {
                    store(name, &mut |file| file.write_all(text.as_bytes()))?;
                    Ok(crc32fast::hash(text.as_bytes()))
                });
                stored.map_err(|error| format!("rank 0 cannot write {name}: {error}"))
            };
            let closed = put(INDEX, serde_json::to_string(&index)).and_then(|checksum| {
                state.files.insert(INDEX.to_owned(), checksum);
                put(STATE, state.to_text())?;
                publish(&state.files)
            });
            receipts.close(closed.inspect_err(|_| discard()));
        }
        receipts.wait_for_closing()?.map_err(|why| Error::file(folder, why))
    }
}
