//! Measured costs, and the search for a placement.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_runtime::{
    Batch, Context, Graph, GroupDevices, Init, Layer, LayerError, Model, Options, Parameter,
    Placement, Plan, Profiler, Split,
};
use rand::Rng;
use tch::{Device, Kind, Tensor};

use crate::support::draw::Draw;
use crate::support::*;

/// This layer scales its columns, and counts its forward passes.
struct Counted {
    weight: Parameter,
    passes: Arc<AtomicUsize>,
}

impl Layer for Counted {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        self.passes.fetch_add(1, Ordering::Relaxed);
        Ok(vec![&inputs[0] * context.parameter(self.weight)])
    }

    fn cost_key(&self) -> Option<String> {
        Some(String::new())
    }
}

/// Measures a chain of four equal layers. Returns which of them ran, and the predicted peak.
fn measure(cache: &Path, rows: i64, options: Options) -> ([bool; 4], u64) {
    let passes = [(); 4].map(|()| Arc::new(AtomicUsize::new(0)));
    let (mut model, mut graph) = (Model::default(), Graph::new("run", &["x"]));
    for (index, passes) in passes.iter().cloned().enumerate() {
        let layer = model.layer("chain", |scope| Counted {
            weight: scope.parameter(&index.to_string(), &[10], Init::Normal(1.0)),
            passes,
        });
        graph = graph.then(layer, &["x"], &["x"]);
    }
    model.graph(graph.outputs(&["x"])).unwrap();
    let model = Arc::new(model);
    let batch = Batch::new(rows as usize).with("x", Tensor::ones([rows, 10], tch::kind::FLOAT_CPU));
    let profiler = changed(Profiler::new(Device::Cpu, options), |profiler| {
        profiler.cache = Some(cache.to_owned())
    });
    let mut split = Split::new(Placement::balanced(&model, 1).unwrap(), vec![Device::Cpu]);
    split.costs = profiler.measure(&model, "run", [batch.clone(), batch], 1).unwrap();
    let peak = Plan::new(&model, &split, "run", 1, rows as usize).unwrap().peak_bytes()[0];
    (passes.map(|passes| passes.load(Ordering::Relaxed) > 0), peak)
}

#[test]
fn equal_layers_are_measured_once_and_again_only_when_something_changes() {
    let cache = tempfile::tempdir().unwrap();
    let ran = |rows, options| measure(cache.path(), rows, options).0;
    // The first reads a field and the last feeds nothing, so only the middle two are equal.
    let distinct = [true, true, false, true];
    // An input and an output of 3 x 10 floats.
    assert_eq!(measure(cache.path(), 3, Options::default()), (distinct, 240));
    assert_eq!(measure(cache.path(), 3, Options::default()), ([false; 4], 240));
    assert_eq!(ran(4, Options::default()), distinct);
    assert_eq!(ran(3, changed(Options::default(), |options| options.threads = 2)), distinct);
    assert_eq!(
        ran(3, changed(Options::default(), |options| options.compute = Kind::BFloat16)),
        distinct
    );

    for entry in std::fs::read_dir(cache.path()).unwrap() {
        std::fs::write(entry.unwrap().path(), "{\"cut sh").unwrap();
    }
    assert_eq!(measure(cache.path(), 3, Options::default()), (distinct, 240));
}

#[test]
fn on_small_models_tuning_finds_what_trying_every_placement_finds() {
    for seed in 0..20 {
        let mut draw = Draw::new(seed);
        let net = draw.net(5);
        let (model, devices) = (net.model(&Arc::default()), draw.random.random_range(2..=3_usize));
        let budget = if seed % 2 == 0 { i64::MAX } else { 9000 };
        let seconds = |placement: &Placement| {
            let mut split = Split::new(placement.clone(), vec![Device::Cpu; devices]);
            split.budgets = Some(vec![budget as u64; devices]);
            Plan::new(&model, &split, "train", 4, 1).ok().map(|plan| plan.seconds())
        };
        let placement = |number: usize| {
            let device =
                |layer: usize| GroupDevices::All(number / devices.pow(layer as u32) % devices);
            let groups = net
                .layers
                .iter()
                .enumerate()
                .map(|(layer, node)| (node.name.as_str(), device(layer)));
            Placement::new(&model, &groups.collect::<Vec<_>>(), Some(devices)).unwrap()
        };
        let all = (0..devices.pow(net.layers.len() as u32)).map(placement);
        let fastest = all.filter_map(|placement| seconds(&placement)).min_by(f64::total_cmp);

        let start = Split::new(placement(0), vec![Device::Cpu; devices]);
        let tuned = start.tune(&model, "train", 4, 1, |_| vec![budget; devices]).unwrap();
        assert_eq!(tuned.first().and_then(seconds), fastest, "seed {seed}");
    }
}

#[test]
fn on_a_long_chain_tuning_spreads_a_lopsided_split_and_respects_what_fits() {
    // With the loss, sixteen layers of one cost.
    let net = chain(15, 0.0);
    let model = net.model(&Arc::default());
    let lopsided = changed(net.unsplit(), |split| split.devices = vec![Device::Cpu; 4]);
    let seconds = |placement: &Placement| {
        let split = changed(lopsided.clone(), |split| split.placement = placement.clone());
        Plan::new(&model, &split, "train", 16, 1).unwrap().seconds()
    };
    let tuned = lopsided.tune(&model, "train", 16, 1, |_| vec![i64::MAX; 4]).unwrap();
    let speed_up = seconds(&lopsided.placement) / seconds(&tuned[0]);
    assert!(speed_up > 3.5, "{speed_up}");
    assert!(seconds(&tuned[0]) < seconds(&Placement::balanced(&model, 4).unwrap()));

    let layers_on_first = |placement: &Placement| {
        placement.groups(&model).iter().filter(|(_, on)| on[0] == 0).count()
    };
    let small_first = |placement: &Placement| vec![1 - layers_on_first(placement) as i64, 0, 0, 0];
    let tuned = lopsided.tune(&model, "train", 16, 1, small_first).unwrap();
    assert!(!tuned.is_empty() && tuned.iter().all(|placement| layers_on_first(placement) <= 1));
}
