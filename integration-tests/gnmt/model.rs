//! Checks the model against the numbers of `oracle/gnmt.py`.

use baton_runtime::{Error, Optimizer, Options, Pipeline, Placement, Split, TensorFile};
use baton_stages::gnmt::{self, AttentionType, Config, Pair};
use baton_stages::weights;
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use crate::support::{assert_close, assert_within, fixture, read_json};

pub const VARIANTS: [&str; 2] = ["gnmt_v2", "gnmt"];

pub fn expected(name: &str) -> Tensor {
    TensorFile::open(&fixture("gnmt/expected.safetensors")).unwrap().read(name).unwrap()
}

pub fn sentences() -> Value {
    read_json(&fixture("gnmt/sentences.json"))
}

pub fn pairs() -> Vec<Pair> {
    serde_json::from_value(sentences()["pairs"].take()).unwrap()
}

pub fn config(variant: &str) -> Config {
    let mut config = Config::default();
    for (stack, sizes) in [(&mut config.encoder, (13, 5, 6)), (&mut config.decoder, (9, 7, 8))] {
        (stack.vocabulary, stack.embedding_width, stack.width) = sizes;
        (stack.layers, stack.input_dropout) = (4, 0.0);
        stack.forget_bias = f64::from(variant == "gnmt");
    }
    config.attention_width = 10;
    if variant == "gnmt" {
        (config.attention, config.decoder_residuals) = (AttentionType::Gnmt, false);
    }
    config
}

/// Builds a pipeline on three devices. It has the fixtures' weights, except for the ids that the
/// config lacks.
pub fn pipeline(config: &Config, compute: Kind) -> Pipeline {
    let file = TensorFile::open(&fixture("gnmt/weights.safetensors")).unwrap();
    let weights = weights::exactly(&gnmt::model(&self::config("gnmt")).unwrap(), &file).unwrap();
    let model = gnmt::model(config).unwrap();
    let rows: Vec<_> = model.parameter_shapes().map(|(_, shape)| shape[0]).collect();
    let split = Split::new(Placement::balanced(&model, 3).unwrap(), vec![Device::Cpu; 3]);
    let mut options = Options::default();
    options.compute = compute;
    let mut pipeline = Pipeline::new(model, split, &options).unwrap();
    for ((name, weight), rows) in weights.iter().zip(rows) {
        pipeline.set_weight(name, &weight.narrow(0, 0, rows)).unwrap();
    }
    pipeline
}

/// Runs one update on all pairs, in micro-batches of `rows`, and returns its loss.
fn update(pipeline: &mut Pipeline, rows: usize) -> Tensor {
    let batches = pairs().chunks(rows).map(gnmt::batch).collect::<Result<Vec<_>, Error>>();
    let mut loss = f64::NAN;
    let optimizer = Optimizer::adamw(0.0);
    pipeline.train(gnmt::TRAIN, &optimizer, [batches], |report| loss = report.loss).unwrap();
    Tensor::from(loss)
}

fn losses(pipeline: &mut Pipeline, rows: usize) -> Tensor {
    let scored = gnmt::score(pipeline, &pairs().chunks(rows).collect::<Vec<_>>()).unwrap();
    Tensor::from_slice(&scored.into_iter().flat_map(|pair| pair.losses).collect::<Vec<_>>())
}

#[test]
fn losses_and_gradients_match_however_the_pairs_are_batched() {
    for variant in VARIANTS {
        let mut pipeline = pipeline(&config(variant), Kind::Float);
        let of_tokens = expected(&format!("{variant}/losses"));
        for rows in [1, 3, 7] {
            assert_close(&losses(&mut pipeline, rows), &of_tokens, "losses");
            assert_close(&update(&mut pipeline, rows), &of_tokens.mean(None), "loss");
            let gradients = pipeline.gradients().unwrap();
            assert_eq!(gradients.len(), 36);
            for (name, gradient) in gradients {
                assert_close(&gradient, &expected(&format!("{variant}/grad/{name}")), &name);
            }
        }
    }
}

#[test]
fn half_precision_stays_near() {
    let mut pipeline = pipeline(&config("gnmt_v2"), Kind::Half);
    let (loss, exact) = (update(&mut pipeline, 3), expected("gnmt_v2/losses").mean(None));
    assert_within(2e-3, &loss, &exact, "loss");
    assert!(!loss.allclose(&exact.to_kind(Kind::Double), 1e-6, 0.0, false), "it ran in f32");
    for (name, gradient) in pipeline.gradients().unwrap() {
        assert_within(2e-2, &gradient, &expected(&format!("gnmt_v2/grad/{name}")), &name);
    }
}

#[test]
fn each_dropout_acts_in_training_alone() {
    let of_tokens = expected("gnmt_v2/losses");
    let dropouts: [fn(&mut Config) -> &mut f64; 4] = [
        |config| &mut config.encoder.input_dropout,
        |config| &mut config.encoder.output_dropout,
        |config| &mut config.decoder.input_dropout,
        |config| &mut config.decoder.output_dropout,
    ];
    for dropout in dropouts {
        let mut config = config("gnmt_v2");
        *dropout(&mut config) = 0.5;
        let mut pipeline = pipeline(&config, Kind::Float);
        assert_close(&losses(&mut pipeline, 3), &of_tokens, "losses");
        let change = (update(&mut pipeline, 3) - of_tokens.mean(None)).abs().double_value(&[]);
        assert!(change > 1e-3, "{config:?}");
    }
}
