//! Makes random numbers that depend on what they are for, and never on what was drawn before.

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

/// Each purpose has its own stream. The numbers are part of every run's result: never reorder them.
#[derive(Clone, Copy)]
#[expect(missing_docs, reason = "each name says what is drawn")]
pub enum Purpose {
    Order = 0,
    Replacement = 1,
    Caption = 2,
    Frames = 3,
    Crop = 4,
    Subsample = 5,
    Synthetic = 6,
    Shapes = 7,
    Pairs = 8,
    Masks = 9,
    Mixing = 10,
    Noise = 11,
}

/// Returns the generator for `purpose` at `place`, which for a sample is (epoch, position, attempt).
pub fn generator(seed: u64, purpose: Purpose, place: [u64; 3]) -> ChaCha8Rng {
    let mut key = [0; 32];
    for (bytes, word) in key.chunks_exact_mut(8).zip([seed].into_iter().chain(place)) {
        bytes.copy_from_slice(&word.to_le_bytes());
    }
    let mut generator = ChaCha8Rng::from_seed(key);
    generator.set_stream(purpose as u64);
    generator
}
