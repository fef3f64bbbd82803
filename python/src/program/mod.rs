//! A captured layer: instructions over numbered registers, as `baton/_lower.py` writes them.

mod arithmetic;
mod interpreter;
mod weights;

use std::sync::Arc;

use arithmetic::Arithmetic;
use baton_torch_dispatch::Operator;
use parking_lot::Mutex;
use pyo3::prelude::*;
use serde::{Deserialize, Deserializer, de};
use tch::Tensor;
pub use weights::InPipeline;
use weights::Plain;

use crate::exceptions::detached;
use crate::handover;

/// The layer's inputs are in the first registers.
#[derive(Deserialize)]
pub struct Program {
    registers: usize,
    instructions: Vec<Instruction>,
    outputs: Vec<usize>,
    /// Programs with equal keys cost the same.
    pub cost_key: String,
    /// The program's matrix products take this many operations for each row of the batch.
    pub flops_per_row: f64,
    /// Outside training, a program that draws random numbers has its batch's number as this input.
    pub batch_number: Option<usize>,
    #[serde(skip)]
    constants: Vec<Mutex<Tensor>>,
}

#[derive(Deserialize)]
struct Instruction {
    operation: Operation,
    arguments: Vec<Argument>,
    result: usize,
    /// These registers are not read again.
    frees: Vec<usize>,
    /// The instruction is left out, and gives `None`, unless one of these registers is true.
    when: Option<Vec<usize>>,
    no_grad: bool,
    autocast: Option<u8>,
    /// Errors name this module.
    module: String,
}

/// A weight is known by its place among the layer's.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operation {
    Call(#[serde(deserialize_with = "operator")] Operator),
    Parameter(usize),
    Buffer(usize),
    /// Layers that use the same `name` share a device's copy.
    Constant {
        index: usize,
        name: String,
    },
    Linear {
        weight: usize,
        bias: Option<usize>,
        is_transposed: bool,
    },
    Embedding(usize),
    Dropout(f64),
    Gelu,
    TanhGelu,
    Silu,
    RmsNorm(f64),
    Rotate,
    LayerNorm(f64),
    /// This picks an item of a list.
    Item(usize),
    /// This gives the size of that dimension.
    Size(usize),
    Arithmetic(Arithmetic),
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Argument {
    None,
    /// This is the layer's own device.
    Device,
    Register(usize),
    Int(i64),
    /// JSON has no infinity, so a float comes as its bits.
    Float(u64),
    Bool(bool),
    Text(String),
    List(Vec<Argument>),
}

fn operator<'a, D: Deserializer<'a>>(from: D) -> Result<Operator, D::Error> {
    Operator::find(&String::deserialize(from)?).map_err(de::Error::custom)
}

/// This is Python's hold on a program.
#[pyclass(frozen, name = "Program")]
pub struct Handle(pub Arc<Program>);

#[pymethods]
impl Handle {
    /// Reads a program, and takes its constants.
    #[new]
    fn new(py: Python, text: &str) -> PyResult<Self> {
        detached(py, || {
            let constants = handover::take_copies()?.into_iter().map(Mutex::new).collect();
            Ok(Self(Arc::new(Program { constants, ..serde_json::from_str(text)? })))
        })
    }

    /// Runs the program on the CPU, under ordinary autograd. It takes so many `inputs` and then the
    /// layer's weights, and puts the outputs.
    fn run(&self, py: Python, inputs: usize) -> PyResult<()> {
        detached(py, || {
            let mut tensors = handover::take()?;
            let mut weights = Plain(tensors.split_off(inputs));
            handover::put(self.0.run(&mut weights, &tensors)?)
        })
    }
}
