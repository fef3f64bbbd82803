//! Generates a task that only a working attention solves: to give a string back in reverse.

use std::ops::RangeInclusive;

use baton_data::Split;
use baton_data::random::{Purpose, generator};
use rand::Rng;

use super::{Corpus, Sentences, Vocabulary};

/// Describes random strings of the symbols `0`, `1` and so on, each with its reverse.
#[derive(Debug, Clone)]
pub struct Reversal {
    /// This many pairs are generated. There is at least one.
    pub pairs: usize,
    /// The alphabet has this many symbols. There are at least two.
    pub symbols: usize,
    /// The lengths count symbols, and are at least 1.
    pub lengths: RangeInclusive<usize>,
}

impl Reversal {
    /// Returns the vocabulary, which both sides share.
    pub fn vocabulary(&self) -> Vocabulary {
        Vocabulary::of_pieces((0..self.symbols).map(|symbol| symbol.to_string()).collect())
    }

    /// Generates a split. No string is in both: those whose sum is a multiple of the number of
    /// symbols are for inference, which also has references.
    pub fn generate(&self, seed: u64, split: Split) -> Corpus {
        let (vocabulary, is_held_out) = (self.vocabulary(), split == Split::Inference);
        let ids: Vec<_> =
            (0..self.symbols).map(|symbol| vocabulary.id(&symbol.to_string())).collect();
        let mut random = generator(seed, Purpose::Synthetic, [is_held_out.into(), 0, 0]);
        let ([mut sources, mut targets], mut references) =
            (<[Sentences; 2]>::default(), Vec::new());
        for _ in 0..self.pairs {
            let length = random.random_range(self.lengths.clone());
            let mut string: Vec<_> =
                (1..length).map(|_| random.random_range(0..ids.len())).collect();
            let remainder = if is_held_out { 0 } else { random.random_range(1..ids.len()) };
            let sum = string.iter().sum::<usize>() % ids.len();
            string.push((remainder + ids.len() - sum) % ids.len());
            let reversed: Vec<_> = string.iter().rev().map(|&symbol| ids[symbol]).collect();
            sources.push(reversed.iter().rev().copied());
            targets.push(reversed.iter().copied());
            references.extend(is_held_out.then(|| vocabulary.decode(&reversed, " ")));
        }
        Corpus::of_sides([sources, targets], references)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn targets_are_reversed_sources_and_the_splits_share_out_all_strings() {
        let reversal = Reversal { pairs: 1000, symbols: 3, lengths: 2..=3 };
        let [training, held_out] = [Split::Training, Split::Inference].map(|split| {
            let corpus = reversal.generate(7, split);
            let source = |pair| {
                let [source, target] = corpus.pair(pair);
                assert!(source.iter().eq(target.iter().rev()));
                source
            };
            (0..corpus.len()).map(source).collect::<HashSet<_>>()
        });
        assert_eq!((training.len(), held_out.len()), (6 + 18, 3 + 9));
        assert!(training.is_disjoint(&held_out));
    }
}
