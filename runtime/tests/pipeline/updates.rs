//! What holds for all devices at once: denominators, clipping, loss scaling and the step.

use std::sync::Arc;

use baton_runtime::{Batch, Checkpoint, Error, LossScaling, Options};
use tch::{Kind, Tensor};

use crate::support::*;

/// Builds a net in which each layer adds its factor times a scalar parameter to `x`, so that is its
/// gradient.
fn slopes(terms: &[(&'static str, f64)]) -> Net {
    let layer = |(index, &(name, factor)): (usize, &(&'static str, f64))| {
        let node = Node::new(&format!("layer{index}"), "x -> x", move |ops, inputs| {
            vec![&inputs[0] + ops.parameter(name) * factor]
        });
        node.with(name, &[])
    };
    let loss = Node::new("loss", "x", |_, inputs| vec![inputs[0].select(1, 0).sum(None)]);
    Net::summed(terms.iter().enumerate().map(layer).collect(), loss)
}

/// Builds three stages. Where the field `gate` is zero, one gradient of the first is not finite.
fn fragile() -> Rig {
    let root = Node::new("root", "x gate -> x", |ops, inputs| {
        let parameter = ops.parameter("root");
        vec![&inputs[0] + (&parameter - parameter.detach() + &inputs[1]).sqrt()]
    });
    let layers = vec![root.with("root", &[]), dense("a", "x -> x"), dense("b", "x -> x")];
    let net = Net::summed(layers, squared_error("x y"));
    Rig::new(&net, net.split(&[0, 1, 2]))
}

fn gated(gate: f32) -> Vec<Batch> {
    batches(0, &[2, 2]).into_iter().map(|batch| batch.with("gate", Tensor::from(gate))).collect()
}

#[test]
fn the_gradient_depends_neither_on_the_number_of_micro_batches_nor_on_earlier_updates() {
    let net = chain(3, 0.0);
    let mut rig = Rig::new(&net, net.split(&[0, 1, 2]));
    rig.optimizer.learning_rate = Arc::new(|_| 0.0);
    rig.check_update(&batches(0, &[12]));
    let expected = rig.gradients();
    for rows in [&[4; 3][..], &[3; 4], &[1; 12]] {
        rig.update(&batches(0, rows)).unwrap();
        assert_close(&rig.gradients(), &expected);
    }
}

#[test]
fn a_token_loss_is_divided_by_the_valid_tokens_of_the_whole_update() {
    let mut net = slopes(&[("a", 3.0), ("b", 4.0)]);
    net.loss = Node::new("loss", "valid x", |_, inputs| {
        vec![(inputs[1].select(1, 0) * &inputs[0]).sum(None)]
    });
    net.denominators =
        Some(vec![|batch| batch.field("valid").unwrap().sum(None).double_value(&[])]);
    let with_valid = |count: i64| {
        let valid: Vec<_> = (0..50).map(|token| token < count).collect();
        batch(count as u64, &[50]).with("valid", Tensor::from_slice(&valid))
    };
    let mut rig = Rig::new(&net, net.split(&[0, 1]));
    rig.check_update(&[1, 50, 0].map(with_valid));
    assert_near("the mean slope", &rig.gradients()["a"], &Tensor::from(3.0), 1e-4);

    let nothing_valid = rig.update(&[0, 0].map(with_valid)).unwrap();
    assert_eq!((nothing_valid.loss, nothing_valid.gradient_norm), (0.0, 0.0));
}

#[test]
fn clipping_uses_the_norm_over_all_devices_and_counts_a_tied_weight_once() {
    let apart = (slopes(&[("a", 3.0), ("b", 4.0)]), &[0, 1][..]);
    let tied = (slopes(&[("a", 1.0), ("b", 4.0), ("a", 2.0)]), &[0, 1, 2][..]);
    for (net, devices) in [apart, tied] {
        for (limit, factor) in [(1.0, 0.2), (6.0, 1.0)] {
            let mut rig = Rig::new(&net, net.split(devices));
            rig.optimizer.max_gradient_norm = Some(limit);
            rig.optimizer.loss_scaling = LossScaling::Static(128.0);
            assert_eq!(rig.update(&batches(0, &[2, 2])).unwrap().gradient_norm, 5.0);
            let expected = [("a", 3.0), ("b", 4.0)];
            let expected =
                expected.map(|(name, slope)| (name.into(), Tensor::from(slope * factor)));
            assert_close(&rig.gradients(), &expected.into());
        }
    }
}

#[test]
fn an_overflow_on_one_device_skips_the_update_on_all_and_lowers_the_scale_once() {
    let folder = tempfile::tempdir().unwrap();
    let stored = |rig: &Rig, name: &str| {
        let path = folder.path().join(name);
        Checkpoint::save(&rig.pipeline, &path, &()).unwrap();
        ["weights", "optimizer"]
            .map(|file| std::fs::read(path.join(format!("{file}.safetensors"))).unwrap())
    };
    for (rule, first) in [(LossScaling::Backoff, 16777216.0), (LossScaling::Dynamic, 65536.0)] {
        let mut rig = fragile();
        rig.optimizer.loss_scaling = rule;
        assert_eq!(rig.check_update(&gated(1.0)).loss_scale, first);
        let before = stored(&rig, &format!("{rule:?}-before"));

        let overflow = rig.update(&gated(0.0)).unwrap();
        assert!(overflow.skipped && overflow.loss.is_finite());
        let finite = |(name, gradient): (String, Tensor)| {
            (gradient.isfinite().all().int64_value(&[]) == 1) == (name != "root")
        };
        assert!(rig.gradients().into_iter().all(finite));
        assert!(stored(&rig, &format!("{rule:?}-after")) == before);

        let next = rig.check_update(&gated(1.0));
        assert_eq!((next.update, next.skipped, next.loss_scale), (3, false, first / 2.0));
        assert_eq!(rig.pipeline.progress().applied(), 2);
    }
}

#[test]
fn log_max_takes_its_scale_from_the_largest_gradient_on_any_device() {
    let net = slopes(&[("a", 0.5), ("b", -4.0), ("c", 1.0)]);
    let mut rig = Rig::new(&net, net.split(&[0, 1, 2]));
    rig.optimizer.loss_scaling = LossScaling::LogMax;
    let scales = [0, 1, 2].map(|seed| rig.check_update(&batches(seed, &[2, 2])).loss_scale);
    assert_near(
        "the scales",
        &Tensor::from_slice(&scales),
        &Tensor::from_slice(&[1.0, 16384.0, 16384.0]),
        1e-4,
    );
}

#[test]
fn fifty_skipped_updates_in_a_row_are_an_error() {
    let mut rig = fragile();
    let gates = [vec![0.0; 49], vec![1.0], vec![0.0; 49]].concat();
    rig.train(gates.into_iter().map(gated)).unwrap();
    assert_mentions(&message(rig.update(&gated(0.0))), &["50 updates in a row", "update 100"]);
}

#[test]
fn half_precision_gradients_are_close_to_those_in_f32() {
    let net = chain(3, 0.0);
    let gradients = |compute| {
        let options = changed(Options::default(), |options| options.compute = compute);
        let mut rig = Rig::with_options(&net, net.split(&[0, 1, 2]), &options);
        rig.optimizer.loss_scaling = LossScaling::Static(256.0);
        // The second update shows whether the rounded copies of the weights follow the step.
        rig.optimizer.learning_rate = Arc::new(|_| 0.3);
        rig.optimizer.epsilon = 1.0;
        rig.train(updates(0..2)).unwrap();
        rig.gradients()
    };
    let exact = gradients(Kind::Float);
    // Sixteen roundings at each type's precision.
    for (compute, precision) in [(Kind::Half, -11.0), (Kind::BFloat16, -8.0)] {
        for (name, gradient) in gradients(compute) {
            assert_ne!(gradient, exact[&name]);
            assert_near(&name, &gradient, &exact[&name], 16.0 * f64::exp2(precision));
        }
    }
}

#[test]
fn the_step_is_adamw_at_the_rate_that_the_function_gives() {
    let net = chain(2, 0.0);
    let mut rig = Rig::new(&net, net.split(&[0, 1]));
    rig.optimizer.learning_rate = Arc::new(|progress| 0.01 * (progress.updates() + 1) as f64);
    (rig.optimizer.betas, rig.optimizer.epsilon, rig.optimizer.weight_decay) =
        ((0.8, 0.9), 1e-3, 0.5);
    let name = "layer1.weight";
    let mut weight = rig.weights()[name].to_kind(Kind::Double);
    let (mut first, mut second) = (weight.zeros_like(), weight.zeros_like());
    for (batches, number) in updates(0..4).zip(1..) {
        let rate = 0.01 * f64::from(number);
        assert_eq!(rig.check_update(&batches).learning_rate, rate);
        let gradient = &rig.gradients()[name];
        first = first * 0.8 + gradient * 0.2;
        second = second * 0.9 + gradient.square() * 0.1;
        let root = (&second / (1.0 - 0.9_f64.powi(number))).sqrt() + 1e-3;
        weight = weight * (1.0 - rate * 0.5) - &first / (1.0 - 0.8_f64.powi(number)) / root * rate;
        assert_near(name, &rig.weights()[name], &weight, 1e-5);
    }
}

#[test]
fn the_updates_before_a_bad_input_are_finished_and_the_pipeline_goes_on() {
    let net = chain(2, 0.0);
    let mut rig = Rig::new(&net, net.split(&[0, 1]));
    let result = rig.train(updates(0..2).chain([vec![Batch::new(1)]]).chain(updates(2..4)));
    assert!(matches!(&result, Err(Error::Invalid(why)) if why.contains("lacks the field `x`")));
    assert_mentions(&message(rig.update(&[])), &["at least one micro-batch"]);
    let report = rig.check_update(&batches(0, &[2, 3]));
    assert_eq!((report.update, report.rows), (3, 5));
}
