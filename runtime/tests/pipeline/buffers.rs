//! Buffers, and weights that are frozen one by one.

use baton_runtime::{
    Batch, Checkpoint, Context, Graph, Init, Layer, LayerError, Model, Optimizer, Options,
    Parameter, Pipeline, Placement, Recompute, Result, Split,
};
use tch::{Device, Kind, Tensor};

/// Its output is the count of its passes, times a frozen and a trained weight.
struct Counting {
    count: Parameter,
    weights: [Parameter; 2],
}

impl Layer for Counting {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let count = context.buffer(self.count).f_add_scalar_(1)?;
        let [frozen, trained] = self.weights.map(|weight| context.parameter(weight));
        Ok(vec![&inputs[0] * count * frozen * trained])
    }
}

struct Sum;

impl Layer for Sum {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![inputs[0].sum(None)])
    }
}

fn pipeline(recompute: Recompute, replicas: usize) -> Pipeline {
    let mut model = Model::default();
    let layer = model.layer("counting", |scope| Counting {
        count: scope.buffer("count", &[1], Init::Constant(0.0)),
        weights: [
            scope.frozen("frozen", &[1], Init::Constant(1.001), Kind::BFloat16),
            scope.parameter("trained", &[1], Init::Constant(1.0)),
        ],
    });
    let (graph, loss) =
        (Graph::new("train", &["x"]).then(layer, &["x"], &["x"]), model.loss(|_| Sum));
    model.graph(graph.summed_loss(loss, &["x"], &[|batch| batch.rows() as f64])).unwrap();
    let mut split =
        Split::new(Placement::balanced(&model, 1).unwrap(), vec![Device::Cpu; replicas]);
    (split.recompute, split.replicas) = (recompute, replicas);
    Pipeline::new(model, split, &Options::default()).unwrap()
}

/// Runs three micro-batches of one value. Returns the gradient's norm, and the count after it.
fn update(pipeline: &mut Pipeline, value: f32) -> (f64, f64) {
    let (batch, mut norm) = (Batch::new(1).with("x", Tensor::from_slice(&[value])), 0.0);
    let (updates, optimizer) = ([Result::<_>::Ok(vec![batch; 3])], Optimizer::adamw(0.0));
    pipeline.train("train", &optimizer, updates, |report| norm = report.gradient_norm).unwrap();
    (norm, pipeline.held_weight("count").unwrap().unwrap().double_value(&[0]))
}

#[test]
fn a_recomputed_pass_sees_what_the_first_did_and_a_skipped_update_leaves_nothing() {
    for recompute in [Recompute::Never, Recompute::Always] {
        let mut pipeline = pipeline(recompute, 1);
        assert_eq!(update(&mut pipeline, 3.0), (1.0 + 2.0 + 3.0, 3.0));
        assert_eq!(update(&mut pipeline, f32::NAN).1, 3.0);
        assert_eq!(update(&mut pipeline, 3.0), (4.0 + 5.0 + 6.0, 6.0));
        assert_eq!(Vec::from_iter(pipeline.gradients().unwrap().into_keys()), ["trained"]);
    }
}

#[test]
fn replicas_go_on_from_the_first_ones_buffers_and_so_does_a_resume() {
    let (mut first, folder) = (pipeline(Recompute::Never, 2), tempfile::tempdir().unwrap());
    assert_eq!(update(&mut first, 3.0), (1.0 + 1.0 + 2.0, 2.0));
    let (mut resumed, path) = (pipeline(Recompute::Always, 2), folder.path().join("checkpoint"));
    Checkpoint::save(&first, &path, &()).unwrap();
    Checkpoint::open(&path).unwrap().restore(&mut resumed).unwrap();
    for pipeline in [&mut first, &mut resumed] {
        assert_eq!(update(pipeline, 3.0), (3.0 + 3.0 + 4.0, 4.0));
    }
}
