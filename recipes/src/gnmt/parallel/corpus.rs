//! Holds the pairs that a model trains or is scored on, all in memory.

use std::path::{Path, PathBuf};

use baton_data::random::{Purpose, generator};
use baton_data::text::Lines;
use baton_data::{Error, Fingerprint, Result};
use rand::seq::SliceRandom;

use super::{MARKS, Sentences, Vocabulary, pieces};

/// Names two files in which the same line has a sentence and its translation.
#[derive(Debug, Clone)]
pub struct Files {
    /// The source's file comes first, and then the target's.
    pub paths: [PathBuf; 2],
    /// The delimiter separates pieces. It is not empty.
    pub delimiter: String,
    /// A pair is left out if a side is longer, with its two marks.
    pub max_length: usize,
}

/// Holds sentence pairs, numbered from 0 in the order of their lines.
#[derive(Debug)]
pub struct Corpus {
    sides: [Sentences; 2],
    /// These are the line numbers of the pairs that were kept.
    lines: Vec<usize>,
    /// These are the targets as text, one for each line, if they were asked for.
    references: Vec<String>,
    too_long: usize,
    one_sided: usize,
}

impl Files {
    /// Reads both files at once. `with_references` also keeps the targets as text, for scoring.
    pub fn read(&self, vocabularies: &[Vocabulary; 2], with_references: bool) -> Result<Corpus> {
        let side = |side: usize, look: &mut dyn FnMut(&str)| {
            let lines = Lines::open(&self.paths[side])?;
            Sentences::of_lines(lines, &vocabularies[side], &self.delimiter, look)
        };
        let mut references = Vec::new();
        let (source, target) = std::thread::scope(|scope| {
            let source = scope.spawn(|| side(0, &mut |_| ()));
            let target = side(1, &mut |line| {
                let reference = || pieces(line, &self.delimiter).collect::<Vec<_>>().join(" ");
                references.extend(with_references.then(reference));
            });
            (source.join().expect("reading does not panic"), target)
        });
        let sides = [source?, target?];
        let mut corpus = Corpus::of_sides(Default::default(), references);
        for line in 0..self.common_lines(&sides)? {
            match sides.each_ref().map(|side| side.length_of(line)) {
                [0, 0] => {}
                [0, _] | [_, 0] => corpus.one_sided += 1,
                [a, b] if a.max(b) + MARKS > self.max_length => corpus.too_long += 1,
                _ => corpus.lines.push(line),
            }
        }
        if corpus.is_empty() {
            let [source, target] = self.paths.each_ref().map(|path| path.display());
            return Err(Error::new(format!(
                "{source} and {target} have no pair to use: {} with a blank side, and {} over \
                 `max_length` ({}, which counts <S> and </S>). Raise it, or give other files",
                corpus.one_sided, corpus.too_long, self.max_length
            )));
        }
        Ok(Corpus { sides, ..corpus })
    }

    /// Returns the number of lines in both files, which may differ only in blank lines at their ends.
    fn common_lines(&self, sides: &[Sentences; 2]) -> Result<usize> {
        let filled = |side: &Sentences, path: &Path| {
            let last = (0..side.len()).rfind(|&line| side.length_of(line) > 0);
            let empty = "the corpus is empty; give a file with one sentence on each line";
            last.map(|last| last + 1).ok_or_else(|| Error::in_file(path, empty))
        };
        let lengths = [filled(&sides[0], &self.paths[0])?, filled(&sides[1], &self.paths[1])?];
        if lengths[0] == lengths[1] {
            return Ok(lengths[0]);
        }
        let [source, target] = self.paths.each_ref().map(|path| path.display());
        Err(Error::new(format!(
            "parallel files must have the same number of lines, but {source} has {} and {target} \
             has {}, without blank ones at the end. Each line of one must translate the same line \
             of the other",
            lengths[0], lengths[1]
        )))
    }
}

impl Corpus {
    /// Makes a corpus that keeps every line.
    pub(super) fn of_sides(sides: [Sentences; 2], references: Vec<String>) -> Self {
        Self { lines: (0..sides[0].len()).collect(), sides, references, too_long: 0, one_sided: 0 }
    }

    /// Returns the number of pairs.
    pub fn len(&self) -> usize {
        self.lines.len()
    }

    /// Tells whether there are no pairs, which is never true of a corpus that was read or generated.
    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Returns the ids of a pair's source and target.
    pub fn pair(&self, pair: usize) -> [Vec<u32>; 2] {
        self.sides.each_ref().map(|side| side.get(self.lines[pair]))
    }

    /// Returns the target's pieces with spaces between them, known to the vocabulary or not. It is
    /// `None` unless the corpus was made with references.
    pub fn reference(&self, pair: usize) -> Option<&str> {
        self.references.get(self.lines[pair]).map(String::as_str)
    }

    /// Hashes the pairs' ids and references, in order.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::default();
        for (pair, &line) in self.lines.iter().enumerate() {
            self.sides.iter().for_each(|side| fingerprint.add(side.bytes_of(line)));
            self.reference(pair).iter().for_each(|reference| fingerprint.add(reference));
        }
        fingerprint
    }

    /// Returns the most pieces of a source, and of a target.
    pub fn longest(&self) -> [usize; 2] {
        let longest = |side: &Sentences| self.lines.iter().map(|&line| side.length_of(line)).max();
        self.sides.each_ref().map(|side| longest(side).unwrap_or(0))
    }

    /// Lists every pair once, in an order that depends on the seed and the epoch alone.
    pub fn shuffled(&self, seed: u64, epoch: u64) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.len()).collect();
        order.shuffle(&mut generator(seed, Purpose::Order, [epoch, 0, 0]));
        order
    }

    /// Returns how many pairs were left out for their length.
    pub fn too_long(&self) -> usize {
        self.too_long
    }

    /// Returns how many pairs were left out because just one side was blank.
    pub fn one_sided(&self) -> usize {
        self.one_sided
    }

    /// Returns the share of the pieces that the vocabulary lacks, for the source and for the target.
    pub fn unknown_shares(&self) -> [f64; 2] {
        self.sides.each_ref().map(Sentences::unknown_share)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(texts: [&str; 2]) -> Result<Corpus> {
        let folder = tempfile::tempdir().unwrap();
        let paths = ["a.en", "a.de"].map(|name| folder.path().join(name));
        paths.iter().zip(texts).for_each(|(path, text)| std::fs::write(path, text).unwrap());
        let vocabulary = Vocabulary::of_pieces(["a", "b"].map(String::from).into());
        Files { paths, delimiter: " ".into(), max_length: 4 }
            .read(&[vocabulary.clone(), vocabulary], true)
    }

    #[test]
    fn pairs_stay_aligned_past_those_that_are_left_out() {
        let clean = ["a\na b a\n\n\nb b\n", "b\na\na\n\nc a\n"];
        let saved = ["\u{feff}a\r\na b a\r\n \r\n\r\n b  b", "b\r\na\r\na\r\n\r\nc a \r\n\r\n\r\n"];
        for texts in [clean, saved] {
            let corpus = read(texts).unwrap();
            assert_eq!((corpus.len(), corpus.too_long(), corpus.one_sided()), (2, 1, 1));
            assert_eq!(corpus.pair(1), [vec![5, 5], vec![3, 4]]);
            assert_eq!((corpus.reference(1), corpus.longest()), (Some("c a"), [2, 2]));
            assert_eq!(corpus.unknown_shares(), [0.0, 0.2]);
        }
    }

    #[test]
    fn files_that_give_no_aligned_pair_are_refused() {
        for (texts, cause) in [
            (["a\nb\n", "a\n"], "a.en has 2 and"),
            (["a\nb\n", "b\n\n"], "a.de has 1"),
            (["a\n", " \n"], "a.de: the corpus is empty"),
            (["a b a\n", "a\n"], "1 over `max_length` (4"),
        ] {
            let refusal = read(texts).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{refusal}");
        }
    }

    #[test]
    fn each_epoch_has_every_pair_in_an_order_of_its_own() {
        let corpus = read([&"a\n".repeat(50), &"b\n".repeat(50)]).unwrap();
        let mut order = corpus.shuffled(1, 2);
        assert_eq!(order, corpus.shuffled(1, 2));
        assert!(order != corpus.shuffled(1, 3) && order != corpus.shuffled(2, 2));
        order.sort_unstable();
        assert!(order.into_iter().eq(0..50));
    }
}
