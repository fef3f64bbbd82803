use std::path::{Path, PathBuf};

use tokenizers::{PostProcessor, TruncationParams};

use crate::{Error, Result};

/// Turns captions into token ids, as a Hugging Face `tokenizer.json` describes.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`, replacing its own truncation and padding settings.
    /// `max_length` counts the special tokens.
    pub fn open(path: &Path, max_length: usize) -> Result<Self> {
        let mut inner = tokenizers::Tokenizer::from_file(path)
            .map_err(|error| Error::in_file(path, format!("cannot read the tokenizer: {error}")))?;
        let special = inner.get_post_processor().map_or(0, |post| post.added_tokens(false));
        if max_length <= special {
            return Err(Error::new(format!(
                "`max_length` is {max_length}, which leaves no room for text beside the {special} \
                 special tokens of {}; raise it",
                path.display()
            )));
        }
        inner.set_encode_special_tokens(true);
        inner
            .with_padding(None)
            .with_truncation(Some(TruncationParams { max_length, ..Default::default() }))
            .map_err(|error| Error::in_file(path, error))?;
        Ok(Self { inner, path: path.to_owned() })
    }

    /// At most `max_length` ids, with the special tokens and without padding.
    /// A `[PAD]` or `[SEP]` typed in the caption is plain text.
    pub fn encode(&self, caption: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(caption, true).map_err(|error| {
            Error::in_file(&self.path, format!("cannot tokenise {caption:?}: {error}"))
        })?;
        Ok(encoding.get_ids().to_vec())
    }

    /// One more than the largest id: the rows that an embedding table needs.
    pub fn vocabulary_size(&self) -> usize {
        self.inner.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
    }
}
