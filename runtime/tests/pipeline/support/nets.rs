//! Small nets and their data. Nothing here draws from libtorch's shared generator.

use baton_runtime::Batch;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tch::{Kind, Tensor};

use super::{Net, Node, Rig, variants};

pub const WIDTH: i64 = 6;
pub const VOCABULARY: i64 = 11;

/// Builds a linear layer and a tanh over the sum of its inputs.
pub fn dense(name: &str, wires: &str) -> Node {
    dense_with_dropout(name, wires, 0.0)
}

pub fn dense_with_dropout(name: &str, wires: &str, probability: f64) -> Node {
    let (weight, bias) = (format!("{name}.weight"), format!("{name}.bias"));
    let names = (weight.clone(), bias.clone());
    let node = Node::new(name, wires, move |ops, inputs| {
        let sum = inputs[1..].iter().fold(inputs[0].shallow_clone(), |sum, input| sum + input);
        let hidden = ops.linear(&sum, &names.0, Some(&names.1)).tanh();
        vec![ops.dropout(&hidden, probability)]
    });
    node.with(&weight, &[WIDTH, WIDTH]).with(&bias, &[WIDTH])
}

pub fn embed(name: &str, wires: &str) -> Node {
    Node::new(name, wires, |ops, inputs| vec![ops.embedding("table", &inputs[0])])
        .with("table", &[VOCABULARY, WIDTH])
}

pub fn squared_error(wires: &str) -> Node {
    Node::new("loss", wires, |_, inputs| vec![(&inputs[0] - &inputs[1]).square().sum(None)])
}

/// Builds a loss under which row `i` of the first input should match row `i` of the second, at a
/// learned temperature.
pub fn contrastive(wires: &str) -> Node {
    let node = Node::new("loss", wires, |ops, inputs| {
        let scores = inputs[0].matmul(&inputs[1].tr()) * ops.parameter("temperature").exp();
        let both_ways = scores.log_softmax(0, Kind::Float) + scores.log_softmax(1, Kind::Float);
        vec![-both_ways.diagonal(0, 0, 1).mean(None)]
    });
    node.with("temperature", &[])
}

/// Builds dense layers `layer0`, `layer1` and so on, from `x` towards `y`.
pub fn chain(length: usize, dropout: f64) -> Net {
    let layer = |index| dense_with_dropout(&format!("layer{index}"), "x -> x", dropout);
    Net::summed((0..length).map(layer).collect(), squared_error("x y"))
}

/// Builds two layers over `ids` and two over `x`, which meet in a whole-batch loss.
pub fn two_towers(dropout: f64) -> Net {
    let layers = vec![
        embed("words", "ids -> text"),
        dense_with_dropout("text", "text -> text", dropout),
        dense_with_dropout("patches", "x -> video", dropout),
        dense_with_dropout("video", "video -> video", dropout),
    ];
    Net::whole_batch(layers, contrastive("text video"))
}

/// Draws floats `x` and `y` `[..shape, WIDTH]`, and integers `ids` and `labels` `[..shape]`.
pub fn batch(seed: u64, shape: &[i64]) -> Batch {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let count = shape.iter().product::<i64>();
    let mut batch = Batch::new(shape[0] as usize);
    for name in ["x", "y"] {
        let values: Vec<f32> = (0..count * WIDTH).map(|_| random.random_range(-1.0..1.0)).collect();
        batch = batch.with(name, Tensor::from_slice(&values).reshape([shape, &[WIDTH]].concat()));
    }
    for name in ["ids", "labels"] {
        let values: Vec<i64> = (0..count).map(|_| random.random_range(0..VOCABULARY)).collect();
        batch = batch.with(name, Tensor::from_slice(&values).reshape(shape));
    }
    batch
}

/// Draws one batch, cut into micro-batches of these numbers of rows.
pub fn batches(seed: u64, rows: &[i64]) -> Vec<Batch> {
    let whole = batch(seed, &[rows.iter().sum()]);
    let part = |index: usize| {
        let field = |name| whole.field(name).unwrap().split_with_sizes(rows, 0).swap_remove(index);
        let add = |batch: Batch, name| batch.with(name, field(name));
        ["x", "y", "ids", "labels"].into_iter().fold(Batch::new(rows[index] as usize), add)
    };
    (0..rows.len()).map(part).collect()
}

/// Yields the updates of these numbers, each of four micro-batches.
pub fn updates(numbers: std::ops::Range<u64>) -> impl Iterator<Item = Vec<Batch>> {
    numbers.map(|number| batches(number, &[2, 3, 2, 1]))
}

/// Checks the updates in turn under every schedule, kept, recomputed and replayed.
#[track_caller]
pub fn check_variants(net: &Net, devices: &[usize], updates: &[Vec<Batch>]) {
    for split in variants(&net.split(devices)) {
        println!("{:?}, {:?}", split.schedule, split.recompute);
        let mut rig = Rig::new(net, split);
        for batches in updates {
            rig.check_update(batches);
        }
    }
}
