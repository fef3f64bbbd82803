use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};
use tokenizers::Tokenizer;

use super::generated;
use crate::text::Lines;
use crate::{Error, Result, model_file};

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
    /// `name` is a hub model, a `tokenizer.json`, a `vocab.txt`, or a folder with one of those. With a
    /// bare list of tokens, text is put in lower case.
    pub fn open(name: &str) -> Result<Self> {
        let (given, list) = (Path::new(name), Path::new(name).join("vocab.txt"));
        let is_file = given.extension().is_some_and(|end| end == "txt" || end == "json");
        let path = match () {
            () if is_file || given.is_file() => given.to_owned(),
            () if list.is_file() && !given.join("tokenizer.json").exists() => list,
            () => model_file(name, "tokenizer.json")?,
        };
        if path.extension().is_some_and(|end| end == "json") {
            let json = crate::storage::read(&path).map_err(|error| Error::in_file(&path, error))?;
            return Self::new(json, &path);
        }
        let (mut lines, mut tokens) = (Lines::open(&path)?, Vec::new());
        while let Some(line) = lines.next_line()? {
            tokens.push(line.trim().to_owned());
        }
        Self::of_tokens(tokens, &path)
    }

    /// That of [`Corpus::generated`](super::Corpus::generated).
    pub fn generated() -> Self {
        let tokens = SPECIAL.into_iter().chain(generated::words()).map(str::to_owned).collect();
        Self::of_tokens(tokens, Path::new("the generated vocabulary")).expect("it is sound")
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

    /// A token's id is its place in the list, so blank ones count too. Of two equal ones, the later wins.
    fn of_tokens(mut tokens: Vec<String>, source: &Path) -> Result<Self> {
        while tokens.pop_if(|token| token.is_empty()).is_some() {}
        let mut vocabulary = Map::new();
        for (id, token) in tokens.into_iter().enumerate().rev() {
            // The library prints a warning for an id without a token. No word has a space.
            let is_spare = token.is_empty() || vocabulary.contains_key(&token);
            vocabulary
                .insert(if is_spare { format!("[spare {id}]") } else { token }, Value::from(id));
        }
        let description = json!({
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": vocabulary,
            },
        });
        Self::new(description.to_string(), source)
    }

    fn new(json: impl AsRef<[u8]>, source: &Path) -> Result<Self> {
        let unreadable =
            |error| Error::in_file(source, format!("cannot read the tokenizer: {error}"));
        let mut tokenizer = Tokenizer::from_bytes(json).map_err(unreadable)?;
        tokenizer.set_encode_special_tokens(true);
        tokenizer.with_padding(None).with_truncation(None).map_err(unreadable)?;
        let id = |token| {
            let fix = "BERT needs a WordPiece vocabulary with [UNK], [CLS], [SEP] and [MASK]";
            let absent = || Error::in_file(source, format!("it has no {token}. {fix}"));
            tokenizer.token_to_id(token).ok_or_else(absent)
        };
        let (_, class, separator, mask) = (id("[UNK]")?, id("[CLS]")?, id("[SEP]")?, id("[MASK]")?);
        let size = tokenizer.get_vocab(true).into_values().max().map_or(0, |id| id as usize + 1);
        Ok(Self { tokenizer, source: source.to_owned(), size, class, separator, mask })
    }
}
