//! Keeps a seeded part of a dataset's items.

use super::{Contents, Dataset, Split};
use crate::random::{Purpose, generator};
use crate::{Error, Result};

impl Dataset {
    /// Keeps a random `fraction` of the items, at least one, in their order. From 1 up, it keeps all.
    pub fn subsample(self, fraction: f64, seed: u64) -> Self {
        let count = (self.len() as f64 * fraction).round() as usize;
        self.keep_at_most(count.max(1), seed)
    }

    /// Sets `count` items aside, always the same ones. Inference gets those, and training the others.
    pub fn hold_out(self, count: usize, split: Split) -> Result<Self> {
        let len = self.len();
        if !(1..len).contains(&count) {
            return Err(Error::new(format!(
                "`hold_out` is {count}, and the dataset has only {len} items"
            )));
        }
        let held_out = drawn(len, count, 0);
        Ok(self.select(match split {
            Split::Training => {
                (0..len).filter(|item| held_out.binary_search(item).is_err()).collect()
            }
            Split::Inference => held_out,
        }))
    }

    pub(super) fn keep_at_most(self, count: usize, seed: u64) -> Self {
        let len = self.len();
        if count >= len { self } else { self.select(drawn(len, count, seed)) }
    }

    fn select(mut self, kept: Vec<usize>) -> Self {
        match &mut self.contents {
            Contents::Files { items, .. } => *items = items.select(&kept),
            Contents::Shards(shards) => shards.select(kept),
            Contents::Uncaptioned(all) => {
                *all = kept.iter().map(|&item| all[item].clone()).collect()
            }
            Contents::Synthetic { len } => *len = kept.len(),
        }
        self
    }
}

/// Returns `count` rising numbers below `len`.
fn drawn(len: usize, count: usize, seed: u64) -> Vec<usize> {
    let mut random = generator(seed, Purpose::Subsample, [0; 3]);
    let mut drawn = rand::seq::index::sample(&mut random, len, count).into_vec();
    drawn.sort_unstable();
    drawn
}
