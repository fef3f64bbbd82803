//! Stores a file's lines as token ids, in one or two bytes each for all but rare pieces.

use std::fs::File;
use std::os::unix::fs::FileTypeExt;
use std::path::Path;

use baton_data::text::Lines;
use baton_data::{Error, Result};

use super::{Vocabulary, pieces};

/// Holds the sentences of a text, one for each line, blank ones too.
#[derive(Debug, Default)]
pub struct Sentences {
    /// Each byte has seven bits of an id, from the lowest. The top bit says that more follow.
    bytes: Vec<u8>,
    ends: Vec<usize>,
    pieces: u64,
    unknown: u64,
}

impl Sentences {
    /// Reads a file or a pipe to its end. Without a path, it reads standard input.
    pub fn read(path: Option<&Path>, vocabulary: &Vocabulary, delimiter: &str) -> Result<Self> {
        let lines = match path {
            Some(pipe) if pipe.metadata().is_ok_and(|it| it.file_type().is_fifo()) => {
                let file = File::open(pipe).map_err(|error| Error::in_file(pipe, error))?;
                Lines::of_reader(pipe, file)
            }
            Some(path) => Lines::open(path)?,
            None => Lines::of_reader(Path::new("standard input"), std::io::stdin()),
        };
        Self::of_lines(lines, vocabulary, delimiter, |_| ())
    }

    /// Reads all lines, and shows each to `look`.
    pub(super) fn of_lines(
        mut lines: Lines,
        vocabulary: &Vocabulary,
        delimiter: &str,
        mut look: impl FnMut(&str),
    ) -> Result<Self> {
        let mut sentences = Self::default();
        while let Some(line) = lines.next_line()? {
            look(line);
            sentences.push(pieces(line, delimiter).map(|piece| vocabulary.id(piece)));
        }
        sentences.bytes.shrink_to_fit();
        sentences.ends.shrink_to_fit();
        Ok(sentences)
    }

    /// Returns the number of lines.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Returns the ids of a line. Lines count from 0.
    pub fn get(&self, line: usize) -> Vec<u32> {
        let id = |bytes: &[u8]| bytes.iter().rfold(0, |id, byte| id << 7 | u32::from(byte & 0x7f));
        self.bytes_of(line).split_inclusive(|&byte| byte < 0x80).map(id).collect()
    }

    /// Returns the share of the pieces that the vocabulary lacks.
    pub fn unknown_share(&self) -> f64 {
        self.unknown as f64 / self.pieces.max(1) as f64
    }

    /// Returns the number of a line's pieces.
    pub fn length_of(&self, line: usize) -> usize {
        self.bytes_of(line).iter().filter(|&&byte| byte < 0x80).count()
    }

    pub(super) fn push(&mut self, ids: impl Iterator<Item = u32>) {
        for mut id in ids {
            self.pieces += 1;
            self.unknown += u64::from(id == Vocabulary::UNKNOWN);
            while id >= 0x80 {
                self.bytes.push(id as u8 | 0x80);
                id >>= 7;
            }
            self.bytes.push(id as u8);
        }
        self.ends.push(self.bytes.len());
    }

    pub(super) fn bytes_of(&self, line: usize) -> &[u8] {
        &self.bytes[line.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[line]]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_of_every_width_come_back() {
        let lines = [vec![], vec![4, 127, 128, 16383, 16384, 1 << 20], vec![], vec![3, 256]];
        let mut sentences = Sentences::default();
        lines.iter().for_each(|ids| sentences.push(ids.iter().copied()));
        for (line, ids) in lines.iter().enumerate() {
            assert_eq!((&sentences.get(line), sentences.length_of(line)), (ids, ids.len()));
        }
        assert_eq!((sentences.bytes.len(), sentences.unknown_share()), (15, 1.0 / 8.0));
    }
}
