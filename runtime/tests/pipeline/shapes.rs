//! Micro-batches of any number, size and layout.

use std::time::Duration;

use baton_runtime::Batch;

use crate::support::*;

fn sequences(seed: u64, lengths: &[i64]) -> Vec<Batch> {
    lengths.iter().zip(seed..).map(|(&length, seed)| batch(seed, &[2, length])).collect()
}

#[test]
fn fewer_micro_batches_than_stages_run_under_every_schedule() {
    let updates = [batches(0, &[2]), batches(1, &[2, 2]), batches(2, &[2, 2, 2])];
    check_variants(&chain(4, 0.0), &[0, 1, 2, 3], &updates);
    check_variants(&two_towers(0.0), &[0, 1, 2, 3], &updates);
}

#[test]
fn uneven_micro_batches_and_a_short_last_update_are_weighted_by_rows() {
    check_variants(&chain(3, 0.0), &[0, 1, 2], &[batches(0, &[3, 3, 2, 2]), batches(1, &[3])]);
}

#[test]
fn a_micro_batch_may_have_no_rows() {
    let updates = [batches(0, &[0, 3, 0, 2])];
    check_variants(&chain(3, 0.1), &[0, 1, 2], &updates);
    check_variants(&two_towers(0.1), &[0, 1, 2, 3], &updates);
}

#[test]
fn lengths_may_change_within_an_update_and_between_updates() {
    let updates = [sequences(0, &[7, 19, 3]), sequences(3, &[31, 1, 40])];
    check_variants(&chain(3, 0.0), &[0, 1, 2], &updates);
}

#[test]
fn evaluation_may_use_other_shapes_between_updates() {
    let net = chain(3, 0.0);
    let mut rig = Rig::new(&net, net.split(&[0, 1, 2]));
    rig.check_update(&batches(0, &[2, 2]));
    rig.check_evaluation(&batches(1, &[8, 8, 5]));
    rig.check_update(&batches(2, &[2, 2]));
}

#[test]
fn ragged_shapes_pass_five_unevenly_slow_stages_without_buffering() {
    let mut net = chain(5, 0.0);
    for (position, node) in net.layers.iter_mut().enumerate() {
        let body = node.body.clone();
        node.body = std::sync::Arc::new(move |ops, inputs| {
            let delay = (7 * position + 3 * ops.micro_batch()).pow(2) % 11;
            std::thread::sleep(Duration::from_micros(100 * delay as u64));
            body(ops, inputs)
        });
    }
    for split in variants(&net.split(&[0, 1, 2, 3, 4])) {
        let mut rig = Rig::new(&net, changed(split, |split| split.queue_depth = 0));
        rig.check_update(&sequences(0, &[5, 1, 9, 2, 13, 4, 4]));
    }
}

#[test]
fn several_tensors_cross_each_link_in_both_directions() {
    let mix = |name: &'static str| {
        let node = Node::new(name, "x y -> x y", move |ops, inputs| {
            let mixed = ops.linear(&inputs[0], name, None).tanh();
            vec![&mixed + &inputs[1], mixed * &inputs[1]]
        });
        node.with(name, &[WIDTH, WIDTH])
    };
    let net = Net::summed(["a", "b", "c", "d"].map(mix).into(), squared_error("x y"));
    for queue_depth in [0, 1, 16] {
        for split in variants(&net.split(&[0, 1, 0, 1])) {
            let mut rig = Rig::new(&net, changed(split, |split| split.queue_depth = queue_depth));
            rig.check_update(&batches(0, &[2, 3, 1, 2, 2]));
        }
    }
}

#[test]
fn transposed_sliced_and_expanded_views_arrive_with_their_values() {
    let views = Node::new("views", "x -> transposed sliced expanded", |ops, inputs| {
        let wide = ops.linear(&inputs[0], "wide", None);
        let expanded = wide.narrow(1, 3, 1).expand([-1, WIDTH], false);
        vec![wide.narrow(1, 0, WIDTH).tr(), wide.slice(1, 1, None, 2), expanded]
    });
    let join = Node::new("join", "transposed sliced expanded -> x", |_, inputs| {
        vec![inputs[0].tr() * &inputs[1] + &inputs[2]]
    });
    let net =
        Net::summed(vec![views.with("wide", &[2 * WIDTH, WIDTH]), join], squared_error("x y"));
    for devices in [[0, 0], [0, 1]] {
        check_variants(&net, &devices, &[batches(0, &[WIDTH, 1, 3])]);
    }
}

#[test]
fn a_linear_weight_of_more_dimensions_counts_as_flattened() {
    let patches = Node::new("patches", "x -> x", |ops, x| vec![ops.linear(&x[0], "kernel", None)]);
    let net = Net::summed(vec![patches.with("kernel", &[WIDTH, 2, 3])], squared_error("x y"));
    check_variants(&net, &[0], &[sequences(0, &[3, 2])]);
}
