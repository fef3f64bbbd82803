//! Random numbers and the order of sums, neither of which may depend on the split.

use std::sync::Arc;

use baton_runtime::{Options, Plan, Recompute, Split};
use tch::{Device, Kind, Tensor};

use crate::support::*;

#[test]
fn a_second_forward_pass_draws_the_same_dropout_masks() {
    for (net, devices) in [(chain(2, 0.5), &[0, 1][..]), (two_towers(0.5), &[0, 0, 1, 1])] {
        let trained = |split| {
            let mut rig = Rig::new(&net, split);
            updates(0..3).for_each(|batches| _ = rig.check_update(&batches));
            bits(&rig.weights())
        };
        let expected = trained(net.unsplit());
        variants(&net.split(devices)).for_each(|split| assert_eq!(trained(split), expected));
    }
}

#[test]
fn dropout_masks_differ_by_seed_update_layer_and_micro_batch_and_are_off_in_evaluation() {
    let net = chain(2, 0.25);
    let masks = |rig: &Rig| -> Vec<Tensor> {
        rig.passes
            .lock()
            .unwrap()
            .values()
            .flat_map(|passes| &passes[0])
            .map(Tensor::copy)
            .collect()
    };
    let mut drawn = Vec::new();
    for seed in [0, 1] {
        let options = changed(Options::default(), |options| options.seed = seed);
        let mut rig = Rig::with_options(&net, net.split(&[0, 1]), &options);
        for _ in 0..2 {
            rig.update(&batches(0, &[100, 100])).unwrap();
            drawn.extend(masks(&rig));
        }
        rig.evaluate(&batches(0, &[100])).unwrap();
        assert!(masks(&rig).iter().all(|mask| *mask == mask.ones_like()));
    }
    assert_eq!(drawn.len(), 16);
    for (position, mask) in drawn.iter().enumerate() {
        assert!(!drawn[..position].contains(mask));
    }
    // Of 9,600 elements; each bound is over four standard deviations.
    let all = Tensor::stack(&drawn, 0);
    assert!((all.eq(0.0).mean(Kind::Float).double_value(&[]) - 0.25).abs() < 0.02);
    assert!((all.mean(None).double_value(&[]) - 1.0).abs() < 0.03);
}

#[test]
fn a_contrastive_loss_covers_the_whole_batch_however_it_is_cut() {
    let cuts: [&[i64]; 3] = [&[16], &[8, 8], &[4, 4, 4, 4]];
    check_variants(&two_towers(0.2), &[0, 1, 2, 3], &cuts.map(|rows| batches(0, rows)));

    let net = two_towers(0.0);
    let gradients = cuts.map(|rows| {
        let mut rig = Rig::new(&net, net.split(&[0, 1, 2, 3]));
        rig.update(&batches(0, rows)).unwrap();
        rig.gradients()
    });
    assert_ne!(gradients[0]["temperature"].double_value(&[]), 0.0);
    gradients[1..].iter().for_each(|other| assert_close(other, &gradients[0]));
}

#[test]
fn a_hundred_clipped_updates_give_the_same_bits_on_one_two_and_four_stages() {
    let net = chain(4, 0.1);
    let trained = |devices: [usize; 4]| {
        let mut rig = Rig::new(&net, net.split(&devices));
        rig.optimizer.max_gradient_norm = Some(0.01);
        assert!(
            rig.train(updates(0..100)).unwrap().iter().all(|report| report.gradient_norm > 0.01)
        );
        bits(&rig.weights())
    };
    let expected = trained([0; 4]);
    for devices in [[0, 0, 1, 1], [0, 1, 2, 3], [3, 1, 0, 2]] {
        assert_eq!(trained(devices), expected);
    }
}

#[test]
fn half_precision_gives_the_same_bits_under_every_split() {
    let net = two_towers(0.1);
    for compute in [Kind::Half, Kind::BFloat16] {
        let trained = |split: Split| {
            let options = changed(Options::default(), |options| options.compute = compute);
            let mut net = net.clone();
            net.loss = squared_error("text video");
            let mut rig = Rig::with_options(&net, split, &options);
            assert!(rig.train(updates(0..3)).unwrap().iter().all(|report| !report.skipped));
            bits(&rig.weights())
        };
        let expected = trained(net.unsplit());
        variants(&net.split(&[0, 1, 2, 0])).for_each(|split| assert_eq!(trained(split), expected));
    }
}

#[test]
fn tensors_large_enough_for_threaded_kernels_give_the_same_bits() {
    let block = |name: &'static str| {
        let node = Node::new(name, "x ids -> x", move |ops, inputs| {
            let wide = ops.linear(&inputs[0], name, None) + ops.embedding("table", &inputs[1]);
            let normed = wide.layer_norm::<Tensor>([301], None, None, 1e-6, false).gelu("none");
            let scaled = ops.dropout(&normed, 0.1) * ops.parameter("gain");
            vec![ops.linear(&scaled, "narrow", None).softmax(0, None)]
        });
        let node = node.with(name, &[301, WIDTH]).with("table", &[VOCABULARY, 301]);
        node.with("gain", &[301]).with("narrow", &[WIDTH, 301])
    };
    let net = Net::whole_batch(["a", "b", "c"].map(block).into(), contrastive("y x"));
    let options = changed(Options::default(), |options| options.threads = 2);
    let trained = |split| {
        let mut rig = Rig::with_options(&net, split, &options);
        rig.optimizer.max_gradient_norm = Some(1e-4);
        rig.train((0..2).map(|seed| batches(seed, &[233, 121]))).unwrap();
        bits(&rig.weights())
    };
    let expected = trained(net.unsplit());
    for recompute in [Recompute::Never, Recompute::Always, Recompute::Replay] {
        let split = changed(net.split(&[0, 1, 2]), |split| split.recompute = recompute);
        assert!(trained(split) == expected, "{recompute:?}");
    }
}

#[test]
fn planning_runs_no_layer_and_a_kept_pass_runs_once() {
    let (net, passes) = (chain(3, 0.5), Arc::default());
    let split = changed(net.split(&[0, 1, 2]), |split| split.recompute = Recompute::Never);
    Plan::new(&net.model(&passes), &split, "train", 4, 2).unwrap();
    assert!(passes.lock().unwrap().is_empty());

    let mut rig = Rig::new(&net, split);
    rig.update(&batches(0, &[2; 4])).unwrap();
    let counts: Vec<_> = rig.passes.lock().unwrap().values().map(Vec::len).collect();
    assert_eq!(counts, [1; 16]);
}

/// This is the only test that uses libtorch's shared generator.
#[test]
fn evaluation_and_recomputation_disturb_no_random_numbers() {
    let net = chain(3, 0.5);
    let trained = |recompute, evaluates: bool| {
        let split = changed(net.split(&[0, 1, 2]), |split| split.recompute = recompute);
        let mut rig = Rig::new(&net, split);
        for batches in updates(0..3) {
            if evaluates {
                rig.evaluate(&batches).unwrap();
            }
            rig.update(&batches).unwrap();
        }
        bits(&rig.weights())
    };
    let shared_draw = || Tensor::rand([8], (Kind::Float, Device::Cpu));
    tch::manual_seed(1);
    let expected = shared_draw();
    tch::manual_seed(1);
    assert_eq!(trained(Recompute::Always, true), trained(Recompute::Never, false));
    assert_eq!(shared_draw(), expected);
}
