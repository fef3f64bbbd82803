//! A failure ends the run with one message, hangs nothing, and leaves whole weights.

use std::sync::Arc;

use baton_runtime::{
    Batch, Context, Error, Graph, Layer, LayerError, Model, Options, Pipeline, Placement, Split,
};
use tch::{Device, Tensor};

use crate::support::*;

/// Builds four stages. The second passes `x` to `fault` in a micro-batch whose field `faulty` is set.
pub fn faulty(fault: fn(&Tensor) -> Vec<Tensor>) -> Net {
    let mut net = chain(4, 0.1);
    net.layers[1] = Node::new("middle", "x faulty -> x", move |_, inputs| {
        if inputs[1].int64_value(&[0]) == 1 { fault(&inputs[0]) } else { vec![inputs[0].sin()] }
    });
    net
}

/// Yields five updates, with a fault in the second micro-batch of the third.
pub fn updates_with_a_fault() -> impl Iterator<Item = Vec<Batch>> {
    updates(0..5).zip(1..).map(|(batches, update)| {
        let mark = |(batch, index): (Batch, i32)| {
            batch.with("faulty", Tensor::from_slice(&[i64::from((update, index) == (3, 2))]))
        };
        batches.into_iter().zip(1..).map(mark).collect()
    })
}

/// Returns the failure's message, which must be the same under every variant of the split.
fn failure(net: &Net, options: &Options) -> String {
    let mut healthy = Rig::new(net, net.unsplit());
    healthy.train(updates_with_a_fault().take(2)).unwrap();
    let fail = |(split, queue_depth): (Split, usize)| {
        let split = changed(split, |split| split.queue_depth = queue_depth);
        let mut rig = Rig::with_options(net, split, options);
        let failure = message(rig.train(updates_with_a_fault()));
        assert_eq!(rig.pipeline.progress().updates(), 2);
        assert_eq!(bits(&rig.weights()), bits(&healthy.weights()));
        failure
    };
    let split = net.split(&[0, 1, 2, 3]);
    let mut messages: Vec<_> =
        variants(&split).zip([0, 16].into_iter().cycle()).map(fail).collect();
    messages.dedup();
    assert_eq!(messages.len(), 1, "{messages:?}");
    assert_eq!(messages[0].lines().count(), 1, "{messages:?}");
    messages.remove(0)
}

pub const PLACE: &str = "middle[0] on logical device 1 (micro-batch 2 of update 3)";

#[test]
fn a_panic_names_its_layer_and_leaves_the_weights_of_the_last_whole_update() {
    let failure = failure(&faulty(|_| panic!("out of cheese")), &Options::default());
    assert_mentions(&failure, &[PLACE, "forward pass", "failures.rs", "out of cheese"]);
}

#[test]
fn an_error_from_libtorch_comes_without_its_stack() {
    let failure = failure(&faulty(|x| vec![x.mm(x)]), &Options::default());
    assert!(failure.starts_with(PLACE) && failure.ends_with("(3x6 and 3x6)"), "{failure}");
}

#[test]
fn a_failure_in_the_backward_pass_names_its_layer() {
    let spoil_a_saved_tensor = |x: &Tensor| vec![x.exp().neg_()];
    let failure = failure(&faulty(spoil_a_saved_tensor), &Options::default());
    assert_mentions(&failure, &[PLACE, "input backward pass", "inplace operation"]);
}

#[test]
fn a_wrong_number_of_outputs_is_an_error() {
    let failure = failure(&faulty(|_| Vec::new()), &Options::default());
    assert_mentions(&failure, &[PLACE, "gave 0 outputs, and the graph names 1"]);
}

#[test]
fn a_layer_that_changes_its_input_is_an_error() {
    let failure = failure(&faulty(|x| vec![x.detach().neg_()]), &Options::default());
    assert_mentions(&failure, &[PLACE, "changed one of its inputs in place"]);
}

#[test]
fn the_finite_check_names_the_first_layer_micro_batch_and_update() {
    let options = changed(Options::default(), |options| options.check_finite = true);
    let faults: [fn(&Tensor) -> Vec<Tensor>; 2] =
        [|x| vec![x * f64::NAN], |x| vec![x.abs() / -0.0]];
    for fault in faults {
        let summed = faulty(fault);
        let whole_batch = Net::whole_batch(summed.layers.clone(), contrastive("y x"));
        for net in [summed, whole_batch] {
            assert_eq!(failure(&net, &options), format!("{PLACE} gave a value that is not finite"));
        }
    }
}

#[test]
fn after_a_failure_all_but_reading_the_weights_returns_that_failure() {
    let net = faulty(|_| panic!("out of cheese"));
    let mut rig = Rig::new(&net, net.split(&[0, 1, 2, 3]));
    let failure = message(rig.train(updates_with_a_fault()));
    let (batches, weights) = (updates_with_a_fault().next().unwrap(), rig.weights());
    assert_eq!(message(rig.update(&batches)), failure);
    assert_eq!(message(rig.evaluate(&batches)), failure);
    assert_eq!(message(rig.pipeline.gradients()), failure);
    assert_eq!(message(rig.pipeline.set_weight("layer0.bias", &weights["layer2.bias"])), failure);
}

#[test]
fn two_live_pipelines_drop_in_either_order_also_after_a_failure() {
    let net = faulty(|_| panic!("out of cheese"));
    for (dropped, updates) in [(0, 2), (1, 2), (0, 5), (1, 5)] {
        let mut rigs: Vec<_> = (0..2).map(|_| Rig::new(&net, net.split(&[0, 1, 2, 3]))).collect();
        let result = rigs[dropped].train(updates_with_a_fault().take(updates));
        assert_eq!(result.is_err(), updates == 5);
        let layers_state = rigs[dropped].passes.clone();
        drop(rigs.remove(dropped));
        assert_eq!(Arc::strong_count(&layers_state), 1, "a device's thread still has the model");
        rigs[0].check_update(&updates_with_a_fault().next().unwrap());
    }
}

struct Refusing;

impl Layer for Refusing {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Err("the sequence is too long".into())
    }
}

#[test]
fn an_error_that_a_layer_returns_reaches_the_caller_with_its_place() {
    let _watchdog = Watchdog::start();
    let mut model = Model::default();
    let [first, second] = [(); 2].map(|()| model.layer("blocks", |_| Refusing));
    let graph = Graph::new("run", &[]).then(second, &[], &["x"]).then(first, &["x"], &["x"]);
    model.graph(graph.outputs(&["x"])).unwrap();
    let split = Split::new(Placement::balanced(&model, 2).unwrap(), vec![Device::Cpu; 2]);
    let mut pipeline = Pipeline::new(model, split, &Options::default()).unwrap();
    assert_eq!(
        message(pipeline.forward("run", &[Batch::new(1)])),
        "blocks[1] on logical device 1 (micro-batch 1 of a forward run) failed in its forward \
         pass on CPU device 1: the sequence is too long"
    );
}

#[test]
fn a_miswired_graph_is_refused() {
    let mut model = Model::default();
    let (layer, loss) = (model.layer("blocks", |_| Refusing), model.loss(|_| Refusing));
    let start = || Graph::new("g", &["x"]).then(layer, &["x"], &["h"]);
    let graphs = [
        (start(), "either a loss or outputs"),
        (start().outputs(&["z"]), "no layer gives the output `z`"),
        (start().then(layer, &["h"], &["h"]).outputs(&["h"]), "blocks[0] is applied twice"),
        (start().whole_batch_loss(loss, &["z"]), "loss reads `z`"),
        (start().whole_batch_loss(loss, &["h"]).then(layer, &[], &[]), "nothing may follow"),
        (start().summed_loss(loss, &["h"], &[]), "at least one term"),
    ];
    for (graph, reason) in graphs {
        let result = model.graph(graph);
        assert!(matches!(&result, Err(Error::Invalid(why)) if why.contains(reason)), "{result:?}");
    }
}

#[test]
fn running_out_of_memory_names_the_device_and_what_to_change() {
    let net = faulty(|_| vec![Tensor::empty([1 << 55], tch::kind::FLOAT_CPU)]);
    let failure = failure(&net, &Options::default());
    assert_mentions(&failure, &[PLACE, "on CPU device 1", "out of memory", "`device_memory`"]);
}

#[test]
fn changing_what_a_product_or_an_embedding_has_read_is_refused() {
    let product = Node::new("odd", "x -> x", |ops, inputs| {
        let mut hidden = &inputs[0] * 2.0;
        let output = ops.linear(&hidden, "weight", None);
        hidden += 1.0;
        vec![output]
    });
    let embedding = Node::new("odd", "ids -> x", |ops, inputs| {
        let mut ids = inputs[0].copy();
        let output = ops.embedding("weight", &ids);
        let _ = ids.zero_();
        vec![output]
    });
    for (odd, rows) in [(product, WIDTH), (embedding, VOCABULARY)] {
        let net = Net::summed(vec![odd.with("weight", &[rows, WIDTH])], squared_error("x y"));
        let error = message(Rig::new(&net, net.unsplit()).update(&batches(0, &[2])));
        assert_mentions(&error, &["odd[0]", "changed in place"]);
    }
}
