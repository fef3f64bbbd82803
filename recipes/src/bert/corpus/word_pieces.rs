use std::path::{Path, PathBuf};

use baton_data::{Error, Result, TokenizerFile, vocabulary_size, word_list};
use tokenizers::Tokenizer;

use super::generated;

const SPECIAL: [&str; 5] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];

/// Holds BERT's vocabulary and tokenizer.
pub struct WordPieces {
    tokenizer: Tokenizer,
    source: PathBuf,
    size: usize,
    pub(super) class: u32,
    pub(super) separator: u32,
    pub(super) mask: u32,
}

impl WordPieces {
    /// Opens `name`, which is a hub model, a `tokenizer.json`, a `vocab.txt`, or a folder with one of
    /// those.
    pub fn open(name: &str) -> Result<Self> {
        let given = Path::new(name);
        let is_file = given.extension().is_some_and(|end| end == "txt" || end == "json");
        Self::new(match is_file || given.is_file() {
            true => TokenizerFile::read(given)?,
            false => TokenizerFile::of_model(name)?,
        })
    }

    /// Returns the vocabulary of [`Corpus::generated`](super::Corpus::generated).
    pub fn generated() -> Self {
        let tokens = SPECIAL.into_iter().chain(generated::words()).map(str::to_owned).collect();
        let source = Path::new("the generated vocabulary");
        let description = word_list::describe(tokens, source).expect("it has the special tokens");
        let json = description.to_string().into_bytes();
        Self::new(TokenizerFile { json, path: source.to_owned() }).expect("it is sound")
    }

    /// Returns one more than the largest id.
    pub fn size(&self) -> usize {
        self.size
    }

    /// Returns the id of `[MASK]`.
    pub fn mask(&self) -> u32 {
        self.mask
    }

    /// Returns a `tokenizer.json` that gives the same ids.
    pub fn to_json(&self) -> Result<String> {
        self.tokenizer.to_string(false).map_err(|error| Error::in_file(&self.source, error))
    }

    pub(super) fn id(&self, token: &str) -> Option<u32> {
        self.tokenizer.token_to_id(token)
    }

    /// Tokenises on all cores, and adds no special tokens. A `[MASK]` typed in a sentence is plain text.
    pub(super) fn encode(&self, sentences: Vec<String>) -> Result<Vec<Vec<u32>>> {
        let encodings = self.tokenizer.encode_batch_fast(sentences, false);
        let encodings = encodings.map_err(|error| Error::in_file(&self.source, error))?;
        Ok(encodings.iter().map(|encoding| encoding.get_ids().to_vec()).collect())
    }

    fn new(file: TokenizerFile) -> Result<Self> {
        let (tokenizer, source) = (file.parse()?, file.path);
        let id =
            |token| tokenizer.token_to_id(token).ok_or_else(|| word_list::lacks(token, &source));
        let (_, class, separator, mask) = (id("[UNK]")?, id("[CLS]")?, id("[SEP]")?, id("[MASK]")?);
        let size = vocabulary_size(&tokenizer);
        Ok(Self { tokenizer, source, size, class, separator, mask })
    }
}
