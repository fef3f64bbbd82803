//! Generates a corpus that needs no download: each document tells of one animal, in one place.
//!
//! Most hidden words follow from the grammar or from the other sentences, and a random second segment
//! usually tells of another animal.

use baton_data::Result;
use baton_data::random::{Purpose, generator};
use rand::Rng;

use super::WordPieces;
use super::pairs::{Documents, Tokenising};

const DOCUMENTS: usize = 2000;
const COLOURS: [&str; 8] = ["red", "grey", "black", "white", "brown", "pale", "dark", "golden"];
const ANIMALS: [&str; 8] = ["fox", "owl", "hare", "toad", "wolf", "crow", "deer", "mole"];
const PLACES: [&str; 8] = ["wood", "marsh", "field", "hill", "river", "barn", "cave", "orchard"];
/// `C`, `A` and `P` stand for the document's colour, animal and place.
const SENTENCES: [&str; 6] = [
    "the C A lives by the P .",
    "a C A sleeps all day .",
    "nobody has seen that A leave the P .",
    "at night the P belongs to a C A .",
    "this A is C and very shy .",
    "rain falls on the P , and the A hides .",
];

/// Lists each word of the corpus once.
pub fn words() -> Vec<&'static str> {
    let grammar = SENTENCES.into_iter().flat_map(str::split_whitespace);
    let mut words: Vec<_> = grammar.filter(|word| !["C", "A", "P"].contains(word)).collect();
    words.extend([COLOURS, ANIMALS, PLACES].concat());
    words.sort_unstable();
    words.dedup();
    words
}

pub fn documents(seed: u64, pieces: &WordPieces) -> Result<Documents> {
    let mut random = generator(seed, Purpose::Synthetic, [0; 3]);
    let mut documents = Tokenising::new(pieces);
    for _ in 0..DOCUMENTS {
        let [colour, animal, place] =
            [COLOURS, ANIMALS, PLACES].map(|words| words[random.random_range(0..words.len())]);
        for _ in 0..random.random_range(4..12) {
            let sentence = SENTENCES[random.random_range(0..SENTENCES.len())];
            documents
                .add(sentence.replace('C', colour).replace('A', animal).replace('P', place))?;
        }
        documents.end_document();
    }
    documents.finish()
}
