//! Builds the tiny model that has golden numbers, and compares results with them. The numbers are
//! compiled in, so that the GPU check needs no other file.

use std::io::Write;
use std::sync::atomic::{AtomicBool, Ordering};

use baton_runtime::{
    Batch, Error, LossScaling, Optimizer, Options, Pipeline, ProcessGroup, Split, TensorFile,
};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::weights::Inflation;
use baton_stages::frozen_in_time::{Config, Negatives, weights};
use tch::{Kind, Tensor};

thread_local! {
    static WEIGHTS: TensorFile = opened(include_bytes!("fixtures/golden/weights.safetensors"));
    static INPUTS: TensorFile = opened(include_bytes!("fixtures/golden/inputs.safetensors"));
    static EXPECTED: TensorFile = opened(include_bytes!("fixtures/golden/expected.safetensors"));
}

/// `gpu-check` sets this on dry GPUs. Only shapes are then compared, so that each check runs to its end.
pub static IS_DRY: AtomicBool = AtomicBool::new(false);

pub fn has_numbers() -> bool {
    !IS_DRY.load(Ordering::Relaxed)
}

/// Opens the bytes as a tensor file, which is deleted at once and lives on while it is open.
fn opened(bytes: &[u8]) -> TensorFile {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    TensorFile::open(file.path()).unwrap()
}

pub fn expected(name: &str) -> Tensor {
    EXPECTED.with(|file| file.read(name).unwrap())
}

pub fn tiny(negatives: Negatives) -> Config {
    let mut config = Config::default();
    let (text, video) = (&mut config.text, &mut config.video);
    (text.vocabulary, text.positions, text.width, text.hidden, text.heads, text.layers) =
        (64, 16, 24, 96, 3, 2);
    (text.dropout, text.attention_dropout) = (0.0, 0.0);
    (video.image_size, video.patch_size, video.width, video.heads, video.layers) =
        (24, 8, 24, 3, 3);
    (config.projection_dim, config.negatives) = (12, negatives);
    config
}

/// Builds a pipeline with the golden weights. The ranks of a group drive equal numbers of devices.
pub fn pipeline(config: &Config, split: Split, compute: Kind, group: &ProcessGroup) -> Pipeline {
    let (model, own_devices) =
        (frozen_in_time::model(config).unwrap(), split.devices.len() / group.size());
    let weights = WEIGHTS.with(|file| weights::checkpoint(&model, file, Inflation::Zeros).unwrap());
    let mut options = Options::default();
    options.compute = compute;
    let mut pipeline = Pipeline::in_group(model, split, &options, group, own_devices).unwrap();
    weights.iter().for_each(|(name, weight)| pipeline.set_weight(name, weight).unwrap());
    pipeline
}

/// Cuts the twelve pairs into `count` micro-batches, as evenly as it can.
pub fn micro_batches(count: i64, frames: i64) -> Vec<Batch> {
    let [ids, mask, video] = ["input_ids", "attention_mask", "video"]
        .map(|name| INPUTS.with(|file| file.read(name).unwrap()));
    let caption = |row: i64| {
        let tokens =
            Vec::<i64>::try_from(ids.get(row).masked_select(&mask.get(row).ne(0))).unwrap();
        tokens.into_iter().map(|token| token as u32).collect::<Vec<_>>()
    };
    let batch = |index: i64| {
        let rows = 12 * index / count..12 * (index + 1) / count;
        let clips =
            video.slice(0, rows.start, rows.end, 1).narrow(1, 0, frames).to_kind(Kind::Float);
        frozen_in_time::batch(&rows.map(caption).collect::<Vec<_>>(), clips).unwrap()
    };
    (0..count).map(batch).collect()
}

/// Trains, and returns the loss before each update.
pub fn train(pipeline: &mut Pipeline, updates: usize, micro_batch_count: i64) -> Tensor {
    let mut optimizer = Optimizer::adamw(1e-3);
    (optimizer.betas, optimizer.weight_decay) = ((0.98, 0.9), 0.2);
    optimizer.loss_scaling = LossScaling::Static(1024.0);
    let inputs = (0..updates).map(|_| Ok::<_, Error>(micro_batches(micro_batch_count, 2)));
    let mut losses = Vec::new();
    pipeline
        .train(frozen_in_time::TRAIN, &optimizer, inputs, |report| losses.push(report.loss))
        .unwrap();
    Tensor::from_slice(&losses).squeeze()
}

pub fn check_embeddings(mut pipeline: Pipeline) {
    for frames in [1, 2, 4] {
        let outputs = pipeline.forward(frozen_in_time::EMBED, &micro_batches(5, frames)).unwrap();
        let joined = |name| {
            let parts = outputs.iter().map(|batch| batch.field(name).unwrap()).collect::<Vec<_>>();
            Tensor::cat(&parts, 0)
        };
        assert_close(&joined("text"), &expected("text"), "text");
        assert_close(&joined("video"), &expected(&format!("video_{frames}_frames")), "video");
    }
}

/// Checks the loss and gradients to within `share`. The pipeline must use whole-batch negatives.
pub fn check_half_precision(mut pipeline: Pipeline, share: f64) {
    let loss = train(&mut pipeline, 1, 3);
    assert_within(share, &loss, &expected("batch/loss"), "loss");
    assert!(!loss.allclose(&expected("batch/loss"), 1e-6, 0.0, false), "it ran in f32");
    // A key's bias has a true gradient of zero, so all that it gets is rounding noise.
    for (name, gradient) in
        pipeline.gradients().unwrap().into_iter().filter(|(name, _)| !name.ends_with("k_lin.bias"))
    {
        assert_within(share, &gradient, &expected(&format!("batch/grad/{name}")), &name);
    }
}

/// Asserts that max|got - expected| <= `share` x max|expected| + 1e-6.
#[track_caller]
pub fn assert_within(share: f64, got: &Tensor, expected: &Tensor, what: &str) {
    assert_eq!(got.size(), expected.size(), "{what}");
    if !has_numbers() {
        return;
    }
    let largest = |tensor: Tensor| tensor.abs().max().double_value(&[]);
    let error = largest(got.to_kind(Kind::Double) - expected);
    let allowed = share * largest(expected.shallow_clone()) + 1e-6;
    assert!(error <= allowed, "{what}: off by {error:e}, and {allowed:e} is allowed");
}

/// Compares two tensors at the tolerance of the golden numbers.
#[track_caller]
pub fn assert_close(got: &Tensor, expected: &Tensor, what: &str) {
    assert_within(1e-4, got, expected, what);
}
