use std::path::{Path, PathBuf};

use tokenizers::Tokenizer;

use super::generated;
use crate::{Error, Result, TokenizerFile, word_list};

const SPECIAL: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

/// BERT's vocabulary and tokenizer.
pub struct WordPieces {
    tokenizer: Tokenizer,
    source: PathBuf,
    size: usize,
    pub(super) class: u32,
    pub(super) separator: u32,
    pub(super) mask: u32,
}

impl WordPieces {
    /// `name` is a hub model, a `tokenizer.json`, a `vocab.txt`, or a folder with one of those.
    pub fn open(name: &str) -> Result<Self> {
        let given = Path::new(name);
        let is_file = given.extension().is_some_and(|end| end == "txt" || end == "json");
        let TokenizerFile { json, path } = match is_file || given.is_file() {
            true => TokenizerFile::read(given)?,
            false => TokenizerFile::of_model(name)?,
        };
        Self::new(json, &path)
    }

    /// That of [`Corpus::generated`](super::Corpus::generated).
    pub fn generated() -> Self {
        let tokens = SPECIAL.into_iter().chain(generated::words()).map(str::to_owned).collect();
        let source = Path::new("the generated vocabulary");
        let description = word_list::describe(tokens, source).expect("it has the special tokens");
        Self::new(description.to_string(), source).expect("it is sound")
    }

    /// One more than the largest id.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The id of `[MASK]`.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// A `tokenizer.json` that gives the same ids.
    pub fn to_json(&self) -> Result<String> {
        self.tokenizer.to_string(false).map_err(|error| Error::in_file(&self.source, error))
    }

    pub(super) fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// On all cores, with no special tokens: a `[MASK]` typed in a sentence is plain text.
    pub(super) fn encode(&self, sentences: Vec<String>) -> Result<Vec<Vec<u32>>> {
        let encodings = self.tokenizer.encode_batch_fast(sentences, false);
        let encodings = encodings.map_err(|error| Error::in_file(&self.source, error))?;
        Ok(encodings.iter().map(|encoding| encoding.get_ids().to_vec()).collect())
    }

    fn new(json: impl AsRef<[u8]>, source: &Path) -> Result<Self> {
        let unreadable =
            |error| Error::in_file(source, format!("cannot read the tokenizer: {error}"));
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(unreadable)?;
        tokenizer.set_encode_special_tokens(true);
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        let id =
            |token| tokenizer.token_to_id(token).ok_or_else(|| word_list::lacks(token, source));
        let (_, class, separator, mask) = (id("[UNK]")?, id("[CLS]")?, id("[SEP]")?, id("[MASK]")?);
        let size = tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        Ok(Self { tokenizer, source: source.to_owned(), size, class, separator, mask })
    }
}
