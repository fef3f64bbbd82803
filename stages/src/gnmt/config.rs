//! The model's sizes and switches.

use baton_runtime::Init;

/// These are GNMT's sizes and switches. The default is the published model, with vocabularies of
/// 32,768.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The encoder has one bidirectional layer, then forward ones.
    pub encoder: Stack,
    /// The decoder has one layer with attention, then those that read its context.
    pub decoder: Stack,
    /// This says which context the decoder's upper layers read.
    pub attention: AttentionType,
    /// Queries meet keys in this width.
    pub attention_width: i64,
    /// This says whether the decoder's layers from the third add their input to their output. The
    /// encoder's always do.
    pub decoder_residuals: bool,
    /// This is the length of a sentence, with both its marks, that cost estimates assume. It is no
    /// limit.
    pub planned_length: usize,
}

/// A stack is an embedding and the LSTM layers on it.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Stack {
    /// This is the number of token ids.
    pub vocabulary: i64,
    /// This is the width of a token's embedding.
    pub embedding_width: i64,
    /// Each LSTM has this many units.
    pub width: i64,
    /// This is the number of layers, which is at least two.
    pub layers: usize,
    /// This is the probability of dropping an element of a cell's input.
    pub input_dropout: f64,
    /// This is the probability of dropping an element of a cell's output. The state that the next step
    /// reads stays whole.
    pub output_dropout: f64,
    /// This constant is added to the forget gate.
    pub forget_bias: f64,
    /// Weights start uniform within this bound, or else within Glorot's. Biases start at zero.
    pub initial_bound: Option<f64>,
}

/// This says which context the decoder's upper layers read at a step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttentionType {
    /// The upper layers read the context of the step before.
    Gnmt,
    /// The upper layers read the context of the same step.
    GnmtV2,
}

impl Default for Config {
    fn default() -> Self {
        let stack = |layers| Stack {
            vocabulary: 32768,
            embedding_width: 1024,
            width: 1024,
            layers,
            input_dropout: 0.2,
            output_dropout: 0.0,
            forget_bias: 0.0,
            initial_bound: Some(0.1),
        };
        Self {
            encoder: stack(7),
            decoder: stack(8),
            attention: AttentionType::GnmtV2,
            attention_width: 1024,
            decoder_residuals: true,
            planned_length: 50,
        }
    }
}

impl Config {
    /// Returns the tokens that an estimate takes a micro-batch of `rows` to have, on each side.
    pub(super) fn planned_tokens(&self, rows: usize) -> u64 {
        (rows * self.planned_length) as u64
    }
}

impl Stack {
    /// Returns the first values of a matrix between these two widths.
    pub(super) fn init(&self, [outputs, inputs]: [i64; 2]) -> Init {
        Init::Uniform(self.initial_bound.unwrap_or((6.0 / (outputs + inputs) as f64).sqrt()))
    }
}
