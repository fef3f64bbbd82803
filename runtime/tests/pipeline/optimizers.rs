//! AdamW's variants and LAMB, against their formulas in f64.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_runtime::{BiasCorrection, LossScaling, Optimizer};
use tch::{Kind, Tensor};

use crate::support::*;

const RATE: f64 = 0.05;

/// Builds a net in which `table` is tied across two devices, and `idle` gets no gradient.
fn net() -> Net {
    let head = Node::new("head", "x -> x", |ops, inputs| {
        vec![ops.linear(&inputs[0], "table", None).narrow(1, 0, WIDTH)]
    });
    let head = head.with("table", &[VOCABULARY, WIDTH]).with("idle.bias", &[3]);
    Net::summed(vec![embed("words", "ids -> x"), dense("a", "x -> x"), head], squared_error("x y"))
}

fn optimizer(correction: BiasCorrection, trust: Option<[f64; 2]>) -> Optimizer {
    changed(Optimizer::adamw(RATE), |optimizer| {
        // Large enough for its place to matter.
        optimizer.epsilon = 1e-2;
        (optimizer.weight_decay, optimizer.decays) =
            (0.3, Arc::new(|name: &str| !name.ends_with("bias")));
        (optimizer.max_gradient_norm, optimizer.loss_scaling) =
            (Some(0.5), LossScaling::Static(64.0));
        (optimizer.bias_correction, optimizer.trust_ratio) =
            (correction, trust.map(|[least, most]| least..=most));
    })
}

/// Returns the change of one weight in step number `step`.
fn change(
    optimizer: &Optimizer,
    step: i32,
    name: &str,
    weight: &Tensor,
    [first, second]: &[Tensor; 2],
) -> Tensor {
    let [first_bias, second_bias] = [0.9_f64, 0.999].map(|beta| 1.0 - beta.powi(step));
    let (first, second, rate) = match optimizer.bias_correction {
        BiasCorrection::Moments => (first / first_bias, second / second_bias, RATE),
        BiasCorrection::LearningRate => {
            (first.copy(), second.copy(), RATE * second_bias.sqrt() / first_bias)
        }
        _ => (first.copy(), second.copy(), RATE),
    };
    let direction =
        first / (second.sqrt() + 1e-2) + weight * if name.ends_with("bias") { 0.0 } else { 0.3 };
    let [size, length] = [weight, &direction].map(|tensor| tensor.norm().double_value(&[]));
    let ratio = optimizer.trust_ratio.as_ref().filter(|_| size > 0.0 && length > 0.0);
    -direction
        * rate
        * ratio.map_or(1.0, |range| (size / length).clamp(*range.start(), *range.end()))
}

#[test]
fn every_variant_follows_its_formula_with_and_without_replicas() {
    let net = net();
    for correction in [BiasCorrection::Moments, BiasCorrection::LearningRate, BiasCorrection::Off] {
        for trust in [None, Some([0.0, 1e3]), Some([0.01, 0.03]), Some([5.0, 6.0])] {
            for replicas in [1, 3] {
                let mut rig = Rig::new(&net, replicated(&net.split(&[0, 1, 2]), replicas));
                rig.optimizer = optimizer(correction, trust);
                rig.pipeline
                    .set_weight("a.bias", &Tensor::zeros(WIDTH, tch::kind::FLOAT_CPU))
                    .unwrap();
                let mut moments = BTreeMap::new();
                for (step, batches) in (1..).zip(updates(0..3)) {
                    let before = rig.weights();
                    rig.update(&batches).unwrap();
                    let after = rig.weights();
                    for (name, gradient) in rig.gradients() {
                        let [weight, gradient] =
                            [&before[&name], &gradient].map(|it| it.to_kind(Kind::Double));
                        let zeros = || [weight.zeros_like(), weight.zeros_like()];
                        let both = moments.entry(name.clone()).or_insert_with(zeros);
                        *both = [
                            &both[0] * 0.9 + &gradient * 0.1,
                            &both[1] * 0.999 + gradient.square() * 0.001,
                        ];
                        let expected = change(&rig.optimizer, step, &name, &weight, both);
                        let what = format!(
                            "{name} at step {step} of {correction:?}, {trust:?}, {replicas}"
                        );
                        assert_near(&what, &(&after[&name] - weight), &expected, 1e-4);
                    }
                }
            }
        }
    }
}

#[test]
fn lamb_gives_the_same_bits_under_every_split() {
    let net = net();
    for replicas in [1, 2] {
        let run = |split| {
            let mut rig = Rig::new(&net, replicated(&split, replicas));
            rig.optimizer = optimizer(BiasCorrection::Off, Some([0.01, 10.0]));
            rig.train(updates(0..3)).unwrap();
            bits(&rig.weights())
        };
        let expected = run(net.unsplit());
        let unbuffered = changed(net.split(&[1, 0, 2]), |split| split.queue_depth = 0);
        variants(&unbuffered).for_each(|split| assert_eq!(run(split), expected));
    }
}

#[test]
fn a_weight_that_a_recurrence_uses_many_times_gets_the_sum() {
    let unrolled = Node::new("cell", "x -> x", |ops, inputs| {
        let step = |state: Tensor, _| ops.linear(&state, "weight", Some("bias")).tanh();
        vec![(0..5).fold(inputs[0].shallow_clone(), step)]
    });
    let cell = unrolled.with("weight", &[WIDTH, WIDTH]).with("bias", &[WIDTH]);
    let net = Net::summed(vec![dense("a", "x -> x"), cell], squared_error("x y"));
    check_variants(
        &net,
        &[0, 1],
        &[batches(0, &[2, 3]), vec![batch(1, &[2, 3]), batch(2, &[1, 2])]],
    );
}
