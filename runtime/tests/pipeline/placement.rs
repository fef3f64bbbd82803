//! Every layer gets a device, or the placement is refused.

use std::sync::Arc;

use baton_runtime::GroupDevices::{All, Each};
use baton_runtime::{
    Context, Error, Graph, GroupDevices, Layer, LayerCost, LayerError, Model, Options, Pipeline,
    Placement, Plan, Split,
};
use tch::{Device, Tensor};

use crate::support::*;

struct Idle;

impl Layer for Idle {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(Vec::new())
    }
}

/// Returns why a model of seven `blocks` and a `head` cannot be placed so on two devices.
fn refusal(groups: &[(&str, GroupDevices)]) -> String {
    let mut model = Model::default();
    for group in [["blocks"; 7].as_slice(), &["head"]].concat() {
        model.layer(group, |_| Idle);
    }
    message(Placement::new(&model, groups, Some(2)))
}

#[test]
fn seven_layers_on_two_devices_all_run() {
    let net = chain(7, 0.0);
    let placement = Placement::balanced(&net.model(&Arc::default()), 2).unwrap();
    let options = changed(Options::default(), |options| options.traced_updates = u64::MAX);
    let mut rig = Rig::with_options(&net, Split::new(placement, vec![Device::Cpu; 2]), &options);
    let timeline = rig.check_update(&batches(0, &[3])).timeline;
    let forwards = timeline.iter().filter(|span| span.action == "forward");
    let devices: Vec<_> = forwards.map(|span| span.device).collect();
    // The loss is the eighth.
    assert_eq!(devices, [0, 0, 0, 0, 1, 1, 1, 1]);
}

struct Weighing(f64);

impl Layer for Weighing {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Err("placing runs no layer".into())
    }

    fn estimate(&self, _: usize) -> LayerCost {
        LayerCost::from_flops(self.0)
    }
}

#[test]
fn the_end_of_a_light_tower_evens_out_a_heavy_one_and_a_chain_keeps_its_order() {
    let place = |heavy_input: &str| {
        let (mut model, mut graph) = (Model::default(), Graph::new("both", &["light", "heavy"]));
        for _ in 0..4 {
            graph = graph.then(model.layer("light", |_| Weighing(1.0)), &["light"], &["light"]);
        }
        for input in [heavy_input, "heavy"] {
            graph = graph.then(model.layer("heavy", |_| Weighing(6.0)), &[input], &["heavy"]);
        }
        model.graph(graph.outputs(&["light", "heavy"])).unwrap();
        let groups = Placement::balanced(&model, 2).unwrap().groups(&model);
        groups.into_iter().flat_map(|(_, devices)| devices).collect::<Vec<_>>()
    };
    assert_eq!(place("heavy"), [0, 0, 1, 1, 0, 1]);
    assert_eq!(place("light"), [0, 0, 0, 0, 0, 1]);
}

#[test]
fn a_misspelt_repeated_or_unassigned_group_is_refused() {
    let (blocks, head) = (("blocks", All(0)), ("head", All(1)));
    let misspelt = refusal(&[("blokcs", All(0)), head.clone()]);
    assert_mentions(&misspelt, &["no group `blokcs`", "Did you mean `blocks`?"]);
    assert_mentions(&refusal(&[blocks.clone(), head.clone(), head]), &["`head` is placed twice"]);
    assert_mentions(&refusal(&[blocks]), &["no device is given for `head`"]);
}

#[test]
fn a_list_that_is_too_short_or_out_of_range_is_refused() {
    let with_blocks =
        |devices: &[usize]| refusal(&[("blocks", Each(devices.into())), ("head", All(1))]);
    assert_mentions(&with_blocks(&[0, 0, 0, 1, 1, 1]), &["`blocks` has 7 layers", "places 6"]);
    let out_of_range = with_blocks(&[0, 0, 0, 1, 1, 2, 1]);
    assert_mentions(&out_of_range, &["blocks[5] is placed on device 2", "0 to 1"]);
}

#[test]
fn a_split_that_cannot_be_used_is_refused() {
    let net = chain(2, 0.0);
    let model = net.model(&Arc::default());
    let refusal = |change: fn(&mut Split)| {
        message(Plan::new(&model, &changed(net.split(&[0, 1]), change), "train", 2, 1))
    };
    assert_mentions(&refusal(|split| split.devices.clear()), &["at least one device"]);
    assert_mentions(&refusal(|split| split.budgets = Some(vec![1])), &["1 budgets for 2"]);
    assert_mentions(&refusal(|split| split.transfer_bytes_per_second = 0.0), &["transfer speed"]);
    let other = Pipeline::new(model, chain(3, 0.0).unsplit(), &Options::default());
    assert_mentions(&message(other), &["another model"]);
}

#[test]
fn an_update_that_does_not_fit_runs_nothing() {
    let mut net = chain(2, 0.0);
    net.layers[1].cost.saved_bytes = 1000;
    let mut rig =
        Rig::new(&net, changed(net.split(&[0, 1]), |split| split.budgets = Some(vec![999; 2])));
    let result = rig.update(&batches(0, &[2, 2]));
    assert!(matches!(result, Err(Error::DoesNotFit { device: 1, needed: 1000, budget: 999 })));
    assert!(rig.passes.lock().unwrap().is_empty());
}
