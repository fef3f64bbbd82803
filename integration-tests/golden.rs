//! The tiny model through the pipeline, against numbers from the published implementation.

use baton_runtime::GroupDevices::{All, Each};
use baton_runtime::{
    Batch, Error, LossScaling, Optimizer, Options, Pipeline, Placement, Recompute, Schedule, Split,
    TensorFile,
};
use baton_stages::frozen::weights::{self, Inflation};
use baton_stages::frozen::{self, Config, LossKind, Negatives};
use baton_stages::retrieval::{self, Ties};
use serde_json::Value;
use tch::{Device, Kind, Tensor};

use crate::support::{assert_close, assert_within, fixture};

const SCHEDULES: [Schedule; 4] =
    [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::ZeroBubble, Schedule::Auto];
const RETENTIONS: [Recompute; 3] = [Recompute::Never, Recompute::Always, Recompute::Replay];

fn golden(file: &str) -> TensorFile {
    TensorFile::open(&fixture(&format!("golden/{file}.safetensors"))).unwrap()
}

fn expected(name: &str) -> Tensor {
    golden("expected").read(name).unwrap()
}

fn tiny(negatives: Negatives) -> Config {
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

/// On four devices, with the golden weights.
fn pipeline(config: &Config, schedule: Schedule, recompute: Recompute, compute: Kind) -> Pipeline {
    let model = frozen::model(config).unwrap();
    let groups = [
        ("txt_embeddings", All(0)),
        ("txt_transformer", Each(vec![0, 1])),
        ("txt_proj", All(1)),
        ("vid_patch_embed", All(2)),
        ("vid_blocks", Each(vec![2, 3, 3])),
        ("vid_proj", All(3)),
    ];
    let mut split =
        Split::new(Placement::new(&model, &groups, None).unwrap(), vec![Device::Cpu; 4]);
    (split.schedule, split.recompute) = (schedule, recompute);
    let weights = weights::checkpoint(&model, &golden("weights"), Inflation::Zeros).unwrap();
    let mut options = Options::default();
    options.compute = compute;
    let mut pipeline = Pipeline::new(model, split, &options).unwrap();
    weights.iter().for_each(|(name, weight)| pipeline.set_weight(name, weight).unwrap());
    pipeline
}

fn plain_pipeline(config: &Config) -> Pipeline {
    pipeline(config, Schedule::Auto, Recompute::Auto, Kind::Float)
}

/// The twelve pairs, cut as evenly as they can be.
fn micro_batches(count: i64, frames: i64) -> Vec<Batch> {
    let [ids, mask, video] =
        ["input_ids", "attention_mask", "video"].map(|name| golden("inputs").read(name).unwrap());
    let caption = |row: i64| {
        let tokens =
            Vec::<i64>::try_from(ids.get(row).masked_select(&mask.get(row).ne(0))).unwrap();
        tokens.into_iter().map(|token| token as u32).collect::<Vec<_>>()
    };
    let batch = |index: i64| {
        let rows = 12 * index / count..12 * (index + 1) / count;
        let clips =
            video.slice(0, rows.start, rows.end, 1).narrow(1, 0, frames).to_kind(Kind::Float);
        frozen::batch(&rows.map(caption).collect::<Vec<_>>(), clips).unwrap()
    };
    (0..count).map(batch).collect()
}

/// The loss before each update.
fn train(pipeline: &mut Pipeline, updates: usize, micro_batch_count: i64) -> Tensor {
    let mut optimizer = Optimizer::adamw(1e-3);
    (optimizer.betas, optimizer.weight_decay) = ((0.98, 0.9), 0.2);
    optimizer.loss_scaling = LossScaling::Static(1024.0);
    let inputs = (0..updates).map(|_| Ok::<_, Error>(micro_batches(micro_batch_count, 2)));
    let mut losses = Vec::new();
    pipeline.train(frozen::TRAIN, &optimizer, inputs, |report| losses.push(report.loss)).unwrap();
    Tensor::from_slice(&losses).squeeze()
}

fn check_loss_and_gradients(negatives: Negatives, key: &str, micro_batch_counts: &[i64]) {
    let file = golden("expected");
    for (schedule, recompute) in SCHEDULES.into_iter().flat_map(|s| RETENTIONS.map(|r| (s, r))) {
        for &count in micro_batch_counts {
            let case = format!("{schedule:?}, {recompute:?}, {count} micro-batches");
            let mut pipeline = pipeline(&tiny(negatives), schedule, recompute, Kind::Float);
            assert_close(&train(&mut pipeline, 1, count), &expected(&format!("{key}/loss")), &case);
            let gradients = pipeline.gradients().unwrap();
            assert_eq!(gradients.len(), 102);
            for (name, gradient) in gradients {
                let expected = file.read(&format!("{key}/grad/{name}")).unwrap();
                assert_close(&gradient, &expected, &format!("{name} ({case})"));
            }
        }
    }
}

#[test]
fn embeddings_match_for_one_two_and_four_frames() {
    let mut pipeline = plain_pipeline(&tiny(Negatives::MicroBatch));
    for frames in [1, 2, 4] {
        let outputs = pipeline.forward(frozen::EMBED, &micro_batches(5, frames)).unwrap();
        let joined = |name| {
            Tensor::cat(
                &outputs.iter().map(|batch| batch.field(name).unwrap()).collect::<Vec<_>>(),
                0,
            )
        };
        assert_close(&joined("text"), &expected("text"), "text");
        assert_close(&joined("video"), &expected(&format!("video_{frames}_frames")), "video");
    }
}

#[test]
fn the_micro_batch_loss_and_its_gradients_match_under_every_schedule() {
    check_loss_and_gradients(Negatives::MicroBatch, "micro_batch", &[3]);
}

#[test]
fn the_whole_batch_loss_and_its_gradients_match_however_the_batch_is_cut_and_kept() {
    check_loss_and_gradients(Negatives::Batch, "batch", &[1, 2, 3, 5, 12]);
}

#[test]
fn six_adamw_updates_match() {
    for (negatives, key) in [(Negatives::MicroBatch, "micro_batch"), (Negatives::Batch, "batch")] {
        let losses = train(&mut plain_pipeline(&tiny(negatives)), 6, 3);
        assert_close(&losses, &expected(&format!("{key}/adamw_losses")), key);
    }
}

#[test]
fn the_norm_softmax_loss_matches() {
    let mut config = tiny(Negatives::Batch);
    (config.loss, config.temperature) = (LossKind::NormSoftmax, 0.05);
    assert_close(
        &train(&mut plain_pipeline(&config), 1, 3),
        &expected("batch/norm_softmax_loss"),
        "loss",
    );
}

#[test]
fn half_precision_stays_near_the_exact_gradients() {
    for (compute, share) in [(Kind::Half, 2e-2), (Kind::BFloat16, 1e-1)] {
        let mut pipeline =
            pipeline(&tiny(Negatives::Batch), Schedule::Auto, Recompute::Auto, compute);
        let loss = train(&mut pipeline, 1, 3);
        assert_within(share, &loss, &expected("batch/loss"), "loss");
        assert!(
            !loss.allclose(&expected("batch/loss"), 1e-6, 0.0, false),
            "{compute:?} ran in f32"
        );
        // A key's bias has a true gradient of zero, so all that it gets is rounding noise.
        for (name, gradient) in pipeline
            .gradients()
            .unwrap()
            .into_iter()
            .filter(|(name, _)| !name.ends_with("k_lin.bias"))
        {
            assert_within(
                share,
                &gradient,
                &expected(&format!("batch/grad/{name}")),
                &format!("{name} in {compute:?}"),
            );
        }
    }
}

#[test]
fn metrics_match_under_the_published_tie_rule() {
    let cases: Vec<Value> =
        serde_json::from_slice(&std::fs::read(fixture("golden/metrics.json")).unwrap()).unwrap();
    assert_eq!(cases.len(), 4);
    for case in cases {
        let similarity: Vec<Vec<f32>> = serde_json::from_value(case["similarity"].clone()).unwrap();
        let (captions, videos) = (similarity.len(), similarity[0].len());
        // Against the identity, each caption's embedding is its row of similarities.
        let identity = Tensor::eye(videos as i64, tch::kind::FLOAT_CPU);
        let counts = vec![captions / videos; videos];
        let scores = retrieval::score(
            &Tensor::from_slice2(&similarity),
            &identity,
            &counts,
            Ties::Published,
        )
        .unwrap();
        for (group, metrics) in
            [("t2v_metrics", scores.text_to_video), ("v2t_metrics", scores.video_to_text)]
        {
            for (name, figure) in metrics.iter() {
                let expected = case[group][name].as_f64().unwrap();
                assert!(
                    (figure - expected).abs() < 1e-9,
                    "{}: {group} {name} is {figure}, not {expected}",
                    case["name"]
                );
            }
        }
    }
}

#[test]
fn the_full_models_have_the_published_number_of_parameters() {
    for (patch_size, published) in [(32, 182_581_760), (16, 180_925_184)] {
        let mut config = Config::default();
        (config.video.patch_size, config.loss) = (patch_size, LossKind::NormSoftmax);
        let model = frozen::model(&config).unwrap();
        let sizes: Vec<i64> =
            model.parameter_shapes().map(|(_, shape)| shape.iter().product()).collect();
        assert_eq!((sizes.len(), sizes.iter().sum()), (327, published));
    }
}
