//! Copies of a pipeline that share an update's micro-batches.

use std::sync::Arc;

use baton_runtime::{Checkpoint, Options, Pipeline, Plan, Profiler};
use tch::{Device, Kind};

use crate::random_graphs::{for_each_seed, problem};
use crate::support::*;

/// Updates have one to eight micro-batches, so replicas get unequal numbers, and at times none.
#[test]
fn replicas_give_the_loss_gradients_and_outputs_of_the_plain_model() {
    for_each_seed(4000..4100, |seed| {
        let (net, split, updates) = problem(seed);
        let mut rig = Rig::new(&net, replicated(&split, 2 + seed as usize % 3));
        updates[..2].iter().for_each(|batches| _ = rig.check_update(batches));
        rig.check_evaluation(&updates[2]);
    });
}

#[test]
fn one_number_of_replicas_gives_the_same_bits_under_every_split() {
    for_each_seed(5000..5060, |seed| {
        let (net, split, updates) = problem(seed);
        let run = |split| {
            let mut rig = Rig::new(&net, replicated(&split, 2 + seed as usize % 2));
            rig.optimizer.max_gradient_norm = Some(0.05);
            rig.train(updates.clone()).unwrap();
            bits(&rig.weights())
        };
        assert_eq!(run(split), run(net.unsplit()));
    });
}

#[test]
fn replicas_keep_to_their_budgets() {
    for_each_seed(6000..6040, |seed| {
        let mut draw = draw::Draw::new(seed);
        let net = draw.net(9);
        let (model, mut split) =
            (Arc::new(net.model(&Arc::default())), replicated(&draw.split(&net, 3), 2));
        let largest = indexed(&batches(seed, &[4])).remove(0);
        let profiler = Profiler::new(Device::Cpu, Options::default());
        split.costs = profiler.measure(&model, "train", [largest.clone(), largest], 7).unwrap();
        draw.tighten(&mut split, |split| Plan::new(&model, split, "train", 7, 4));
        let budgets = split.budgets.clone().unwrap();
        let mut rig = Rig::new(&net, split);
        rig.check_update(&batches(seed, &[4; 7]));
        let peaks = rig.pipeline.peak_bytes();
        assert!(
            peaks.iter().zip(&budgets).all(|(peak, most)| peak <= most),
            "{peaks:?} {budgets:?}"
        );
    });
}

#[test]
fn a_checkpoint_of_sharded_optimizer_state_goes_on_under_any_number_of_replicas() {
    let (net, folder) = (two_towers(0.1), tempfile::tempdir().unwrap());
    let (split, saved) = (net.split(&[0, 0, 1, 1]), folder.path().join("saved"));
    let mut unbroken = Rig::new(&net, replicated(&split, 2));
    unbroken.train(updates(0..3)).unwrap();
    Checkpoint::save(&unbroken.pipeline, &saved, &()).unwrap();
    unbroken.train(updates(3..6)).unwrap();
    for replicas in 1..=3 {
        let mut resumed = Rig::new(&net, replicated(&split, replicas));
        Checkpoint::open(&saved).unwrap().restore(&mut resumed.pipeline).unwrap();
        resumed.train(updates(3..6)).unwrap();
        assert_close(&resumed.weights(), &unbroken.weights());
        assert!(replicas != 2 || bits(&resumed.weights()) == bits(&unbroken.weights()));
    }
}

#[test]
fn each_replica_holds_its_part_of_the_optimizer_state() {
    let mut net = chain(8, 0.0);
    for (index, layer) in net.layers.iter_mut().enumerate() {
        *layer = Node::new(&format!("layer{index}"), "x -> x", |_, _| Vec::new())
            .with(&format!("weight{index}"), &[64, 64]);
    }
    let model = net.model(&Arc::default());
    let in_weights = |replicas| {
        let resident = replicated(&net.unsplit(), replicas).resident(&model, Kind::Float)[0];
        resident.optimizer_bytes as f64 / resident.parameter_bytes as f64
    };
    // Its own gradients, two moments of its shard, and room to receive one of the eight layers.
    assert_eq!([1, 2, 8].map(in_weights), [3.0, 1.0 + 1.0 + 0.125, 1.0 + 0.25 + 0.125]);
}

#[test]
fn devices_that_replicas_cannot_share_equally_are_refused() {
    let net = chain(3, 0.0);
    let split = changed(net.split(&[0, 1, 2]), |split| split.replicas = 2);
    let refusal = message(Pipeline::new(net.model(&Arc::default()), split, &Options::default()));
    assert_mentions(&refusal, &["3 devices", "2 replicas"]);
}
