//! From a pair to the sequence that the model sees.

use rand::Rng;
use rand::seq::index;
use rand_chacha::ChaCha8Rng;

use super::pairs::cut_to;
use super::{Pair, WordPieces};

/// How a phase makes its sequences.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct Sampling {
    /// The run's.
    pub seed: u64,
    /// The most tokens in a sequence, with its three special ones.
    pub length: usize,
    /// The most that are masked in one.
    pub most_masks: usize,
}

/// `[CLS] A [SEP] B [SEP]`, with some tokens hidden.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Masked {
    /// As the model sees them.
    pub ids: Vec<u32>,
    /// Where B starts.
    pub second_start: usize,
    /// Each position that is to be predicted, in order, with its true id.
    pub masks: Vec<(usize, u32)>,
    /// Whether B is from elsewhere, and does not follow A.
    pub is_random: bool,
}

impl Sampling {
    /// The shortest `length`.
    pub const SHORTEST: usize = 8;

    /// `length` is raised to [`Self::SHORTEST`], and `most_masks` to 1.
    pub fn new(seed: u64, length: usize, most_masks: usize) -> Self {
        Self { seed, length: length.max(Self::SHORTEST), most_masks: most_masks.max(1) }
    }

    /// How many are masked in a sequence of this many tokens.
    pub fn masks_in(&self, tokens: usize) -> usize {
        ((0.15 * tokens as f64).round_ties_even() as usize).clamp(1, self.most_masks)
    }

    /// The pair has at least one token.
    pub(super) fn mask(&self, pair: Pair, pieces: &WordPieces, random: &mut ChaCha8Rng) -> Masked {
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
        Masked { ids, second_start: first.len() + 2, masks, is_random: pair.is_random }
    }
}
