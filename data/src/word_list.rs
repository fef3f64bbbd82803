//! Turns a `vocab.txt` into the `tokenizer.json` that Hugging Face's `BertTokenizer` amounts to.

use std::path::Path;

use serde_json::{Map, Value, json};

use crate::text::Lines;
use crate::{Error, Result, storage};

/// This file lies beside the list, and may say that letter case counts.
pub(crate) const SETTINGS: &str = "tokenizer_config.json";

pub(crate) fn read(path: &Path) -> Result<Value> {
    let (mut lines, mut tokens) = (Lines::open(path)?, Vec::new());
    while let Some(line) = lines.next_line()? {
        tokens.push(line.trim().to_owned());
    }
    let mut description = describe(tokens, path)?;
    let file = path.with_file_name(SETTINGS);
    if storage::exists(&file).map_err(|error| Error::in_file(&file, error))? {
        let text = storage::open(&file).map_err(|error| Error::in_file(&file, error))?;
        let settings: Value = serde_json::from_reader(crate::text::decoded(text))
            .map_err(|error| Error::in_file(&file, error))?;
        for (theirs, ours) in [
            ("do_lower_case", "lowercase"),
            ("strip_accents", "strip_accents"),
            ("tokenize_chinese_chars", "handle_chinese_chars"),
        ] {
            if settings[theirs].is_boolean() {
                description["normalizer"][ours] = settings[theirs].clone();
            }
        }
    }
    Ok(description)
}

/// Builds a `tokenizer.json` from a list. A token's id is its place in the list, so blank ones count
/// too. Of two equal ones, the later wins.
pub fn describe(mut tokens: Vec<String>, source: &Path) -> Result<Value> {
    while tokens.pop_if(|token| token.is_empty()).is_some() {}
    let mut vocabulary = Map::new();
    for (id, token) in tokens.into_iter().enumerate().rev() {
        // The library prints a warning for an id without a token. No word has a space.
        let is_spare = token.is_empty() || vocabulary.contains_key(&token);
        vocabulary.insert(if is_spare { format!("[spare {id}]") } else { token }, Value::from(id));
    }
    let with_id = |token: &str| match vocabulary.get(token) {
        Some(id) => Ok(json!([token, id])),
        None => Err(lacks(token, source)),
    };
    let (_, class, separator) = (with_id("[UNK]")?, with_id("[CLS]")?, with_id("[SEP]")?);
    Ok(json!({
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true, "lowercase": true},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {"type": "BertProcessing", "cls": class, "sep": separator},
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }))
}

/// Makes the error for a list without this special token.
pub fn lacks(token: &str, source: &Path) -> Error {
    let fix = "Give a WordPiece vocabulary with [UNK], [CLS], [SEP] and [MASK]";
    Error::in_file(source, format!("it has no {token}. {fix}"))
}
