//! An epoch takes one shard of each corpus, and each of its updates draws on one of those shards.

use std::ops::Range;
use std::sync::Arc;

use baton_data::random::{Purpose, generator};
use baton_data::{Result, Stream};
use rand::seq::SliceRandom;

use super::{Corpus, Loaded, Sampling, Sequence, WordPieces};

/// An epoch goes through a shard's text this many times, with other pairs each time.
const PASSES: usize = 6;
/// This many updates are made in advance, unless there are more workers.
const AHEAD: usize = 2;
/// The held-out pairs are seeded with this in place of an epoch's number.
const HELD_OUT: u64 = u64::MAX;

/// Holds the updates of one epoch. Positions count its samples, in the order in which they are
/// trained on.
pub struct Mix {
    /// Each shard comes with the order of its pairs.
    shards: Vec<(Loaded, Vec<usize>)>,
    updates: Vec<Update>,
    pieces: Arc<WordPieces>,
    sampling: Sampling,
    epoch: u64,
}

struct Update {
    positions: Range<usize>,
    corpus: usize,
    /// This is an index into the order of the shard's pairs.
    first_pair: usize,
}

impl Mix {
    /// Loads shard `epoch`, modulo their number, of each corpus. Each gives as many whole updates of
    /// `batch` pairs as it has, or one short one.
    pub fn open(
        corpora: &[Arc<Corpus>],
        pieces: &Arc<WordPieces>,
        sampling: Sampling,
        epoch: u64,
        batch: usize,
    ) -> Result<Self> {
        let (mut shards, mut updates) = (Vec::new(), Vec::new());
        let (Sampling { seed, length, .. }, mut position) = (sampling, 0);
        for (index, corpus) in corpora.iter().enumerate() {
            let mut random = generator(seed, Purpose::Pairs, [length as u64, epoch, index as u64]);
            let shard = (epoch % corpus.shards() as u64) as usize;
            let loaded = corpus.load(shard, pieces, [length, PASSES], &mut random)?;
            let mut order: Vec<_> = (0..loaded.len()).collect();
            order.shuffle(&mut random);
            let size = batch.min(order.len());
            let update =
                |number| Update { positions: 0..size, corpus: index, first_pair: number * size };
            updates.extend((0..order.len() / size).map(update));
            shards.push((loaded, order));
        }
        updates.shuffle(&mut generator(seed, Purpose::Mixing, [length as u64, epoch, 0]));
        for Update { positions, .. } in &mut updates {
            *positions = position..position + positions.len();
            position = positions.end;
        }
        Ok(Self { shards, updates, pieces: pieces.clone(), sampling, epoch })
    }

    /// Returns the number of positions, which is at least one.
    pub fn samples(&self) -> usize {
        self.updates.last().map_or(0, |update| update.positions.end)
    }

    /// Yields the updates from position `from` on. If that falls within an update, it yields the rest
    /// of it.
    pub fn updates(self: Arc<Self>, from: usize, workers: usize) -> Stream<Vec<Sequence>> {
        let first = self.updates.partition_point(|update| update.positions.end <= from);
        Stream::new(first..self.updates.len(), workers, AHEAD.max(workers), move |number| {
            let Update { positions, corpus, first_pair } = &self.updates[number];
            let (Sampling { seed, length, .. }, (loaded, order)) =
                (self.sampling, &self.shards[*corpus]);
            let masked = |(position, &pair): (usize, &usize)| {
                let place = [length as u64, self.epoch, position as u64];
                let random = &mut generator(seed, Purpose::Masks, place);
                Ok(self.sampling.mask(loaded.pair(pair, &self.pieces)?, &self.pieces, random))
            };
            let samples = positions.clone().zip(&order[*first_pair..]);
            samples.filter(|&(position, _)| position >= from).map(masked).collect()
        })
    }
}

/// Returns up to `most` sequences for validation, from one pass over the first shards. They are the
/// same at every call, and under every seed.
pub fn held_out(
    corpus: &Corpus,
    pieces: &WordPieces,
    sampling: Sampling,
    most: usize,
) -> Result<Vec<Sequence>> {
    let mut sequences = Vec::new();
    for shard in 0..corpus.shards() {
        let random =
            &mut generator(0, Purpose::Pairs, [sampling.length as u64, HELD_OUT, shard as u64]);
        let loaded = corpus.load(shard, pieces, [sampling.length, 1], random)?;
        let mut order: Vec<_> = (0..loaded.len()).collect();
        order.shuffle(random);
        for pair in order.into_iter().take(most - sequences.len()) {
            sequences.push(sampling.mask(loaded.pair(pair, pieces)?, pieces, random));
        }
        if sequences.len() == most {
            break;
        }
    }
    Ok(sequences)
}
