//! Python's operators on numbers, with which a model computes sizes.

use anyhow::{Context, Result, bail};
use baton_torch_dispatch::Value;
use serde::Deserialize;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Arithmetic {
    Add,
    Sub,
    Mul,
    Truediv,
    Floordiv,
    Mod,
    Pow,
    Min,
    Max,
    Eq,
    Ne,
    Lt,
    Le,
    Gt,
    Ge,
    And,
    Or,
    Not,
    Neg,
    Float,
    Trunc,
    Floor,
    Ceil,
    Round,
    Sqrt,
}

impl Arithmetic {
    /// Integers give an integer wherever they do in Python.
    pub fn apply(self, operands: &[Value]) -> Result<Value> {
        use Arithmetic::*;
        let real = |index: usize| match operands.get(index) {
            Some(&Value::Int(number)) => Ok(number as f64),
            Some(&Value::Float(number)) => Ok(number),
            Some(&Value::Bool(flag)) => Ok(f64::from(flag)),
            _ => bail!("{self:?} takes numbers"),
        };
        let (left, right) = (real(0)?, real(operands.len() - 1)?);
        if matches!(self, Truediv | Floordiv | Mod) && right == 0.0 {
            bail!("division by zero");
        }
        let number = match self {
            Add => left + right,
            Sub => left - right,
            Mul => left * right,
            Floordiv => (left / right).floor(),
            Mod => left - right * (left / right).floor(),
            Pow if right >= 0.0 => left.powf(right),
            Min => left.min(right),
            Max => left.max(right),
            Neg => -left,
            Pow => return Ok(Value::Float(left.powf(right))),
            Truediv => return Ok(Value::Float(left / right)),
            Float => return Ok(Value::Float(left)),
            Sqrt => return Ok(Value::Float(left.sqrt())),
            Eq => return Ok(Value::Bool(left == right)),
            Ne => return Ok(Value::Bool(left != right)),
            Lt => return Ok(Value::Bool(left < right)),
            Le => return Ok(Value::Bool(left <= right)),
            Gt => return Ok(Value::Bool(left > right)),
            Ge => return Ok(Value::Bool(left >= right)),
            And => return Ok(Value::Bool(left != 0.0 && right != 0.0)),
            Or => return Ok(Value::Bool(left != 0.0 || right != 0.0)),
            Not => return Ok(Value::Bool(left == 0.0)),
            Trunc => return integer(left.trunc()),
            Floor => return integer(left.floor()),
            Ceil => return integer(left.ceil()),
            Round => return integer(left.round_ties_even()),
        };
        match operands.iter().any(|operand| matches!(operand, Value::Float(_))) {
            true => Ok(Value::Float(number)),
            // A slice's open end is the largest integer, which a float cannot hold.
            false if matches!(self, Min | Max) => Ok(operands[usize::from(number != left)].clone()),
            false => integer(number),
        }
    }
}

/// Fails for a number that is too large to have been computed exactly.
fn integer(number: f64) -> Result<Value> {
    let is_exact = number.abs() < (1_u64 << f64::MANTISSA_DIGITS) as f64;
    is_exact.then_some(Value::Int(number as i64)).with_context(|| format!("a size is {number}"))
}
