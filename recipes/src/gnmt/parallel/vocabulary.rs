//! Numbers a list of pieces, after the four special tokens.

use std::collections::HashMap;
use std::path::Path;

use baton_data::text::Lines;
use baton_data::{Error, Result};

const FIRST_PIECE: u32 = 4;
const MAX_PIECES: usize = 1 << 20;

/// Turns pieces into ids and back.
#[derive(Debug, Clone)]
pub struct Vocabulary {
    pieces: Vec<String>,
    ids: HashMap<String, u32>,
}

impl Vocabulary {
    /// This is the id of `</S>`.
    pub const END: u32 = 1;
    /// This is the id of `<S>`.
    pub const START: u32 = 2;
    /// Every piece that is not listed gets this id.
    pub(super) const UNKNOWN: u32 = 3;

    /// Reads a piece from each line that is not blank. What follows a tab is ignored. No piece may
    /// hold the `delimiter` of the texts, since it could never be found there.
    pub fn read(path: &Path, delimiter: &str) -> Result<Self> {
        let (mut lines, mut pieces) = (Lines::open(path)?, Vec::new());
        while let Some(line) = lines.next_line()? {
            let piece = line.split('\t').next().unwrap_or_default().trim_ascii();
            let problem = if piece.contains(delimiter) {
                format!(
                    "`{piece:.40}` holds the delimiter {delimiter:?}, so it is more than a piece; put \
                     one piece on each line, and a tab before any count"
                )
            } else if pieces.len() == MAX_PIECES && !piece.is_empty() {
                format!("the limit is {MAX_PIECES} pieces")
            } else {
                pieces.extend((!piece.is_empty()).then(|| piece.to_owned()));
                continue;
            };
            return Err(Error::at_line(path, lines.place().lines, problem));
        }
        if pieces.is_empty() {
            let problem = "the vocabulary is empty; list one piece on each line";
            return Err(Error::in_file(path, problem));
        }
        Ok(Self::of_pieces(pieces))
    }

    /// Numbers the pieces. If one is listed twice, the later id counts.
    pub(super) fn of_pieces(pieces: Vec<String>) -> Self {
        Self { ids: pieces.iter().cloned().zip(FIRST_PIECE..).collect(), pieces }
    }

    /// Returns the number of ids, the special ones included.
    pub fn size(&self) -> usize {
        FIRST_PIECE as usize + self.pieces.len()
    }

    /// Returns the contents of a file from which [`Self::read`] gives the same ids.
    pub fn to_text(&self) -> String {
        self.pieces.iter().flat_map(|piece| [piece, "\n"]).collect()
    }

    /// Joins the pieces with the `delimiter` between them. The marks and padding are left out, and an
    /// id past the list, which only fills the model's table, is `<UNK>`.
    pub fn decode(&self, ids: &[u32], delimiter: &str) -> String {
        let piece = |id: &u32| {
            let listed = id.checked_sub(FIRST_PIECE).and_then(|at| self.pieces.get(at as usize));
            listed.map_or("<UNK>", String::as_str)
        };
        let shown = ids.iter().filter(|&&id| id >= Self::UNKNOWN);
        shown.map(piece).collect::<Vec<_>>().join(delimiter)
    }

    pub(super) fn id(&self, piece: &str) -> u32 {
        self.ids.get(piece).copied().unwrap_or(Self::UNKNOWN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Vocabulary> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Vocabulary::read(file.path(), " ")
    }

    #[test]
    fn pieces_are_numbered_from_four_however_the_file_was_saved() {
        for text in ["the\nhou@@\nse\n", "\u{feff}the\t90\r\n\r\nhou@@ \r\nse\t1\r\n\r\n"] {
            let vocabulary = read(text).unwrap();
            assert_eq!(
                ["the", "hou@@", "se", "The"].map(|piece| vocabulary.id(piece)),
                [4, 5, 6, 3]
            );
            assert_eq!(vocabulary.to_text(), "the\nhou@@\nse\n");
            assert_eq!(vocabulary.decode(&[2, 5, 0, 6, 3, 7, 1], " "), "hou@@ se <UNK> <UNK>");
        }
    }

    #[test]
    fn counts_after_a_space_and_an_empty_list_are_refused() {
        let refusal = |text| read(text).unwrap_err().to_string();
        assert!(refusal("the\nof 90\n").contains("line 2: `of 90` holds the delimiter"));
        assert!(refusal("\n\n").contains("the vocabulary is empty"));
    }
}
