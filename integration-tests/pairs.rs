//! Tests what FrozenInTime trains on: frames as bytes, and a fixed number of negatives.

use baton_runtime::{Placement, ProcessGroup, Split};
use baton_stages::frozen_in_time;
use baton_stages::frozen_in_time::Negatives;
use tch::{Device, Kind, Tensor};

use crate::golden_model;
use crate::support::{Scratch, assert_close, column};

/// Trains without dropout, and returns the loss and gradient norm of each update.
fn curves(scratch: &Scratch, out: &str, settings: &str) -> [Tensor; 2] {
    let settings: String = settings.split_whitespace().map(|set| format!(" --set {set}")).collect();
    scratch.json(&format!(
        "train TINY --out {out} --set trainer.epochs=1 --set trainer.monitor=off \
         --set data_loader.inference=null --set arch.args.text_params.dropout=0 \
         --set arch.args.text_params.attention_dropout=0 {settings}"
    ));
    let lines = scratch.updates(out);
    ["/loss", "/grad_norm"].map(|figure| Tensor::from_slice(&column(&lines, figure)))
}

#[test]
fn clips_of_bytes_give_the_embeddings_of_their_normalised_values() {
    let mut config = golden_model::tiny(Negatives::Batch);
    let (mean, std) = ([0.1, 0.5, 0.8], [0.2, 0.4, 0.9]);
    (config.video.norm_mean, config.video.norm_std) = (mean, std);
    let placement = Placement::balanced(&frozen_in_time::model(&config).unwrap(), 1).unwrap();
    let split = Split::new(placement, vec![Device::Cpu]);
    let mut pipeline =
        golden_model::pipeline(&config, split, Kind::Float, &ProcessGroup::default());

    let numbers = Tensor::arange(3 * 2 * 3 * 24 * 24, tch::kind::INT64_CPU);
    let bytes = numbers.square().remainder(251).to_kind(Kind::Uint8).view([3, 2, 3, 24, 24]);
    let [mean, std] = [mean, std].map(|channels| Tensor::from_slice(&channels).view([3, 1, 1]));
    let values = (bytes.to_kind(Kind::Float) / 255.0 - mean) / std;
    let batches = [bytes, values].map(|clips| frozen_in_time::batch(&[vec![1]], clips).unwrap());
    let outputs = pipeline.forward(frozen_in_time::EMBED, &batches).unwrap();
    assert_close(outputs[0].field("video").unwrap(), outputs[1].field("video").unwrap(), "video");
}

/// Where nothing is resized, the two transforms give the same pixels: one as bytes that the model
/// normalises, and the other as f32 that the loader has.
#[test]
fn the_model_normalises_bytes_with_the_training_loaders_statistics() {
    let scratch = Scratch::new();
    let whole_frames = "arch.args.video_params.img_size=32 data_loader.training.tsfm_params=\
        {\"center_crop\":32,\"randcrop_scale\":[1,1],\"flip\":false}";
    let own = "data_loader.training.tsfm_params.norm_mean=[0.1,0.5,0.8] \
        data_loader.training.tsfm_params.norm_std=[0.2,0.4,0.9]";
    let exact = "data_loader.training.tsfm_split=inference";
    let [of_bytes, _] = curves(&scratch, "bytes", &format!("{whole_frames} {own}"));
    let [of_values, _] = curves(&scratch, "values", &format!("{whole_frames} {own} {exact}"));
    assert_close(&of_bytes, &of_values, "the losses");
    let [of_imagenet, _] = curves(&scratch, "imagenet", whole_frames);
    assert!(!of_bytes.allclose(&of_imagenet, 1e-3, 0.0, false), "the statistics do nothing");
}

#[test]
fn plans_count_a_byte_for_each_value_that_training_sends() {
    let scratch = Scratch::new();
    let loader_bytes = |transform: &str| {
        let plan = scratch.json(&format!(
            "plan TINY --set data_loader.inference=null \
             --set data_loader.training.tsfm_split={transform}"
        ));
        plan["loader_bytes"].as_u64().unwrap()
    };
    assert_eq!(4 * loader_bytes("training"), loader_bytes("inference"));
}

/// An epoch of 47 pairs is an update of 30 and one of 17, which ends in a run of 2.
#[test]
fn a_fixed_number_of_negatives_trains_as_micro_batches_of_that_size_do() {
    let scratch = Scratch::new();
    let train = |rows: usize, negatives: &str| {
        let settings = format!(
            "trainer.max_samples_per_epoch=47 loss.args.negatives={negatives} \
             data_loader.training.batch_size={rows} pipeline.training.gradientAccumulation={}",
            30 / rows
        );
        curves(&scratch, &format!("{rows}-{negatives}"), &settings)
    };
    let [losses, norms] = train(5, "micro_batch");
    assert_eq!(losses.size(), [2]);
    for rows in [30, 10, 6, 2] {
        let [other_losses, other_norms] = train(rows, "5");
        assert_close(&other_losses, &losses, &format!("the losses of {rows} rows"));
        assert_close(&other_norms, &norms, &format!("the gradient norms of {rows} rows"));
    }
    assert!(!train(10, "micro_batch")[0].allclose(&losses, 1e-2, 0.0, false));
}
