//! Values without gradients, edges that skip stages, and weights that are frozen, tied or reused.

use baton_runtime::Batch;
use tch::{Kind, Reduction};

use crate::support::*;

fn two_updates() -> Vec<Vec<Batch>> {
    updates(0..2).collect()
}

fn cross_entropy(wires: &str) -> Node {
    Node::new("loss", wires, |_, inputs| {
        vec![inputs[0].cross_entropy_loss::<&tch::Tensor>(
            &inputs[1],
            None,
            Reduction::Sum,
            -1,
            0.0,
        )]
    })
}

#[test]
fn token_ids_feed_a_recomputed_first_stage_and_any_part_may_be_frozen() {
    for frozen in [&[][..], &[0], &[1], &[0, 1], &[2, 3], &[0, 1, 2, 3]] {
        let mut net = two_towers(0.0);
        frozen.iter().for_each(|&layer| net.layers[layer].frozen = true);
        check_variants(&net, &[0, 1, 2, 3], &two_updates());
    }
}

#[test]
fn frozen_weights_neither_step_nor_decay() {
    let mut net = chain(3, 0.0);
    net.layers[1].frozen = true;
    let mut rig = Rig::new(&net, net.split(&[0, 1, 2]));
    let before = bits(&rig.weights());
    rig.train(updates(0..3)).unwrap();
    for (name, after) in bits(&rig.weights()) {
        assert_eq!(after == before[&name], name.starts_with("layer1"), "{name}");
    }
}

#[test]
fn floats_booleans_and_integers_cross_three_stages() {
    let first = Node::new("first", "x ids -> x mask ids", |ops, inputs| {
        vec![ops.linear(&inputs[0], "first", None), inputs[0].gt(0.0), inputs[1].flip(0)]
    });
    let middle = Node::new("middle", "x mask ids -> x mask ids", |_, inputs| {
        vec![inputs[0].tanh(), inputs[1].logical_not(), inputs[2].shallow_clone()]
    });
    let last = Node::new("last", "x mask ids -> x", |ops, inputs| {
        assert_eq!([inputs[1].kind(), inputs[2].kind()], [Kind::Bool, Kind::Int64]);
        vec![inputs[0].masked_fill(&inputs[1], 0.0) + ops.embedding("table", &inputs[2])]
    });
    let layers = vec![
        first.with("first", &[WIDTH, WIDTH]),
        middle,
        last.with("table", &[VOCABULARY, WIDTH]),
    ];
    check_variants(&Net::summed(layers, squared_error("x y")), &[0, 1, 2], &two_updates());
}

#[test]
fn constant_floats_travel_beside_activations_and_get_no_gradient() {
    let carry = |name: &'static str, wires| {
        let node = Node::new(name, wires, move |ops, inputs| {
            assert!(!inputs[1].requires_grad() && !inputs[2].requires_grad());
            let masked = ops.linear(&inputs[0], name, None) * &inputs[1];
            vec![masked, inputs[1].abs(), inputs[2].shallow_clone()]
        });
        node.with(name, &[WIDTH, WIDTH])
    };
    let onward = "h mask target -> h mask target";
    let layers = vec![carry("a", "x x y -> h mask target"), carry("b", onward), carry("c", onward)];
    check_variants(&Net::summed(layers, squared_error("h target")), &[0, 1, 2], &two_updates());
}

#[test]
fn a_stage_may_ignore_an_input_on_some_micro_batches() {
    for ignored_parity in [0, 1] {
        let join = Node::new("join", "a b -> x", move |ops, inputs| {
            let ignores = ops.micro_batch() % 2 == ignored_parity;
            vec![if ignores { inputs[0].sin() } else { &inputs[0] * &inputs[1] }]
        });
        let layers = vec![dense("a", "x -> a"), dense("b", "y -> b"), join];
        let updates = [batches(0, &[2, 2, 2, 2]), batches(1, &[2]), batches(2, &[2, 2, 2])];
        check_variants(&Net::summed(layers, squared_error("x y")), &[0, 1, 2], &updates);
    }
}

#[test]
fn an_embedding_tied_to_the_head_stays_one_weight() {
    let head = Node::new("head", "x -> x", |ops, x| vec![ops.linear(&x[0], "table", None)]);
    let head = head.with("table", &[VOCABULARY, WIDTH]);
    let layers = vec![embed("words", "ids -> x"), dense("a", "x -> x"), dense("b", "x -> x"), head];
    let net = Net::summed(layers, cross_entropy("x labels"));
    let trained = |devices: [usize; 4]| {
        let mut rig = Rig::new(&net, net.split(&devices));
        rig.train(updates(0..20)).unwrap();
        // The reference has one table, so a copy that had drifted would show.
        rig.check_update(&batches(20, &[3, 3]));
        bits(&rig.weights())
    };
    for devices in [[0, 1, 2, 3], [0, 1, 1, 0], [3, 2, 1, 0]] {
        assert_eq!(trained(devices), trained([0; 4]));
    }
}

#[test]
fn setting_a_tied_weight_reaches_every_copy() {
    let layers = vec![embed("a", "ids -> a"), embed("b", "labels -> b")];
    let net = Net::summed(layers, squared_error("a b"));
    let mut rig = Rig::new(&net, net.split(&[0, 1]));
    let table = batch(0, &[VOCABULARY]).field("x").unwrap().to_kind(Kind::Half);
    rig.pipeline.set_weight("table", &table).unwrap();
    assert_eq!(rig.weights()["table"], table.to_kind(Kind::Float));
    rig.check_update(&batches(0, &[3, 3]));
}

#[test]
fn a_weight_used_several_times_in_a_layer_counts_once_per_use() {
    let unrolled = Node::new("unrolled", "x -> x", |ops, inputs| {
        let mut state = inputs[0].matmul(&ops.parameter("cell"));
        for _ in 0..3 {
            state = ops.linear(&(state + &inputs[0]), "cell", Some("bias")).tanh();
        }
        vec![state]
    });
    let unrolled = unrolled.with("cell", &[WIDTH, WIDTH]).with("bias", &[WIDTH]);
    let layers = vec![dense("a", "x -> x"), unrolled, dense("b", "x -> x")];
    check_variants(&Net::summed(layers, squared_error("x y")), &[0, 1, 2], &two_updates());
}

#[test]
fn a_value_that_feeds_three_later_stages_gets_the_sum_of_their_gradients() {
    let layers = vec![
        dense("encoder", "x -> memory"),
        dense("a", "y memory -> h"),
        dense("b", "h memory -> h"),
        dense("c", "h memory -> h"),
    ];
    check_variants(&Net::summed(layers, squared_error("h y")), &[0, 1, 2, 3], &two_updates());
}

#[test]
fn middle_and_last_stages_read_their_own_fields_of_the_batch() {
    let head = Node::new("head", "x -> x", |ops, x| vec![ops.linear(&x[0], "head", None)]);
    let layers = vec![
        dense("first", "x -> x"),
        embed("words", "ids -> text"),
        dense("middle", "x text -> x"),
        head.with("head", &[VOCABULARY, WIDTH]),
    ];
    check_variants(&Net::summed(layers, cross_entropy("x labels")), &[0, 1, 1, 2], &two_updates());
}

#[test]
fn a_layer_may_change_a_product_or_looked_up_rows_in_place() {
    let node = Node::new("in_place", "x ids -> x", |ops, inputs| {
        let mut rows = ops.embedding("table", &inputs[1]);
        rows += ops.linear(&inputs[0], "weight", None).tanh_();
        vec![ops.linear(&rows, "weight", None).sigmoid_()]
    });
    let node = node.with("table", &[VOCABULARY, WIDTH]).with("weight", &[WIDTH, WIDTH]);
    check_variants(&Net::summed(vec![node], squared_error("x y")), &[0], &two_updates());
}

#[test]
fn an_output_that_is_a_weight_does_not_change_with_later_updates() {
    let node = Node::new("constant", "-> x", |ops, _| vec![ops.parameter("value")]);
    let net = Net::summed(vec![node.with("value", &[WIDTH])], squared_error("x y"));
    let mut rig = Rig::new(&net, net.unsplit());
    let (before, outputs) = (rig.weights(), rig.evaluate(&batches(0, &[1])).unwrap());
    rig.check_update(&batches(0, &[2, 2]));
    assert_ne!(rig.weights()["value"], before["value"]);
    assert_eq!(outputs[0].field("x").unwrap(), &before["value"]);
}
