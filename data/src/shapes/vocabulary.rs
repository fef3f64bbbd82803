//! Builds a BERT-style tokenizer for a closed set of captions.

use serde_json::{Map, Value, json};

/// A special token's id is its index here.
const SPECIAL_TOKENS: [&str; 4] = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"];

/// Returns a lower-casing WordPiece `tokenizer.json` in which each word of `captions` is one token.
pub(super) fn tokenizer_json(captions: impl Iterator<Item = String>) -> String {
    let mut vocabulary: Map<String, Value> =
        (0..).zip(SPECIAL_TOKENS).map(|(id, token)| (token.to_owned(), json!(id))).collect();
    for caption in captions {
        for word in caption.split(' ') {
            let id = vocabulary.len();
            vocabulary.entry(word).or_insert(json!(id));
        }
    }
    let added_tokens = SPECIAL_TOKENS.map(|token| {
        json!({
            "id": vocabulary[token], "content": token, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added_tokens,
        "normalizer": {
            "type": "BertNormalizer", "clean_text": true, "handle_chinese_chars": true,
            "strip_accents": null, "lowercase": true,
        },
        "pre_tokenizer": { "type": "BertPreTokenizer" },
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocabulary["[SEP]"]],
            "cls": ["[CLS]", vocabulary["[CLS]"]],
        },
        "decoder": { "type": "WordPiece", "prefix": "##", "cleanup": true },
        "model": {
            "type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100, "vocab": vocabulary,
        },
    });
    format!("{tokenizer:#}\n")
}
