//! Tests how captions become token ids.

mod common;

use std::path::Path;

use baton_data::Tokenizer;
use common::TOKENIZER;

#[test]
fn captions_are_wrapped_truncated_and_never_padded() {
    let tokenizer = Tokenizer::open(Path::new(TOKENIZER), 6).unwrap();
    assert_eq!(tokenizer.vocabulary_size(), 10);
    for (caption, ids) in [
        ("A b", vec![2, 4, 5, 3]),
        ("", vec![2, 3]),
        ("a zebra", vec![2, 4, 1, 3]),
        ("a b c a b c", vec![2, 4, 5, 6, 4, 3]),
        ("a [SEP]", vec![2, 4, 7, 9, 8, 3]),
    ] {
        assert_eq!(tokenizer.encode(caption), Ok(ids), "{caption}");
    }
}

#[test]
fn a_missing_file_or_a_length_without_room_is_refused() {
    let message =
        |path, length| Tokenizer::open(Path::new(path), length).err().unwrap().to_string();
    assert!(message("none.json", 8).starts_with("none.json: cannot read the tokenizer"));
    assert!(message(TOKENIZER, 1).starts_with("`max_length` is 1"));
}

#[test]
fn a_model_with_only_a_word_list_gives_the_ids_of_its_tokenizer() {
    let folder = tempfile::tempdir().unwrap();
    let words = "[PAD] [UNK] [CLS] [SEP] a b c [ ] sep ".replace(' ', "\r\n");
    common::write(folder.path(), "vocab.txt", words);
    let of_list = || {
        let file = baton_data::TokenizerFile::of_model(folder.path().to_str().unwrap()).unwrap();
        Tokenizer::new(&file, 6).unwrap()
    };
    let whole = Tokenizer::open(Path::new(TOKENIZER), 6).unwrap();
    for caption in ["A b", "", "a zebra", "a b c a b c", "a [SEP]"] {
        assert_eq!(of_list().encode(caption), whole.encode(caption), "{caption}");
    }
    common::write(folder.path(), "tokenizer_config.json", r#"{"do_lower_case": false}"#);
    assert_eq!(of_list().encode("A a"), Ok(vec![2, 1, 4, 3]));
}
