//! GNMT (Wu et al., 2016) as OpenSeq2Seq builds it: two stacks of LSTMs, joined by attention.
//!
//! The groups are `src_embed`, `encoder`, `tgt_embed`, `attention`, `decoder` and `projection`.
//! `attention` has the decoder's first layer, and `decoder` the others, which all read its context.
//! Sentences are given as token ids without [`START`] and [`END`], which are added here.

mod attention;
mod beam;
mod config;
mod decoding;
mod layers;
mod lstm;
mod output;
mod packing;

use attention::Attention;
use baton_runtime::{Batch, Error, Graph, LayerId, Model, Pipeline, Result};
pub use beam::{Beam, Translation};
pub use config::{AttentionType, Config, Stack};
use decoding::{CANDIDATE_COUNT, CANDIDATES, NEXT_STEP, PARENTS, SURVIVORS};
pub use decoding::{FIRST_STEP, translate, widest_step};
use layers::{Bidirectional, Embedding, Recurrent};
use output::{Projection, Reading, Readout};
use packing::{
    LABELS, MEMORY_CELLS, MEMORY_MASK, Packing, SOURCE_IDS, SOURCE_MIRROR, SOURCE_STEPS,
    TARGET_IDS, TARGET_STEPS,
};

/// This is the id of `</S>`.
pub const END: u32 = 1;
/// This is the id of `<S>`.
pub const START: u32 = 2;

/// This names the graph that ends in the loss: the cross-entropy per target token of the whole update.
pub const TRAIN: &str = "train";
/// This names the graph that [`score`] runs.
pub const SCORE: &str = "score";

const SCORES: [&str; 2] = ["losses", "guesses"];

/// A pair is a source sentence and its translation.
pub type Pair = [Vec<u32>; 2];

/// This says how the model did on a target that it was shown. Each list has an entry for every piece,
/// and one for the closing [`END`].
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Scored {
    /// Each loss is minus the log-probability of the token.
    pub losses: Vec<f32>,
    /// Each guess is the likeliest token in that place.
    pub guesses: Vec<u32>,
}

/// Describes the model, with the graphs [`TRAIN`] and [`SCORE`] and those of [`translate`].
pub fn model(config: &Config) -> Result<Model> {
    if config.encoder.layers < 2 || config.decoder.layers < 2 {
        return Err(Error::Invalid("the encoder and the decoder need two layers each".to_owned()));
    }
    let mut model = Model::default();
    let layers = Layers::new(&mut model, config);
    let [loss, scores, candidates] = [Reading::Loss, Reading::Scores, Reading::Candidates]
        .map(|reading| model.loss(|_| Readout { reading, config: config.clone() }));

    let source = [SOURCE_IDS, SOURCE_STEPS, SOURCE_MIRROR, MEMORY_CELLS, MEMORY_MASK];
    let memory = ["source", MEMORY_CELLS, MEMORY_MASK];
    let whole_targets = |name| {
        let fields = [&source[..], &[TARGET_IDS, TARGET_STEPS, LABELS]].concat();
        let graph = Graph::new(name, &fields).on_host(&[SOURCE_STEPS, TARGET_STEPS]);
        layers.decode(layers.encode(graph), &memory, &[])
    };
    let count_labels = |batch: &Batch| batch.field(LABELS).map_or(0, tch::Tensor::numel) as f64;
    model.graph(whole_targets(TRAIN).summed_loss(loss, &["logits", LABELS], &[count_labels]))?;
    model
        .graph(whole_targets(SCORE).then(scores, &["logits", LABELS], &SCORES).outputs(&SCORES))?;

    let step = [TARGET_IDS, TARGET_STEPS, PARENTS, CANDIDATE_COUNT];
    let first = Graph::new(FIRST_STEP, &[&source[..], &step].concat());
    let first = layers.encode(first.on_host(&[SOURCE_STEPS, TARGET_STEPS, CANDIDATE_COUNT]));
    let next = Graph::new(NEXT_STEP, &[&step[..], &[SURVIVORS]].concat());
    let next = next.on_host(&[TARGET_STEPS, CANDIDATE_COUNT]).planned_as(FIRST_STEP);
    for (graph, attends) in [(first, &memory[..]), (next, &[SURVIVORS])] {
        let graph = layers.decode(graph, attends, &[PARENTS]);
        let graph = graph.then(candidates, &["logits", CANDIDATE_COUNT], &CANDIDATES);
        model.graph(graph.outputs(&CANDIDATES))?;
    }
    Ok(model)
}

/// Builds a micro-batch for [`TRAIN`] and [`SCORE`].
pub fn batch(pairs: &[Pair]) -> Result<Batch> {
    if pairs.is_empty() {
        return Err(Error::Invalid("a micro-batch needs at least one pair".to_owned()));
    }
    Ok(packing::with_pairs(Batch::new(pairs.len()), pairs))
}

/// Runs the micro-batches with teacher forcing, and gives one result for each pair, in order.
pub fn score(pipeline: &mut Pipeline, micro_batches: &[&[Pair]]) -> Result<Vec<Scored>> {
    let batches = micro_batches.iter().map(|pairs| batch(pairs)).collect::<Result<Vec<_>>>()?;
    let mut scored = Vec::new();
    for (pairs, output) in micro_batches.iter().zip(pipeline.forward(SCORE, &batches)?) {
        let (losses, guesses) = values_and_ids(&output, SCORES)?;
        let packing = Packing::of_targets(pairs);
        scored.extend((0..pairs.len()).map(|pair| Scored {
            losses: packing.unpack(&losses, pair),
            guesses: packing.unpack(&guesses, pair),
        }));
    }
    Ok(scored)
}

/// Returns two outputs of a graph, flattened.
fn values_and_ids(output: &Batch, names: [&str; 2]) -> Result<(Vec<f32>, Vec<u32>)> {
    let [values, ids] =
        names.map(|name| output.field(name).expect("the graph gives it").flatten(0, -1));
    let ids = Vec::<i64>::try_from(ids)?.into_iter().map(|id| id as u32).collect();
    Ok((Vec::try_from(values)?, ids))
}

struct Layers {
    source_embedding: LayerId,
    bidirectional: LayerId,
    encoder: Vec<LayerId>,
    target_embedding: LayerId,
    attention: LayerId,
    decoder: Vec<LayerId>,
    projection: LayerId,
}

impl Layers {
    fn new(model: &mut Model, config: &Config) -> Self {
        let embedding = |model: &mut Model, name, stack| {
            model.layer(name, |scope| Embedding::new(scope, name, stack, config))
        };
        Self {
            source_embedding: embedding(model, "src_embed", &config.encoder),
            bidirectional: model.layer("encoder", |scope| Bidirectional::new(scope, config)),
            encoder: (1..config.encoder.layers)
                .map(|at| model.layer("encoder", |scope| Recurrent::of_encoder(scope, config, at)))
                .collect(),
            target_embedding: embedding(model, "tgt_embed", &config.decoder),
            attention: model.layer("attention", |scope| Attention::new(scope, config)),
            decoder: (0..config.decoder.layers - 1)
                .map(|at| model.layer("decoder", |scope| Recurrent::of_decoder(scope, config, at)))
                .collect(),
            projection: model.layer("projection", |scope| Projection::new(scope, config)),
        }
    }

    /// Wires the encoder, from the source's fields to `source`.
    fn encode(&self, graph: Graph) -> Graph {
        let graph = graph.then(self.source_embedding, &[SOURCE_IDS], &["source"]);
        let inputs = ["source", SOURCE_STEPS, SOURCE_MIRROR];
        let graph = graph.then(self.bidirectional, &inputs, &["source"]);
        self.encoder
            .iter()
            .fold(graph, |graph, &layer| graph.then(layer, &inputs[..2], &["source"]))
    }

    /// Wires the decoder, from the target's fields to `logits`. The attention also reads `attends`, and
    /// every recurrent layer `parents`.
    fn decode(&self, graph: Graph, attends: &[&str], parents: &[&str]) -> Graph {
        let graph = graph.then(self.target_embedding, &[TARGET_IDS], &["target"]);
        let inputs = [&["target", TARGET_STEPS], attends, parents].concat();
        let graph = graph.then(self.attention, &inputs, &["target", "context"]);
        let inputs = [&["target", TARGET_STEPS, "context"], parents].concat();
        let graph = self
            .decoder
            .iter()
            .fold(graph, |graph, &layer| graph.then(layer, &inputs, &["target"]));
        graph.then(self.projection, &["target"], &["logits"])
    }
}
