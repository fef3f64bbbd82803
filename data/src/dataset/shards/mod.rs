//! Reads WebDataset shards in place.
//!
//! Each shard is scanned once, for an index of its samples. After that any sample is one read away, so
//! an epoch is shuffled as a whole and a resume goes straight to its position. Memory holds only each
//! index's summary.

mod index;
mod names;
mod scan;

use std::path::Path;
use std::sync::{Arc, Once};

use index::Index;

use super::{Columns, DroppedRow, Item};
use crate::storage::Lookup;
use crate::{Fingerprint, Prefetcher, Result};

/// This many shards are scanned at once. That mostly waits for a disk or a bucket.
const SCANNERS: usize = 16;
/// With this many shards, a scan is worth announcing.
const MANY: usize = 8;

#[derive(Clone, Debug)]
pub(super) struct Shards {
    indexes: Arc<[Index]>,
    /// Each entry counts the samples up to and including those of its shard.
    ends: Vec<usize>,
    /// If only some samples are items, this lists them.
    kept: Option<Vec<usize>>,
}

impl Shards {
    /// Also returns the shards and samples that cannot be used.
    pub fn open(
        folder: &Path,
        pattern: Option<&str>,
        cache: Option<&Path>,
        columns: &Columns,
    ) -> Result<(Self, Vec<DroppedRow>)> {
        let (mut lookup, mut shards, mut dropped) = (Lookup::default(), Vec::new(), Vec::new());
        for shard in names::list(folder, pattern)? {
            match lookup.version(&shard)? {
                Some(version) => shards.push((shard, version)),
                None => dropped.push(DroppedRow::fault(&shard, None, "no such shard")),
            }
        }
        // Ranks that share a cache start at different shards, and so share the scanning.
        let first = (std::process::id() as usize).wrapping_mul(2_654_435_761) % shards.len().max(1);
        let announced = Once::new();
        let announce = || {
            if shards.len() >= MANY {
                let folder = folder.display();
                announced.call_once(|| tracing::info!("Indexing the new shards in {folder}, once"));
            }
        };
        let open = |number: usize| {
            let (shard, version) = &shards[(first + number) % shards.len()];
            Index::open(shard, version, cache, columns, announce)
        };
        let mut opened = std::thread::scope(|scope| {
            let all = Prefetcher::scoped(scope, 0..shards.len(), SCANNERS, 4 * SCANNERS, open);
            all.collect::<Result<Vec<_>>>()
        })?;
        opened.rotate_right(first);
        let (mut ends, mut total) = (Vec::new(), 0);
        for index in &mut opened {
            let faults = std::mem::take(&mut index.summary.faults).into_iter();
            dropped.extend(faults.map(|reason| DroppedRow::fault(&index.shard, None, reason)));
            total += index.summary.samples;
            ends.push(total);
        }
        Ok((Self { indexes: opened.into(), ends, kept: None }, dropped))
    }

    pub fn len(&self) -> usize {
        self.kept.as_ref().map_or(self.ends.last().copied().unwrap_or(0), Vec::len)
    }

    pub fn item(&self, item: usize) -> Result<Item> {
        let sample = self.kept.as_ref().map_or(item, |kept| kept[item]);
        let shard = self.ends.partition_point(|&end| end <= sample);
        let index = &self.indexes[shard];
        index.item(sample + index.summary.samples - self.ends[shard])
    }

    pub fn select(&mut self, mut items: Vec<usize>) {
        if let Some(kept) = &self.kept {
            items.iter_mut().for_each(|item| *item = kept[*item]);
        }
        self.kept = Some(items);
    }

    pub fn most_captions(&self) -> usize {
        self.indexes.iter().map(|index| index.summary.most_captions).max().unwrap_or(0)
    }

    pub fn have_only_images(&self) -> bool {
        self.indexes.iter().all(|index| index.summary.has_only_images)
    }

    pub fn add_to(&self, fingerprint: &mut Fingerprint) {
        self.indexes.iter().for_each(|index| fingerprint.add(&index.summary.fingerprint));
        for part in self.kept.iter().flat_map(|kept| kept.chunks(1 << 16)) {
            fingerprint.add(Vec::from_iter(part.iter().flat_map(|&it| (it as u64).to_le_bytes())));
        }
    }
}
