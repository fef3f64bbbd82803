//! Masks a pair of segments, which gives the sequence that the model sees.

use baton_stages::bert::Sequence;
use rand::Rng;
use rand::seq::index;
use rand_chacha::ChaCha8Rng;

use super::pairs::cut_to;
use super::{Pair, WordPieces};

/// Describes how a phase makes its sequences.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sampling {
    /// This is the run's seed.
    pub seed: u64,
    /// A sequence has at most this many tokens, with its three special ones.
    pub length: usize,
    /// At most this many tokens of a sequence are masked.
    pub most_masks: usize,
}

impl Sampling {
    /// `length` is never below this.
    pub const SHORTEST: usize = 8;

    /// Raises `length` to at least [`Self::SHORTEST`], and `most_masks` to at least 1.
    pub fn new(seed: u64, length: usize, most_masks: usize) -> Self {
        Self { seed, length: length.max(Self::SHORTEST), most_masks: most_masks.max(1) }
    }

    /// Returns how many tokens are masked in a sequence of this length.
    pub fn masks_in(&self, tokens: usize) -> usize {
        ((0.15 * tokens as f64).round_ties_even() as usize).clamp(1, self.most_masks)
    }

    /// Makes a masked sequence from a pair, which must have at least one token.
    pub(super) fn mask(
        &self,
        pair: Pair,
        pieces: &WordPieces,
        random: &mut ChaCha8Rng,
    ) -> Sequence {
        let [first, second] = &pair.segments;
        // A stored pair may have been made for a longer phase.
        let [kept_first, kept_second] =
            cut_to([0..first.len(), 0..second.len()], self.length - 3, random);
        let (first, second, separator) =
            (&first[kept_first], &second[kept_second], &[pieces.separator]);
        let mut ids = [&[pieces.class], first, separator, second, separator].concat();
        let chosen = index::sample(random, first.len() + second.len(), self.masks_in(ids.len()));
        let mut positions: Vec<_> =
            chosen.iter().map(|token| token + if token < first.len() { 1 } else { 2 }).collect();
        positions.sort_unstable();
        let hide = |position: usize| {
            let shown = match random.random_range(0..10) {
                0 => ids[position],
                1 => random.random_range(0..pieces.size() as u32),
                _ => pieces.mask,
            };
            (position, std::mem::replace(&mut ids[position], shown))
        };
        let masks = positions.into_iter().map(hide).collect();
        Sequence { ids, second_start: first.len() + 2, masks, is_random: pair.is_random }
    }
}
