//! BERT (Devlin et al., 2019), pre-trained on masked tokens and next sentences.
//!
//! The groups are `embeddings`, `layers` and `heads`. The first and the last share the word
//! embedding. Parameters have the names of Hugging Face's `BertForPreTraining`.

mod heads;
pub mod weights;

use baton_runtime::{Batch, Error, Graph, Model, Result};
use tch::Tensor;

use crate::encoder::{Block, Design, Embeddings, Names};
use crate::tokens::{self, GRID_FIELDS, ID_FIELDS, Queries};

/// This names the graph whose outputs are `token_logits` `[masked, vocabulary]`, in the order of the
/// sequences' masks, and `next_logits` `[rows, 2]`.
pub const PREDICT: &str = "predict";

const EMBEDDINGS: &str = "bert.embeddings";
const SEGMENTS: &str = "token_segments";
/// These fields list the rows of `[tokens, width]` that the heads read: the masked ones, and each
/// sequence's first.
const ROW_FIELDS: [&str; 2] = ["masked_rows", "first_rows"];
const LABEL_FIELDS: [&str; 2] = ["token_labels", "next_labels"];

/// These are BERT's sizes and switches. The default is BERT-large with LayerNorm first.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Config {
    /// The word embedding has this many rows.
    pub vocabulary: i64,
    /// The position embedding has this many rows.
    pub positions: i64,
    /// The segment embedding has this many rows, which are at least 2.
    pub segments: i64,
    /// This is the width of a token's state.
    pub width: i64,
    /// This is the width inside the feed-forward part.
    pub hidden: i64,
    /// This is the number of attention heads, which divides the width.
    pub heads: i64,
    /// This is the size of the group `layers`.
    pub layers: usize,
    /// This is the dropout on the embeddings and on each sublayer's result.
    pub dropout: f64,
    /// This is the dropout on attention's probabilities.
    pub attention_dropout: f64,
    /// This is the standard deviation of the first weights.
    pub deviation: f64,
    /// This is the epsilon of every LayerNorm.
    pub epsilon: f64,
    /// This says whether LayerNorm comes before each sublayer and after the last layer, as in
    /// DeepSpeed's BERT. In Google's it follows each residual.
    pub normalises_first: bool,
    /// These are the lengths of each phase's longest sequence. Each phase has a [`training_graph`] and
    /// a [`scoring_graph`], so that each can have costs of its own.
    pub lengths: Vec<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocabulary: 30528,
            positions: 512,
            segments: 2,
            width: 1024,
            hidden: 4096,
            heads: 16,
            layers: 24,
            dropout: 0.1,
            attention_dropout: 0.1,
            deviation: 0.02,
            epsilon: 1e-12,
            normalises_first: true,
            lengths: vec![128, 512],
        }
    }
}

/// Names the graph that ends in the loss: the mean over the update's masked tokens, plus that over its
/// pairs.
pub fn training_graph(length: usize) -> String {
    format!("train-{length}")
}

/// Names the graph whose outputs are [`SCORES`].
pub fn scoring_graph(length: usize) -> String {
    format!("score-{length}")
}

/// These outputs give each masked token's cross-entropy and whether the best guess is right, then the
/// same for each pair's next-sentence label. All are f32.
pub const SCORES: [&str; 4] = ["token_losses", "token_hits", "next_losses", "next_hits"];

/// Describes the model, with [`PREDICT`] and the graphs of each length.
pub fn model(config: &Config) -> Result<Model> {
    let &Config { width, heads, .. } = config;
    if heads < 1 || width % heads != 0 {
        return Err(Error::Invalid(format!(
            "the width ({width}) must be a multiple of the heads ({heads})"
        )));
    }
    let (mut model, design) = (Model::default(), design(config));
    let tables = [
        ("word", config.vocabulary),
        ("position", config.positions),
        ("token_type", config.segments),
    ];
    let embeddings =
        model.layer("embeddings", |scope| Embeddings::new(scope, EMBEDDINGS, &tables, design));
    let mut names = Names::default();
    if config.normalises_first {
        // Other names, so that weights of the one kind are refused by a model of the other.
        names.attention_norm = "PreAttentionLayerNorm";
        names.feed_forward_norm = "PostAttentionLayerNorm";
    }
    let layer = |index: usize| {
        let prefix = format!("bert.encoder.layer.{index}");
        model.layer("layers", |scope| Block::new(scope, &prefix, &names, design, Queries::All))
    };
    let layers: Vec<_> = (0..config.layers).map(layer).collect();
    let heads = model.layer("heads", |scope| heads::Heads::new(scope, config.vocabulary, design));
    let (loss, scores) = (model.loss(|_| heads::Loss), model.loss(|_| heads::Scores));

    let logits = ["token_logits", "next_logits"];
    let (indices, labelled) =
        ([&ID_FIELDS[..], &[SEGMENTS]].concat(), [logits, LABEL_FIELDS].concat());
    let fields = [&indices[..], &GRID_FIELDS, &ROW_FIELDS, &LABEL_FIELDS].concat();
    let to_logits = |name: &str| {
        let graph = Graph::new(name, &fields).padded_by(pad).then(embeddings, &indices, &["state"]);
        let inputs = [&["state"], &GRID_FIELDS[..]].concat();
        let graph =
            layers.iter().fold(graph, |graph, &layer| graph.then(layer, &inputs, &["state"]));
        graph.then(heads, &[&["state"], &ROW_FIELDS[..]].concat(), &logits)
    };
    let denominators: [fn(&Batch) -> f64; 2] = [
        |batch| batch.field(LABEL_FIELDS[0]).map_or(0, Tensor::numel) as f64,
        |batch| batch.rows() as f64,
    ];
    model.graph(to_logits(PREDICT).outputs(&logits))?;
    for &length in &config.lengths {
        let training = to_logits(&training_graph(length)).padded_by(pad_for_training);
        model.graph(training.summed_loss(loss, &labelled, &denominators))?;
        let scoring = to_logits(&scoring_graph(length)).then(scores, &labelled, &SCORES);
        model.graph(scoring.outputs(&SCORES))?;
    }
    Ok(model)
}

fn pad(batch: Batch) -> Batch {
    tokens::pad_list(tokens::pad(batch), SEGMENTS, 0)
}

/// Pads as [`pad`] does, and also the masked rows, with labels that the loss ignores. Other graphs give
/// a result for each masked row, so there those are not padded.
fn pad_for_training(batch: Batch) -> Batch {
    let batch = tokens::pad_list(pad(batch), ROW_FIELDS[0], 0);
    tokens::pad_list(batch, LABEL_FIELDS[0], heads::IGNORED_LABEL)
}

/// Returns whether the parameter of this name has weight decay: biases and LayerNorms have none.
pub fn decays(name: &str) -> bool {
    !(name.ends_with("bias") || name.contains("LayerNorm"))
}

/// A sequence is `[CLS] A [SEP] B [SEP]`, as the model sees it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sequence {
    /// The token ids have no padding.
    pub ids: Vec<u32>,
    /// B starts at this position.
    pub second_start: usize,
    /// This lists each position that is to be predicted, with its true id.
    pub masks: Vec<(usize, u32)>,
    /// This says whether B is from elsewhere, and does not follow A.
    pub is_random: bool,
}

/// Builds a micro-batch for any of the graphs.
pub fn batch(sequences: &[Sequence]) -> Result<Batch> {
    let is_sound = |Sequence { ids, masks, .. }: &Sequence| {
        !masks.is_empty() && masks.iter().all(|&(position, _)| position < ids.len())
    };
    if sequences.is_empty() || !sequences.iter().all(is_sound) {
        let fault = "a micro-batch needs sequences that each have a masked position within them";
        return Err(Error::Invalid(fault.to_owned()));
    }
    let [mut segments, mut masked_rows, mut first_rows, mut token_labels, mut next_labels] =
        <[Vec<i64>; 5]>::default();
    for Sequence { ids, second_start, masks, is_random } in sequences {
        let first = segments.len();
        segments.extend((0..ids.len()).map(|position| i64::from(position >= *second_start)));
        masked_rows.extend(masks.iter().map(|(position, _)| (first + position) as i64));
        first_rows.push(first as i64);
        token_labels.extend(masks.iter().map(|&(_, id)| i64::from(id)));
        next_labels.push(i64::from(*is_random));
    }
    let ids: Vec<_> = sequences.iter().map(|sequence| sequence.ids.clone()).collect();
    let names = [SEGMENTS].into_iter().chain(ROW_FIELDS).chain(LABEL_FIELDS);
    let fields = names.zip([segments, masked_rows, first_rows, token_labels, next_labels]);
    let packed = tokens::pack(Batch::new(sequences.len()), &ids);
    Ok(fields.fold(packed, |batch, (name, values)| batch.with(name, Tensor::from_slice(&values))))
}

fn design(config: &Config) -> Design {
    let &Config { width, hidden, heads, epsilon, normalises_first, dropout, deviation, .. } =
        config;
    let [typical_tokens, max_tokens] = [config.lengths.first(), config.lengths.iter().max()]
        .map(|length| length.map_or(config.positions, |&length| length as i64));
    // Nothing else bounds a residual that no LayerNorm follows.
    let additions = if normalises_first { 2.0 * config.layers as f64 } else { 1.0 };
    Design {
        hidden,
        epsilon,
        normalises_first,
        dropout,
        attention_probability_dropout: config.attention_dropout,
        attention_result_dropout: dropout,
        deviation,
        residual_deviation: deviation / additions.sqrt(),
        typical_tokens,
        ..Design::new(width, heads, max_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_large_model_has_the_published_number_of_parameters() {
        let model = model(&Config::default()).unwrap();
        let sizes = model.parameter_shapes().map(|(_, shape)| shape.iter().product::<i64>());
        assert_eq!(sizes.sum::<i64>(), 336_234_306);
    }

    #[test]
    fn just_the_matrices_decay() {
        for normalises_first in [true, false] {
            let model = model(&Config { normalises_first, ..Config::default() }).unwrap();
            for (name, shape) in model.parameter_shapes() {
                assert_eq!(decays(name), shape.len() == 2, "{name}");
            }
        }
    }
}
