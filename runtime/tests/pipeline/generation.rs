//! State that layers keep between forward runs.

use baton_runtime::{
    Batch, Context, Graph, Layer, LayerError, Model, Optimizer, Options, Pipeline, Placement,
    Result, Split,
};
use tch::{Device, Tensor};

use crate::support::*;

/// This layer gives the sum of all inputs so far.
struct RunningSum;

impl Layer for RunningSum {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        let sum = context.kept("sum").map_or(inputs[0].copy(), |earlier| earlier + &inputs[0]);
        context.keep("sum", &sum);
        Ok(vec![sum])
    }
}

fn pipeline(replicas: usize, cuda_graphs: bool) -> Pipeline {
    let mut model = Model::default();
    let [first, second] = [(); 2].map(|()| model.layer("sums", |_| RunningSum));
    let start = |name| Graph::new(name, &["x"]).then(first, &["x"], &["x"]);
    model.graph(start("one").outputs(&["x"])).unwrap();
    model.graph(start("both").then(second, &["x"], &["x"]).outputs(&["x"])).unwrap();
    model.graph(start("train").summed_loss(second, &["x"], &[|_| 1.0])).unwrap();
    let mut split = Split::new(Placement::balanced(&model, 2).unwrap(), vec![Device::Cpu; 2]);
    split.cuda_graphs = cuda_graphs;
    Pipeline::new(model, replicated(&split, replicas), &Options::default()).unwrap()
}

fn inputs() -> Vec<Batch> {
    [1.0_f32, 10.0, 100.0].map(|x| Batch::new(1).with("x", Tensor::from(x))).into()
}

#[test]
fn each_layer_keeps_its_own_state_for_each_micro_batch_across_graphs_until_it_is_forgotten() {
    check_running_sums(false);
}

pub fn check_running_sums(cuda_graphs: bool) {
    for replicas in [1, 2] {
        let (mut pipeline, _watchdog) = (pipeline(replicas, cuda_graphs), Watchdog::start());
        let run = |pipeline: &mut Pipeline, graph| -> Vec<f64> {
            let outputs = pipeline.forward(graph, &inputs()).unwrap();
            outputs.iter().map(|output| output.field("x").unwrap().double_value(&[])).collect()
        };
        assert_eq!(run(&mut pipeline, "one"), [1.0, 10.0, 100.0]);
        assert_eq!(run(&mut pipeline, "both"), [2.0, 20.0, 200.0]);
        assert_eq!(run(&mut pipeline, "both"), [5.0, 50.0, 500.0]);
        pipeline.forget().unwrap();
        assert_eq!(run(&mut pipeline, "both"), [1.0, 10.0, 100.0]);
    }
}

#[test]
fn keeping_state_in_an_update_is_an_error() {
    let trained = pipeline(1, false).train(
        "train",
        &Optimizer::adamw(0.1),
        [Result::<_>::Ok(inputs())],
        drop,
    );
    assert_mentions(&message(trained), &["sums[0]", "keeps `sum` during an update"]);
}
