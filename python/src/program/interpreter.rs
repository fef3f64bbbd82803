//! Runs a program. It never takes the GIL, unless an operator is written in Python.

use anyhow::{Context, Result, anyhow, bail};
use baton_torch_dispatch::{Arguments, Mode, Value};
use baton_torch_ext::kernels;
use tch::{Device, Tensor};

use super::weights::Weights;
use super::{Argument, Instruction, Operation, Program};

impl Program {
    pub fn run(&self, weights: &mut impl Weights, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut registers =
            Vec::from_iter(inputs.iter().map(|input| Value::Tensor(input.shallow_clone())));
        registers.resize(self.registers, Value::None);
        let device = weights.device();
        for instruction in &self.instructions {
            let is_true = |&register: &usize| matches!(registers[register], Value::Bool(true));
            if instruction.when.as_ref().is_none_or(|flags| flags.iter().any(is_true)) {
                let result = self.perform(instruction, &registers, weights, device);
                registers[instruction.result] = result.map_err(|error| instruction.blame(error))?;
            }
            instruction.frees.iter().for_each(|&register| registers[register] = Value::None);
        }
        self.outputs.iter().map(|&output| Ok(tensor(&registers[output])?.shallow_clone())).collect()
    }

    fn perform(
        &self,
        Instruction { operation, arguments, no_grad, autocast, .. }: &Instruction,
        registers: &[Value],
        weights: &mut impl Weights,
        device: Device,
    ) -> Result<Value> {
        let value = |index: usize| match arguments.get(index) {
            Some(&Argument::Register(register)) => Ok(&registers[register]),
            _ => bail!("argument {index} is not a register"),
        };
        let input = |index: usize| tensor(value(index)?);
        Ok(Value::Tensor(match *operation {
            Operation::Call(ref operator) => {
                let mut given = Arguments::default();
                arguments
                    .iter()
                    .for_each(|argument| argument.add_to(&mut given, registers, device));
                let mode =
                    Mode { no_grad: *no_grad, autocast: *autocast, on_gpu: device.is_cuda() };
                return Ok(operator.call(&given, mode)?);
            }
            Operation::Parameter(index) => weights.parameter(index),
            Operation::Buffer(index) => weights.buffer(index),
            Operation::Constant { index, ref name } => {
                weights.constant(name, &self.constants[index])
            }
            Operation::Linear { weight, bias, is_transposed } => {
                weights.linear(input(0)?, (weight, bias), is_transposed, *autocast)?
            }
            Operation::Embedding(table) => weights.embedding(table, input(0)?)?,
            Operation::Dropout(probability) => weights.dropout(input(0)?, probability)?,
            Operation::Gelu => kernels::gelu(input(0)?),
            Operation::TanhGelu => kernels::tanh_gelu(input(0)?),
            Operation::Silu => kernels::silu(input(0)?),
            Operation::RmsNorm(epsilon) => kernels::rms_norm(input(0)?, epsilon),
            Operation::Rotate => kernels::rotate(input(0)?, input(1)?, input(2)?),
            Operation::LayerNorm(epsilon) => {
                kernels::layer_norm(input(0)?, input(1)?, input(2)?, epsilon)
            }
            Operation::Item(index) => {
                let Value::List(items) = value(0)? else { bail!("it picks from no list") };
                return items.get(index).cloned().context("a list is shorter than in the capture");
            }
            Operation::Size(dimension) => return Ok(Value::Int(input(0)?.size()[dimension])),
            Operation::Arithmetic(arithmetic) => {
                let operands = arguments.iter().map(|argument| argument.number(registers));
                return arithmetic.apply(&Vec::from_iter(operands));
            }
        }))
    }
}

impl Instruction {
    fn blame(&self, error: anyhow::Error) -> anyhow::Error {
        let text = error.to_string();
        let cause = text.trim_start_matches("Internal torch error: ");
        match self.module.as_str() {
            "" => anyhow!("{cause}"),
            module => anyhow!("in `{module}`: {cause}"),
        }
    }
}

impl Argument {
    fn add_to<'a>(&'a self, given: &mut Arguments<'a>, registers: &'a [Value], device: Device) {
        match self {
            Self::None => given.none(),
            Self::Device => given.device(device),
            &Self::Register(register) => given.value(&registers[register]),
            &Self::Int(number) => given.int(number),
            &Self::Float(bits) => given.float(f64::from_bits(bits)),
            &Self::Bool(flag) => given.bool(flag),
            Self::Text(text) => given.text(text),
            Self::List(items) => {
                given.list(items.len());
                items.iter().for_each(|item| item.add_to(given, registers, device));
            }
        }
    }

    fn number(&self, registers: &[Value]) -> Value {
        match *self {
            Self::Register(register) => registers[register].clone(),
            Self::Int(number) => Value::Int(number),
            Self::Float(bits) => Value::Float(f64::from_bits(bits)),
            Self::Bool(flag) => Value::Bool(flag),
            _ => Value::None,
        }
    }
}

fn tensor(value: &Value) -> Result<&Tensor> {
    match value {
        Value::Tensor(tensor) => Ok(tensor),
        other => bail!("a tensor is needed, and this is {other:?}"),
    }
}
