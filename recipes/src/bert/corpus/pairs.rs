//! Draws pairs of segments from tokenised documents, as the published trainer's data was drawn.

use std::ops::Range;
use std::sync::Arc;

use baton_data::Result;
use rand::Rng;
use rand_chacha::ChaCha8Rng;

use super::{Pair, WordPieces};

const SENTENCES_AT_ONCE: usize = 4096;
/// This share of the documents gets a shorter target, of at least `SHORTEST_TARGET` tokens.
const SHORT_SHARE: f64 = 0.1;
const SHORTEST_TARGET: usize = 5;
const TRIES_FOR_ANOTHER_DOCUMENT: usize = 10;

/// Holds tokenised documents. No sentence and no document is empty.
#[derive(Default)]
pub struct Documents {
    tokens: Vec<u32>,
    /// Each document's list says where its sentences start among the tokens, and then where it ends.
    bounds: Vec<Vec<usize>>,
}

impl Documents {
    pub fn is_empty(&self) -> bool {
        self.bounds.is_empty()
    }
}

pub struct Tokenising<'a> {
    pieces: &'a WordPieces,
    waiting: Vec<String>,
    /// This tells for each waiting sentence whether a document has ended before it.
    follows_an_end: Vec<bool>,
    has_ended: bool,
    done: Documents,
}

impl<'a> Tokenising<'a> {
    pub fn new(pieces: &'a WordPieces) -> Self {
        let (waiting, follows_an_end, done) = Default::default();
        Self { pieces, waiting, follows_an_end, has_ended: true, done }
    }

    pub fn add(&mut self, sentence: String) -> Result<()> {
        self.waiting.push(sentence);
        self.follows_an_end.push(std::mem::take(&mut self.has_ended));
        if self.waiting.len() >= SENTENCES_AT_ONCE { self.flush() } else { Ok(()) }
    }

    pub fn end_document(&mut self) {
        self.has_ended = true;
    }

    pub fn finish(mut self) -> Result<Documents> {
        self.flush()?;
        self.done.bounds.retain(|bounds| bounds.len() > 1);
        Ok(self.done)
    }

    fn flush(&mut self) -> Result<()> {
        let Documents { tokens, bounds } = &mut self.done;
        let sentences = self.pieces.encode(std::mem::take(&mut self.waiting))?;
        for (ids, starts_document) in sentences.iter().zip(self.follows_an_end.drain(..)) {
            bounds.extend(starts_document.then(|| vec![tokens.len()]));
            tokens.extend(ids);
            let document = bounds.last_mut().expect("the first sentence starts one");
            document.extend((!ids.is_empty()).then_some(tokens.len()));
        }
        Ok(())
    }
}

pub struct Pairs {
    documents: Arc<Documents>,
    drawn: Vec<([Range<usize>; 2], bool)>,
}

impl Pairs {
    /// Draws pairs from each document, `passes` times. `length` counts the three special tokens, and
    /// is at least 8.
    pub fn draw(
        documents: Arc<Documents>,
        length: usize,
        passes: usize,
        random: &mut ChaCha8Rng,
    ) -> Self {
        let count = documents.bounds.len();
        let mut pairs = Self { documents, drawn: Vec::new() };
        for document in (0..passes).flat_map(|_| 0..count) {
            pairs.draw_from(document, length - 3, random);
        }
        pairs
    }

    pub fn len(&self) -> usize {
        self.drawn.len()
    }

    pub fn get(&self, index: usize) -> Pair {
        let (ranges, is_random) = self.drawn[index].clone();
        Pair { segments: ranges.map(|range| self.documents.tokens[range].to_vec()), is_random }
    }

    fn draw_from(&mut self, document: usize, budget: usize, random: &mut ChaCha8Rng) {
        let all = &self.documents.bounds;
        let target = match random.random_bool(SHORT_SHARE) {
            true => random.random_range(SHORTEST_TARGET..=budget),
            false => budget,
        };
        let mut rest = &all[document][..];
        while rest.len() > 1 {
            let gathered = sentences_reaching(rest, target);
            let in_first = random.random_range(1..gathered.max(2));
            let first = rest[0]..rest[in_first];
            let is_random = gathered == 1 || random.random_bool(0.5);
            let second = if is_random {
                let mut tries =
                    (0..TRIES_FOR_ANOTHER_DOCUMENT).map(|_| random.random_range(0..all.len()));
                let other = &all[tries.find(|&other| other != document).unwrap_or(document)];
                let other = &other[random.random_range(0..other.len() - 1)..];
                other[0]..other[sentences_reaching(other, target.saturating_sub(first.len()))]
            } else {
                rest[in_first]..rest[gathered]
            };
            rest = &rest[if is_random { in_first } else { gathered }..];
            self.drawn.push((cut_to([first, second], budget, random), is_random));
        }
    }
}

/// Returns how many of these sentences it takes to have that many tokens: at least one, and at most all.
fn sentences_reaching(bounds: &[usize], tokens: usize) -> usize {
    bounds.partition_point(|&bound| bound < bounds[0] + tokens).clamp(1, bounds.len() - 1)
}

/// Drops tokens from either end of the longer segment.
pub fn cut_to(
    mut segments: [Range<usize>; 2],
    budget: usize,
    random: &mut ChaCha8Rng,
) -> [Range<usize>; 2] {
    while segments[0].len() + segments[1].len() > budget {
        let longer = usize::from(segments[0].len() <= segments[1].len());
        match random.random_bool(0.5) {
            true => segments[longer].start += 1,
            false => segments[longer].end -= 1,
        }
    }
    segments
}
