//! Prepares text for BERT: corpora in shards, pairs of segments, and their masks.
//!
//! Only one shard of a corpus is in memory at a time. A [`Mix`] is one epoch over several corpora, and
//! each of its updates is a pure function of the seed, the epoch and the position.

mod arrays;
mod generated;
mod masks;
mod mix;
mod pairs;
mod plain;
#[cfg(test)]
mod tests;
mod word_pieces;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use arrays::Arrays;
use baton_data::{Error, Fingerprint, Result, storage};
use baton_stages::bert::Sequence;
pub use masks::Sampling;
pub use mix::{Mix, held_out};
use pairs::{Documents, Pairs};
use rand_chacha::ChaCha8Rng;
pub use word_pieces::WordPieces;

/// About this much text makes a shard. 500 of them hold English Wikipedia.
const SHARD_BYTES: u64 = 32 << 20;

/// A corpus is a body of text, in shards.
pub struct Corpus {
    shards: Vec<Shard>,
    fingerprint: Fingerprint,
    /// This caches the last text that was tokenised, with its shard's number. A small corpus has no
    /// other.
    tokenised: Mutex<Option<(usize, Arc<Documents>)>>,
}

enum Shard {
    Plain(plain::Shard),
    /// A published shard is a folder of `.npy` files.
    Arrays(PathBuf),
    Generated(u64),
}

/// Holds two segments as token ids.
#[derive(Debug, PartialEq)]
struct Pair {
    segments: [Vec<u32>; 2],
    is_random: bool,
}

/// Holds the pairs of one shard.
enum Loaded {
    Drawn(Pairs),
    Stored(Arrays),
}

impl Corpus {
    /// Opens a text file or a folder of them, or a folder of published shards. Text is read through
    /// once, to check it and to find its shards.
    pub fn open(path: &Path) -> Result<Self> {
        Self::in_shards_of(path, SHARD_BYTES)
    }

    /// Generates short documents in the words of [`WordPieces::generated`]. Each seed gives others.
    pub fn generated(seed: u64) -> Self {
        let fingerprint = Fingerprint::of(seed.to_le_bytes());
        Self { shards: vec![Shard::Generated(seed)], fingerprint, tokenised: Mutex::default() }
    }

    /// Returns a hash of all of the text, or of the published shards' names and a sample of their
    /// contents.
    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint.clone()
    }

    /// Returns the number of shards.
    pub fn shards(&self) -> usize {
        self.shards.len()
    }

    /// Returns the number of sentences, if the corpus is made of text files.
    pub fn sentences(&self) -> Option<u64> {
        let count = |shard: &Shard| {
            if let Shard::Plain(text) = shard { Some(text.sentences) } else { None }
        };
        self.shards.iter().map(count).sum()
    }

    /// Reads every stored pair, which opening does not.
    pub fn check(&self, pieces: &WordPieces) -> Result<()> {
        for shard in &self.shards {
            if let Shard::Arrays(folder) = shard {
                let arrays = Arrays::read(folder)?;
                (0..arrays.len()).try_for_each(|index| arrays.pair(index, pieces).map(drop))?;
            }
        }
        Ok(())
    }

    fn in_shards_of(path: &Path, bytes: u64) -> Result<Self> {
        let files = storage::files(path).map_err(|error| Error::in_file(path, error))?;
        let folders = arrays::folders(&files)?;
        let (shards, fingerprint): (Vec<_>, _) = if folders.is_empty() {
            let (shards, fingerprint) = plain::shards(&files, bytes)?;
            (shards.into_iter().map(Shard::Plain).collect(), fingerprint)
        } else {
            let tokens = Vec::from_iter(folders.iter().map(|folder| folder.join(arrays::TOKENS)));
            let fingerprint = Fingerprint::of_files(path, &tokens)?;
            (folders.into_iter().map(Shard::Arrays).collect(), fingerprint)
        };
        if shards.is_empty() {
            return Err(Error::in_file(
                path,
                "the corpus is empty. Give text files with a sentence of three or more words on each \
                 line, or folders of .npy shards",
            ));
        }
        Ok(Self { shards, fingerprint, tokenised: Mutex::default() })
    }

    /// Loads a shard's pairs. It goes through text `passes` times, for sequences of up to `length`
    /// tokens.
    fn load(
        &self,
        shard: usize,
        pieces: &WordPieces,
        [length, passes]: [usize; 2],
        random: &mut ChaCha8Rng,
    ) -> Result<Loaded> {
        let mut tokenised = self.tokenised.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let known = tokenised.take().filter(|(number, _)| *number == shard);
        let documents = match (known, &self.shards[shard]) {
            (_, Shard::Arrays(folder)) => return Ok(Loaded::Stored(Arrays::read(folder)?)),
            (Some((_, documents)), _) => documents,
            (None, Shard::Plain(text)) => Arc::new(text.tokenise(pieces)?),
            (None, &Shard::Generated(seed)) => Arc::new(generated::documents(seed, pieces)?),
        };
        *tokenised = Some((shard, documents.clone()));
        Ok(Loaded::Drawn(Pairs::draw(documents, length, passes, random)))
    }
}

impl Loaded {
    fn len(&self) -> usize {
        match self {
            Self::Drawn(pairs) => pairs.len(),
            Self::Stored(arrays) => arrays.len(),
        }
    }

    fn pair(&self, index: usize, pieces: &WordPieces) -> Result<Pair> {
        match self {
            Self::Drawn(pairs) => Ok(pairs.get(index)),
            Self::Stored(arrays) => arrays.pair(index, pieces),
        }
    }
}
