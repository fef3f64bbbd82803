//! Reads a Python pickle as inert data: a call is recorded, and never made.
//!
//! `serde-pickle` refuses the persistent ids by which `torch.save` refers to tensor data, and drops the
//! arguments that hold a NumPy array's dtype. Values here refer to each other by index, so neither
//! cycles nor deep nesting cost stack or copies.
//!
//! This crate serves Baton's other crates, and is not an interface for users' programs.

use std::collections::HashMap;
use std::io::{self, BufRead, Read};

/// A checkpoint of 200 million parameters, with its optimizer, has about 0.2 MB and 50,000 instructions.
const MAX_BYTES: u64 = 256 << 20;
const MAX_INSTRUCTIONS: usize = 5_000_000;

/// Values are known by their index in the [`Pickle`].
pub type Id = usize;

/// Describes one Python object.
pub enum Value {
    /// `True` and `False` count as 1 and 0.
    Integer(i64),
    /// Invalid UTF-8 is replaced.
    Text(String),
    /// This is `bytes` or a `bytearray`.
    Bytes(Vec<u8>),
    /// A class or function is known by its last name. Its module is not kept.
    Global(String),
    /// This is a tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values alternate.
    Dictionary(Vec<Id>),
    /// A call lists its function and its arguments, and then any state that was set on its result.
    Call([Id; 2], Option<Id>),
    /// The value is stored outside the pickle, under this id.
    Persistent(Id),
    /// This is Python's `None`.
    None,
    /// No reader needs this value, which may be a float or a set.
    Other,
}

/// Holds all values of one pickle.
pub struct Pickle {
    values: Vec<Value>,
    /// This is the value that was pickled.
    pub root: Id,
}

impl Pickle {
    /// Reads one pickle, and leaves `input` just after it.
    pub fn read(input: impl BufRead) -> io::Result<Self> {
        let mut machine = Machine {
            input: input.take(MAX_BYTES),
            values: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for _ in 0..MAX_INSTRUCTIONS {
            match machine.step() {
                Ok(None) => {}
                Ok(Some(root)) => return Ok(Self { values: machine.values, root }),
                Err(_) if machine.input.limit() == 0 => {
                    return Err(invalid(format!("is over the limit of {} MiB", MAX_BYTES >> 20)));
                }
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                    return Err(invalid("is cut short"));
                }
                Err(error) => return Err(error),
            }
        }
        Err(invalid(format!("is over the limit of {MAX_INSTRUCTIONS} instructions")))
    }

    /// Lists the ids of all values.
    pub fn ids(&self) -> std::ops::Range<Id> {
        0..self.values.len()
    }

    /// Returns the value with this id.
    pub fn value(&self, id: Id) -> &Value {
        &self.values[id]
    }

    /// Returns the value if it is an integer.
    pub fn integer(&self, id: Id) -> Option<i64> {
        if let Value::Integer(integer) = self.value(id) { Some(*integer) } else { None }
    }

    /// Returns the value if it is text.
    pub fn text(&self, id: Id) -> Option<&str> {
        if let Value::Text(text) = self.value(id) { Some(text) } else { None }
    }

    /// Returns the name of a class or function.
    pub fn global(&self, id: Id) -> Option<&str> {
        if let Value::Global(name) = self.value(id) { Some(name) } else { None }
    }

    /// Returns the items of a tuple or a list.
    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        if let Value::Sequence(items) = self.value(id) { Some(items) } else { None }
    }

    /// Returns the name of the function that makes a value, and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let &Value::Call([function, arguments], _) = self.value(id) else { return None };
        Some((self.global(function)?, self.sequence(arguments)?))
    }

    /// Lists a dictionary's entries whose keys are text. Any other value has none.
    pub fn entries(&self, id: Id) -> impl Iterator<Item = (&str, Id)> {
        let items = if let Value::Dictionary(items) = self.value(id) { &items[..] } else { &[] };
        items.chunks_exact(2).filter_map(|pair| Some((self.text(pair[0])?, pair[1])))
    }
}

fn invalid(why: impl std::fmt::Display) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("its pickle {why}"))
}

fn malformed() -> io::Error {
    invalid("is damaged")
}

struct Machine<R> {
    input: io::Take<R>,
    values: Vec<Value>,
    stack: Vec<Id>,
    /// Each mark is a height of the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

impl<R: BufRead> Machine<R> {
    /// Follows one instruction. The last gives the pickle's root. Comments use `pickletools`' names.
    fn step(&mut self) -> io::Result<Option<Id>> {
        match self.unsigned(1)? as u8 {
            b'.' => return self.pop().map(Some), // STOP
            0x80 => drop(self.unsigned(1)?),     // PROTO
            0x95 => drop(self.unsigned(8)?),     // FRAME
            b'(' => self.marks.push(self.stack.len()),
            b'0' => drop(self.pop()?),                // POP
            b'1' | 0x90 => drop(self.pop_to_mark()?), // POP_MARK, ADDITEMS
            b'2' => self.stack.push(self.top()?),     // DUP
            code @ (b'p' | b'q' | b'r' | 0x94) => {
                // PUT, BINPUT, LONG_BINPUT, MEMOIZE
                let key = self.memo_key(code)?;
                self.memo.insert(key, self.top()?);
            }
            code @ (b'g' | b'h' | b'j') => {
                // GET, BINGET, LONG_BINGET
                let key = self.memo_key(code)?;
                self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
            }
            code @ (b'a' | b'b' | b's' | b'e' | b'u') => {
                // APPEND, BUILD, SETITEM, APPENDS, SETITEMS
                let added = match code {
                    b'a' | b'b' => self.pop_last(1)?,
                    b's' => self.pop_last(2)?,
                    _ => self.pop_to_mark()?,
                };
                let target = self.top()?;
                match (&mut self.values[target], code == b'b') {
                    (Value::Call(_, state), true) => *state = Some(added[0]),
                    (Value::Sequence(items) | Value::Dictionary(items), false) => {
                        items.extend(added)
                    }
                    _ => {}
                }
            }
            code => {
                let value = self.new_value(code)?;
                self.stack.push(self.values.len());
                self.values.push(value);
            }
        }
        Ok(None)
    }

    fn memo_key(&mut self, code: u8) -> io::Result<u64> {
        match code {
            b'p' | b'g' => self.line()?.parse().map_err(|_| malformed()),
            b'q' | b'h' => self.unsigned(1),
            b'r' | b'j' => self.unsigned(4),
            _ => Ok(self.memo.len() as u64),
        }
    }

    fn new_value(&mut self, code: u8) -> io::Result<Value> {
        Ok(match code {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Integer((code == 0x88).into()), // NEWTRUE, NEWFALSE
            0x8f => Value::Other,                                 // EMPTY_SET
            // INT, LONG, STRING and UNICODE are lines of text, as Python 2 writes by default.
            b'I' | b'L' => {
                self.line()?.trim_end_matches('L').parse().map_or(Value::Other, Value::Integer)
            }
            b'S' => Value::Text(self.line()?.trim_matches(['\'', '"']).to_owned()),
            b'V' => Value::Text(self.line()?),
            b'G' => self.unsigned(8).map(|_| Value::Other)?, // BINFLOAT
            b'K' => Value::Integer(self.unsigned(1)? as i64),
            b'M' => Value::Integer(self.unsigned(2)? as i64),
            b'J' => Value::Integer((self.unsigned(4)? as i32).into()),
            0x8a => long(&self.counted(1)?),
            0x8b => long(&self.counted(4)?),
            0x8c | b'U' => Value::Text(text(&self.counted(1)?)),
            b'X' | b'T' => Value::Text(text(&self.counted(4)?)),
            0x8d => Value::Text(text(&self.counted(8)?)),
            b'C' => Value::Bytes(self.counted(1)?), // SHORT_BINBYTES
            b'B' => Value::Bytes(self.counted(4)?), // BINBYTES
            0x8e | 0x96 => Value::Bytes(self.counted(8)?), // BINBYTES8, BYTEARRAY8
            b')' | b']' => Value::Sequence(Vec::new()),
            0x85..=0x87 => Value::Sequence(self.pop_last(usize::from(code - 0x84))?), // TUPLE1 to 3
            b't' | b'l' | 0x91 => Value::Sequence(self.pop_to_mark()?), // TUPLE, LIST, FROZENSET
            b'}' => Value::Dictionary(Vec::new()),
            b'd' => Value::Dictionary(self.pop_to_mark()?),
            b'Q' => Value::Persistent(self.pop()?),
            b'c' => Value::Global(self.line().and_then(|_module| self.line())?),
            0x93 => {
                // STACK_GLOBAL. Its name may be used again and again, so a long one is not copied.
                let name = self.pop_last(2)?[1];
                match &self.values[name] {
                    Value::Text(name) if name.len() <= 64 => Value::Global(name.clone()),
                    _ => Value::Other,
                }
            }
            b'R' | 0x81 | 0x92 => {
                // REDUCE, NEWOBJ, NEWOBJ_EX
                let parts = self.pop_last(if code == 0x92 { 3 } else { 2 })?;
                match &self.values[parts[0]] {
                    Value::Global(name) if name == "OrderedDict" => Value::Dictionary(Vec::new()),
                    _ => Value::Call([parts[0], parts[1]], None),
                }
            }
            _ => return Err(invalid(format!("has the unknown instruction {code:#04x}"))),
        })
    }

    fn unsigned(&mut self, width: usize) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..width])?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads bytes that follow their count. Memory grows with what is there, whatever the count claims.
    fn counted(&mut self, count_width: usize) -> io::Result<Vec<u8>> {
        let (count, mut bytes) = (self.unsigned(count_width)?, Vec::new());
        if (&mut self.input).take(count).read_to_end(&mut bytes)? as u64 != count {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(bytes)
    }

    fn line(&mut self) -> io::Result<String> {
        let mut bytes = Vec::new();
        self.input.read_until(b'\n', &mut bytes)?;
        bytes.strip_suffix(b"\n").map(text).ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    fn top(&self) -> io::Result<Id> {
        self.stack.last().copied().ok_or_else(malformed)
    }

    fn pop(&mut self) -> io::Result<Id> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_last(&mut self, count: usize) -> io::Result<Vec<Id>> {
        let height = self.stack.len().checked_sub(count).ok_or_else(malformed)?;
        Ok(self.stack.drain(height..).collect())
    }

    fn pop_to_mark(&mut self) -> io::Result<Vec<Id>> {
        let count = self.marks.pop().and_then(|mark| self.stack.len().checked_sub(mark));
        self.pop_last(count.ok_or_else(malformed)?)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// Decodes a little-endian integer in two's complement.
fn long(bytes: &[u8]) -> Value {
    let mut wide = [if bytes.last().is_some_and(|&last| last >= 0x80) { 0xff } else { 0 }; 8];
    let Some(low) = wide.get_mut(..bytes.len()) else { return Value::Other };
    low.copy_from_slice(bytes);
    Value::Integer(i64::from_le_bytes(wide))
}

#[test]
fn every_protocol_gives_the_same_dictionary() {
    // These are `{"video3": 300}` from Python 2 and Python 3 with protocol 0, and from Python 3 with 3.
    for bytes in [
        &b"(dp0\nS'video3'\np1\nL300L\ns."[..],
        b"(dp0\nVvideo3\np1\nI300\ns.",
        b"\x80\x03}q\0X\x06\0\0\0video3q\x01M\x2c\x01s.",
    ] {
        let pickle = Pickle::read(bytes).unwrap();
        let entries = pickle.entries(pickle.root).map(|(key, id)| (key, pickle.integer(id)));
        assert_eq!(Vec::from_iter(entries), [("video3", Some(300))]);
    }
}
