//! Provides sentence pairs for translation, from two line-aligned files of pieces or from generated
//! strings.
//!
//! Sentences are token ids without the marks `<S>` and `</S>`, which the model adds.

mod corpus;
mod reversal;
mod sentences;
mod vocabulary;

pub use corpus::{Corpus, Files};
pub use reversal::Reversal;
pub use sentences::Sentences;
pub use vocabulary::Vocabulary;

/// The two marks count towards a limit on a sentence's length.
pub const MARKS: usize = 2;

/// Splits a line into pieces. Runs of the delimiter count as one, and blanks around a piece do not
/// count.
fn pieces<'a>(line: &'a str, delimiter: &'a str) -> impl Iterator<Item = &'a str> {
    line.split(delimiter).map(str::trim_ascii).filter(|piece| !piece.is_empty())
}
