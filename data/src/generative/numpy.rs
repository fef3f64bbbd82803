//! Reads a pickled pair of NumPy arrays as inert data: a call is recorded, and never made.
//!
//! `serde-pickle` drops the arguments of an object that also has a state, and with them an array's
//! dtype. This follows just the instructions that Python 3 writes for such a pair.

use std::collections::HashMap;

/// A pair of arrays takes about 80. A list of tokens takes one more for each.
const MAX_INSTRUCTIONS: usize = 1 << 20;

const NOT_A_PAIR: &str =
    "it must hold a pair of tokens (or a caption) and a NumPy array of latents";
const DAMAGED: &str = "its pickle is damaged or cut short";

type Result<T> = std::result::Result<T, String>;

pub(super) struct Array {
    pub shape: Vec<usize>,
    /// With the last dimension running fastest.
    pub values: Vec<f64>,
}

impl Array {
    /// From little-endian bytes of the dtype that NumPy calls `code`.
    pub fn new(code: &str, shape: Vec<usize>, bytes: &[u8]) -> Result<Self> {
        fn all<const N: usize>(bytes: &[u8], one: fn([u8; N]) -> f64) -> Vec<f64> {
            bytes.as_chunks().0.iter().copied().map(one).collect()
        }
        let values = match code {
            "u1" => all(bytes, |[byte]| byte.into()),
            "u2" => all(bytes, |bytes| u16::from_le_bytes(bytes).into()),
            "u4" => all(bytes, |bytes| u32::from_le_bytes(bytes).into()),
            "i2" => all(bytes, |bytes| i16::from_le_bytes(bytes).into()),
            "i4" => all(bytes, |bytes| i32::from_le_bytes(bytes).into()),
            "i8" => all(bytes, |bytes| i64::from_le_bytes(bytes) as f64),
            "f4" => all(bytes, |bytes| f32::from_le_bytes(bytes).into()),
            "f8" => all(bytes, f64::from_le_bytes),
            _ => return Err(format!("an array has the dtype {code:.20}; use int32 and float32")),
        };
        let count = shape.iter().try_fold(1_usize, |count, &size| count.checked_mul(size));
        (count == Some(values.len())).then_some(Self { shape, values }).ok_or(DAMAGED.into())
    }

    fn row(values: Vec<f64>) -> Self {
        Self { shape: vec![values.len()], values }
    }
}

/// The first of the two may also be a list of numbers, or text, which gives its bytes.
pub(super) fn pair(bytes: &[u8]) -> Result<[Array; 2]> {
    if !matches!(bytes, [0x80, 3..=5, ..]) {
        return Err("it is no pickle of protocol 3 to 5, as Python 3 writes by default".to_owned());
    }
    let mut pickle = Pickle { rest: bytes, ..Pickle::default() };
    let root = pickle.run()?;
    let Some(&[tokens, latents]) = pickle.sequence(root) else { return Err(NOT_A_PAIR.into()) };
    let tokens = match &pickle.values[tokens] {
        Value::Text(text) => Array::row(super::tokens(text).into_iter().map(f64::from).collect()),
        Value::Sequence(_) => {
            let numbers = pickle.numbers(tokens).ok_or(NOT_A_PAIR)?;
            Array::row(numbers.into_iter().map(|number| number as f64).collect())
        }
        _ => pickle.array(tokens).ok_or(NOT_A_PAIR)??,
    };
    Ok([tokens, pickle.array(latents).ok_or(NOT_A_PAIR)??])
}

/// The index of a value. Values refer to each other so, and neither cycles nor depth cost stack.
type Id = usize;

enum Value<'a> {
    /// Also `True` and `False`.
    Integer(i64),
    /// Also a function, by its last name.
    Text(&'a str),
    Bytes(&'a [u8]),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
        state: Option<Id>,
    },
    None,
}

#[derive(Default)]
struct Pickle<'a> {
    rest: &'a [u8],
    values: Vec<Value<'a>>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl<'a> Pickle<'a> {
    /// Returns the root. Comments use `pickletools`' names.
    fn run(&mut self) -> Result<Id> {
        for _ in 0..MAX_INSTRUCTIONS {
            match self.unsigned(1)? as u8 {
                b'.' => return self.top(), // STOP
                0x80 => _ = self.take(1)?, // PROTO
                0x95 => _ = self.take(8)?, // FRAME
                b'(' => self.marks.push(self.stack.len()),
                0x94 => _ = self.memo.insert(self.memo.len(), self.top()?), // MEMOIZE
                code @ (b'q' | b'r') => {
                    // BINPUT, LONG_BINPUT
                    let key = self.unsigned(if code == b'q' { 1 } else { 4 })?;
                    self.memo.insert(key, self.top()?);
                }
                code @ (b'h' | b'j') => {
                    // BINGET, LONG_BINGET
                    let key = self.unsigned(if code == b'h' { 1 } else { 4 })?;
                    self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
                }
                code @ (b'a' | b'e' | b'b') => {
                    // APPEND, APPENDS, BUILD
                    let added = if code == b'e' { self.pop_to_mark()? } else { self.pop(1)? };
                    let target = self.top()?;
                    match &mut self.values[target] {
                        Value::Sequence(items) => items.extend(added),
                        Value::Call { state, .. } => *state = added.first().copied(),
                        _ => return Err(DAMAGED.into()),
                    }
                }
                code => {
                    let value = self.new_value(code)?;
                    self.stack.push(self.values.len());
                    self.values.push(value);
                }
            }
        }
        Err(NOT_A_PAIR.into())
    }

    fn new_value(&mut self, code: u8) -> Result<Value<'a>> {
        let text = |bytes| str::from_utf8(bytes).map(Value::Text).map_err(|_| DAMAGED);
        Ok(match code {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Integer((code == 0x88).into()), // NEWTRUE, NEWFALSE
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            b'J' => Value::Integer((self.unsigned(4)? as i32).into()),
            0x8c => text(self.counted(1)?)?,
            b'X' => text(self.counted(4)?)?,
            b'C' => Value::Bytes(self.counted(1)?),
            b'B' => Value::Bytes(self.counted(4)?),
            0x96 => Value::Bytes(self.counted(8)?), // BYTEARRAY8
            b')' | b']' => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.pop(usize::from(code - 0x84))?), // TUPLE1 to 3
            b't' => Value::Sequence(self.pop_to_mark()?),
            b'c' => text(self.line().and_then(|_module| self.line())?)?, // GLOBAL
            0x93 => {
                // STACK_GLOBAL
                let name = self.pop(2)?[1];
                Value::Text(self.text(name).ok_or(DAMAGED)?)
            }
            b'R' => {
                let parts = self.pop(2)?;
                Value::Call { function: parts[0], arguments: parts[1], state: None }
            }
            _ => return Err(NOT_A_PAIR.into()),
        })
    }

    /// `None` for any other value.
    fn array(&self, id: Id) -> Option<Result<Array>> {
        let (shape, dtype, bytes, is_transposed) = match self.call(id)? {
            ("_reconstruct", _, &[_, shape, dtype, fortran, bytes]) => {
                (shape, dtype, bytes, matches!(self.values[fortran], Value::Integer(1)))
            }
            ("_frombuffer", &[bytes, dtype, shape, order], _) => {
                (shape, dtype, bytes, self.text(order)? == "F")
            }
            _ => return None,
        };
        let ("dtype", &[code, ..], &[_, byte_order, ..]) = self.call(dtype)? else { return None };
        let code = self.text(byte_order)?.replace(['<', '|'], "") + self.text(code)?;
        let sizes = self.numbers(shape)?.into_iter().map(|size| usize::try_from(size).ok());
        let bytes = if let Value::Bytes(bytes) = self.values[bytes] { bytes } else { &[] };
        let array = Array::new(&code, sizes.collect::<Option<_>>()?, bytes);
        Some(array.map(|array| if is_transposed { from_fortran_order(array) } else { array }))
    }

    /// The function's name, its arguments, and the state of what it made.
    fn call(&self, id: Id) -> Option<(&'a str, &[Id], &[Id])> {
        let Value::Call { function, arguments, state } = self.values[id] else { return None };
        let state = state.and_then(|state| self.sequence(state)).unwrap_or_default();
        Some((self.text(function)?, self.sequence(arguments)?, state))
    }

    fn numbers(&self, id: Id) -> Option<Vec<i64>> {
        let number = |&id: &Id| {
            if let Value::Integer(number) = self.values[id] { Some(number) } else { None }
        };
        self.sequence(id)?.iter().map(number).collect()
    }

    fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(items) = &self.values[id] { Some(items) } else { None }
    }

    fn text(&self, id: Id) -> Option<&'a str> {
        if let Value::Text(text) = self.values[id] { Some(text) } else { None }
    }

    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        Ok(self.rest.split_off(..count).ok_or(DAMAGED)?)
    }

    fn unsigned(&mut self, width: usize) -> Result<usize> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn counted(&mut self, count_width: usize) -> Result<&'a [u8]> {
        self.unsigned(count_width).and_then(|count| self.take(count))
    }

    fn line(&mut self) -> Result<&'a [u8]> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or(DAMAGED)?;
        Ok(&self.take(length + 1)?[..length])
    }

    fn top(&self) -> Result<Id> {
        Ok(*self.stack.last().ok_or(DAMAGED)?)
    }

    fn pop(&mut self, count: usize) -> Result<Vec<Id>> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or(DAMAGED)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop(count.ok_or(DAMAGED)?)
    }
}

/// For values in which the first dimension runs fastest.
fn from_fortran_order(Array { shape, values }: Array) -> Array {
    let stored_at = |index: usize| {
        let step =
            |(rest, place): (usize, usize), size: &usize| (rest / size, place * size + rest % size);
        shape.iter().rfold((index, 0), step).1
    };
    let values = (0..values.len()).map(|index| values[stored_at(index)]).collect();
    Array { shape, values }
}
