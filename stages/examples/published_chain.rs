//! Simulates one update of the published WebVid config on eight devices: as Baton runs it, with
//! the towers side by side, and as its trainer does, in one chain of eight stages.
//!
//! Both use the layers' estimates, so the figures are the same on every machine.

use baton_runtime::GroupDevices::{All, Each};
use baton_runtime::{
    Context, Graph, Init, Layer, LayerCost, LayerError, Model, Placement, Plan, Recompute, Result,
    Schedule, Split,
};
use baton_stages::frozen_in_time::{self, Config, Negatives};
use tch::{Device, Tensor};

const MICRO_BATCHES: usize = 15;
const ROWS: usize = 14;

fn main() -> Result<()> {
    let towers = published_model(Negatives::MicroBatch)?;
    let (chain, whole_batch) = (as_one_chain(&towers)?, published_model(Negatives::Batch)?);
    let cases = [
        (
            "one chain, 1f1b, all recomputed (as published)",
            &chain,
            Schedule::OneForwardOneBackward,
            Recompute::Always,
        ),
        ("one chain, 1f1b, all kept", &chain, Schedule::OneForwardOneBackward, Recompute::Never),
        ("two towers, 1f1b, all kept", &towers, Schedule::OneForwardOneBackward, Recompute::Never),
        ("two towers, auto, all recomputed", &towers, Schedule::Auto, Recompute::Always),
        ("two towers, auto, all kept", &towers, Schedule::Auto, Recompute::Never),
        (
            "two towers, auto, all kept, whole-batch negatives",
            &whole_batch,
            Schedule::Auto,
            Recompute::Never,
        ),
    ];
    for (name, model, schedule, recompute) in cases {
        println!("{:6.1} s  {name}", plan(model, schedule, recompute)?.seconds());
    }
    Ok(())
}

fn published_model(negatives: Negatives) -> Result<Model> {
    let mut config = Config::default();
    (config.text.max_tokens, config.video.planned_frames, config.negatives) = (64, 2, negatives);
    frozen_in_time::model(&config)
}

fn placement(model: &Model) -> Result<Placement> {
    let groups = [
        ("txt_embeddings", All(0)),
        ("txt_transformer", Each(vec![1, 1, 1, 2, 2, 2])),
        ("txt_proj", All(2)),
        ("vid_patch_embed", All(3)),
        ("vid_blocks", Each(vec![4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 7, 7])),
        ("vid_proj", All(7)),
    ];
    Placement::new(model, &groups, None)
}

fn plan(model: &Model, schedule: Schedule, recompute: Recompute) -> Result<Plan> {
    let mut split = Split::new(placement(model)?, vec![Device::Cpu; 8]);
    (split.schedule, split.recompute) = (schedule, recompute);
    Plan::new(model, &split, frozen_in_time::TRAIN, MICRO_BATCHES, ROWS)
}

/// Builds stand-ins with the costs of the model's layers, each of which waits for the one before it.
fn as_one_chain(model: &Model) -> Result<Model> {
    let timeline = plan(model, Schedule::GPipe, Recompute::Never)?.timeline(model);
    let stand_in = |label: &str| {
        let seconds = |action| {
            let span = timeline
                .iter()
                .find(|span| span.action == action && span.layer.as_deref() == Some(label));
            span.map_or(0.0, |span| span.duration.as_secs_f64())
        };
        let mut cost = LayerCost::default();
        [cost.forward, cost.input_backward, cost.weight_backward] =
            ["forward", "input backward", "weight backward"].map(seconds);
        StandIn(cost)
    };
    let (mut chain, mut graph) = (Model::default(), Graph::new(frozen_in_time::TRAIN, &["x"]));
    for (group, devices) in placement(model)?.groups(model) {
        for label in (0..devices.len()).map(|index| format!("{group}[{index}]")) {
            let layer = chain.layer(group, |scope| {
                scope.parameter(&label, &[1], Init::Constant(0.0));
                stand_in(&label)
            });
            graph = graph.then(layer, &["x"], &["x"]);
        }
    }
    let loss = chain.loss(|_| stand_in("loss"));
    chain.graph(graph.summed_loss(loss, &["x"], &[|batch| batch.rows() as f64]))?;
    Ok(chain)
}

struct StandIn(LayerCost);

impl Layer for StandIn {
    fn forward(&self, _: &mut Context, _: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Err("a stand-in is only planned".into())
    }

    fn estimate(&self, _: usize) -> LayerCost {
        self.0
    }
}
