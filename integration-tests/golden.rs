//! Checks the tiny model in a pipeline against numbers from the published implementation.

use std::num::NonZeroU32;

use baton_runtime::GroupDevices::{All, Each};
use baton_runtime::{Pipeline, Placement, ProcessGroup, Recompute, Schedule, Split};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::{Config, LossKind, Negatives};
use baton_stages::retrieval::{self, Ties};
use tch::{Device, Kind, Tensor};

use crate::golden_model::{
    self, assert_close, check_embeddings, check_half_precision, expected, tiny, train,
};
use crate::gpu_checks;
use crate::support::{fixture, read_json};

const SCHEDULES: [Schedule; 4] =
    [Schedule::GPipe, Schedule::OneForwardOneBackward, Schedule::ZeroBubble, Schedule::Auto];
const RETENTIONS: [Recompute; 3] = [Recompute::Never, Recompute::Always, Recompute::Replay];

/// Builds a pipeline on four devices, with the golden weights.
fn pipeline(config: &Config, schedule: Schedule, recompute: Recompute, compute: Kind) -> Pipeline {
    let model = frozen_in_time::model(config).unwrap();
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
    golden_model::pipeline(config, split, compute, &ProcessGroup::default())
}

fn plain_pipeline(config: &Config) -> Pipeline {
    pipeline(config, Schedule::Auto, Recompute::Auto, Kind::Float)
}

fn check_loss_and_gradients(negatives: Negatives, key: &str, micro_batch_counts: &[i64]) {
    for (schedule, recompute) in SCHEDULES.into_iter().flat_map(|s| RETENTIONS.map(|r| (s, r))) {
        for &count in micro_batch_counts {
            let case = format!("{schedule:?}, {recompute:?}, {count} micro-batches");
            let mut pipeline = pipeline(&tiny(negatives), schedule, recompute, Kind::Float);
            assert_close(&train(&mut pipeline, 1, count), &expected(&format!("{key}/loss")), &case);
            let gradients = pipeline.gradients().unwrap();
            assert_eq!(gradients.len(), 102);
            for (name, gradient) in gradients {
                let expected = expected(&format!("{key}/grad/{name}"));
                assert_close(&gradient, &expected, &format!("{name} ({case})"));
            }
        }
    }
}

#[test]
fn embeddings_match_for_one_two_and_four_frames() {
    check_embeddings(plain_pipeline(&tiny(Negatives::MicroBatch)));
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
fn runs_of_four_pairs_match_micro_batches_of_four_however_the_batch_is_cut() {
    let four = NonZeroU32::new(4).unwrap();
    check_loss_and_gradients(Negatives::RunInMicroBatch(four), "micro_batch", &[1, 3]);
    check_loss_and_gradients(Negatives::RunInBatch(four), "micro_batch", &[2, 5]);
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
    let loss = train(&mut plain_pipeline(&config), 1, 3);
    assert_close(&loss, &expected("batch/norm_softmax_loss"), "loss");
}

#[test]
fn half_precision_stays_near_the_exact_gradients() {
    for (compute, share) in [(Kind::Half, 2e-2), (Kind::BFloat16, 1e-1)] {
        let pipeline = pipeline(&tiny(Negatives::Batch), Schedule::Auto, Recompute::Auto, compute);
        check_half_precision(pipeline, share);
    }
}

#[test]
fn the_gpu_checks_pass_on_the_cpu() {
    gpu_checks::ALL.iter().for_each(|(_, check)| check(Device::Cpu));
}

#[test]
fn metrics_match_under_the_published_tie_rule() {
    let cases = read_json(&fixture("golden/metrics.json"));
    let cases = cases.as_array().unwrap();
    assert_eq!(cases.len(), 4);
    for case in cases {
        let similarity: Vec<Vec<f32>> = serde_json::from_value(case["similarity"].clone()).unwrap();
        let (captions, videos) = (similarity.len(), similarity[0].len());
        // Against the identity, each caption's embedding is its row of similarities.
        let identity = Tensor::eye(videos as i64, tch::kind::FLOAT_CPU);
        let counts = vec![captions / videos; videos];
        let text = Tensor::from_slice2(&similarity);
        let scores = retrieval::score(&text, &identity, &counts, Ties::Published).unwrap();
        for (group, metrics) in
            [("t2v_metrics", scores.text_to_video), ("v2t_metrics", scores.video_to_text)]
        {
            for (name, figure) in metrics.iter() {
                let expected = case[group][name].as_f64().unwrap();
                let is_close = (figure - expected).abs() < 1e-9;
                assert!(is_close, "{}: {group} {name} is {figure}, not {expected}", case["name"]);
            }
        }
    }
}

#[test]
fn the_full_models_have_the_published_number_of_parameters() {
    for (patch_size, published) in [(32, 182_581_760), (16, 180_925_184)] {
        let mut config = Config::default();
        (config.video.patch_size, config.loss) = (patch_size, LossKind::NormSoftmax);
        let model = frozen_in_time::model(&config).unwrap();
        let sizes: Vec<i64> =
            model.parameter_shapes().map(|(_, shape)| shape.iter().product()).collect();
        assert_eq!((sizes.len(), sizes.iter().sum()), (327, published));
    }
}
