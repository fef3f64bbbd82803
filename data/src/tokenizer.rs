use std::path::{Path, PathBuf};

use tokenizers::{PaddingParams, PaddingStrategy, PostProcessor, TruncationParams};

use crate::{Error, Result, model_file, storage, word_list};

/// Holds a Hugging Face `tokenizer.json`.
pub struct TokenizerFile {
    /// These are the file's contents.
    pub json: Vec<u8>,
    /// The contents were read or made from this file.
    pub path: PathBuf,
}

impl TokenizerFile {
    /// Reads the `tokenizer.json` of a folder or a hub model, or else makes one from its `vocab.txt`.
    pub fn of_model(model: &str) -> Result<Self> {
        let path = model_file(model, "tokenizer.json").or_else(|absent| {
            let list = model_file(model, "vocab.txt")
                .map_err(|_| Error::new(format!("{absent}\nA vocab.txt would serve too")))?;
            // This fetches the settings into the list's folder, if the model has any.
            let _ = model_file(model, word_list::SETTINGS);
            Ok(list)
        });
        Self::read(&path?)
    }

    /// Reads a tokenizer. A file with any other ending than `.json` is a list of WordPiece tokens.
    pub fn read(path: &Path) -> Result<Self> {
        let json = match path.extension().is_some_and(|end| end == "json") {
            true => storage::read(path).map_err(|error| unreadable(path, error))?,
            false => word_list::read(path)?.to_string().into_bytes(),
        };
        Ok(Self { json, path: path.to_owned() })
    }

    /// Returns a tokenizer that neither pads nor truncates, and that takes a typed special token as
    /// plain text.
    pub fn parse(&self) -> Result<tokenizers::Tokenizer> {
        let fault = |error| unreadable(&self.path, error);
        let mut tokenizer = tokenizers::Tokenizer::from_bytes(&self.json).map_err(fault)?;
        tokenizer.set_encode_special_tokens(true);
        tokenizer.with_padding(None).with_truncation(None).map_err(fault)?;
        Ok(tokenizer)
    }
}

/// Returns one more than the largest id.
pub fn vocabulary_size(tokenizer: &tokenizers::Tokenizer) -> usize {
    tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1)
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::in_file(path, format!("cannot read the tokenizer: {cause}"))
}

/// Turns captions into token ids, as a Hugging Face `tokenizer.json` describes.
#[derive(Clone)]
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    path: PathBuf,
}

impl Tokenizer {
    /// Reads a file as [`TokenizerFile::read`] does.
    pub fn open(path: &Path, max_length: usize) -> Result<Self> {
        Self::new(&TokenizerFile::read(path)?, max_length)
    }

    /// Replaces the file's own truncation and padding settings. `max_length` counts the special tokens.
    pub fn new(file: &TokenizerFile, max_length: usize) -> Result<Self> {
        let (mut inner, path) = (file.parse()?, &file.path);
        let special = inner.get_post_processor().map_or(0, |post| post.added_tokens(false));
        if max_length <= special {
            return Err(Error::new(format!(
                "`max_length` is {max_length}, which leaves no room for text beside the {special} \
                 special tokens of {}; raise it",
                path.display()
            )));
        }
        let truncation = TruncationParams { max_length, ..Default::default() };
        inner.with_truncation(Some(truncation)).map_err(|error| Error::in_file(path, error))?;
        Ok(Self { inner, path: path.to_owned() })
    }

    /// Has every caption filled up to `max_length` with this id.
    #[must_use]
    pub fn padded_with(mut self, pad_id: u32) -> Self {
        let length = self.inner.get_truncation().map_or(0, |it| it.max_length);
        let strategy = PaddingStrategy::Fixed(length);
        self.inner.with_padding(Some(PaddingParams { strategy, pad_id, ..Default::default() }));
        self
    }

    /// Returns a token's id, if the tokenizer has it.
    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// Returns at most `max_length` ids, with the special tokens. A `[PAD]` or
    /// `[SEP]` typed in the caption is plain text.
    pub fn encode(&self, caption: &str) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(caption, true).map_err(|error| {
            Error::in_file(&self.path, format!("cannot tokenise {caption:?}: {error}"))
        })?;
        Ok(encoding.get_ids().to_vec())
    }

    /// Returns one more than the largest id, which is the number of rows that an embedding table needs.
    pub fn vocabulary_size(&self) -> usize {
        vocabulary_size(&self.inner)
    }
}
