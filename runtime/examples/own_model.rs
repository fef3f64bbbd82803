//! Pipelines a small model of your own over three CPU devices, and teaches it a sine wave.
//!
//! `cargo run --release -p baton-runtime --example own_model`

use baton_runtime::{
    Batch, Context, Graph, GroupDevices, Init, Layer, LayerError, Model, Optimizer, Options,
    Parameter, Pipeline, Placement, Result, Scope, Split,
};
use tch::{Device, Kind, Tensor};

/// A layer names its parameters. The runtime creates them on whichever device has the layer.
struct Dense {
    weight: Parameter,
    bias: Parameter,
}

impl Dense {
    fn new(scope: &mut Scope, name: &str, from: i64, to: i64) -> Self {
        let init = Init::Uniform((from as f64).powf(-0.5));
        Self {
            weight: scope.parameter(&format!("{name}.weight"), &[to, from], init),
            bias: scope.parameter(&format!("{name}.bias"), &[to], init),
        }
    }
}

impl Layer for Dense {
    fn forward(&self, context: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![context.linear(&inputs[0], self.weight, Some(self.bias)).tanh()])
    }
}

/// A sum over the micro-batch. The runtime divides it by the rows of the whole update.
struct SquaredError;

impl Layer for SquaredError {
    fn forward(&self, _: &mut Context, inputs: &[Tensor]) -> Result<Vec<Tensor>, LayerError> {
        Ok(vec![(&inputs[0] - &inputs[1]).square().sum(None)])
    }
}

fn model() -> Result<Model> {
    let mut model = Model::default();
    let mut graph = Graph::new("train", &["x", "y"]);
    for (index, (from, to)) in [(1, 32), (32, 32), (32, 32), (32, 1)].into_iter().enumerate() {
        let layer =
            model.layer("dense", |scope| Dense::new(scope, &format!("dense.{index}"), from, to));
        graph = graph.then(layer, &["x"], &["x"]);
    }
    let loss = model.loss(|_| SquaredError);
    model.graph(graph.summed_loss(loss, &["x", "y"], &[|batch| batch.rows() as f64]))?;
    Ok(model)
}

fn micro_batch() -> Batch {
    let x = Tensor::rand([16, 1], (Kind::Float, Device::Cpu)) * 6.0 - 3.0;
    Batch::new(16).with("y", x.sin() * 0.8).with("x", x)
}

/// The loss of each of 200 updates of four micro-batches.
fn train() -> Result<Vec<f64>> {
    let model = model()?;
    let placement =
        Placement::new(&model, &[("dense", GroupDevices::Each(vec![0, 1, 2, 2]))], None)?;
    let split = Split::new(placement, vec![Device::Cpu; 3]);
    let mut pipeline = Pipeline::new(model, split, &Options::default())?;

    tch::manual_seed(0);
    let updates = (0..200).map(|_| Result::<_>::Ok((0..4).map(|_| micro_batch()).collect()));
    let mut losses = Vec::new();
    pipeline
        .train("train", &Optimizer::adamw(0.003), updates, |report| losses.push(report.loss))?;
    Ok(losses)
}

fn main() -> Result<()> {
    for (index, loss) in train()?.iter().enumerate().step_by(20) {
        println!("update {:3}: loss {loss:.5}", index + 1);
    }
    Ok(())
}

#[test]
fn the_loss_falls_a_hundredfold() {
    let losses = train().unwrap();
    assert!(losses[199] < losses[0] / 100.0, "from {} to {}", losses[0], losses[199]);
}
