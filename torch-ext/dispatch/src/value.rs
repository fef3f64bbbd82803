//! What operators take and give, and the flat form in which that crosses to C++.

use std::ffi::c_void;
use std::marker::PhantomData;

use tch::{Device, Tensor};

/// This is an operator's argument or result. Dtypes, layouts and memory formats are integers.
#[derive(Debug, Default)]
#[allow(missing_docs)]
pub enum Value {
    #[default]
    None,
    Tensor(Tensor),
    Int(i64),
    Float(f64),
    Bool(bool),
    List(Vec<Value>),
}

#[repr(i64)]
#[derive(Clone, Copy)]
enum Tag {
    None,
    Tensor,
    Int,
    Float,
    Bool,
    Text,
    Device,
    List,
}

/// The items of a list follow its cell.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Cell {
    tag: Tag,
    integer: i64,
    real: f64,
    pointer: *const c_void,
}

/// These are the arguments of one call, in the order of the operator's schema.
#[derive(Default)]
pub struct Arguments<'a> {
    pub(crate) cells: Vec<Cell>,
    /// This counts the arguments, and not the items of lists.
    pub(crate) count: usize,
    /// The lists that have been begun lack this many items.
    pub(crate) owed: usize,
    borrowed: PhantomData<&'a Tensor>,
}

impl<'a> Arguments<'a> {
    /// Adds a value.
    pub fn value(&mut self, value: &'a Value) {
        match value {
            Value::None => self.none(),
            Value::Tensor(tensor) => self.push(Tag::Tensor, 0).pointer = tensor.as_ptr().cast(),
            &Value::Int(number) => self.int(number),
            &Value::Float(number) => self.float(number),
            &Value::Bool(flag) => self.bool(flag),
            Value::List(items) => {
                self.list(items.len());
                items.iter().for_each(|item| self.value(item));
            }
        }
    }

    /// Adds `None`.
    pub fn none(&mut self) {
        self.push(Tag::None, 0);
    }

    /// Adds an integer.
    pub fn int(&mut self, number: i64) {
        self.push(Tag::Int, number);
    }

    /// Adds a float.
    pub fn float(&mut self, number: f64) {
        self.push(Tag::Float, 0).real = number;
    }

    /// Adds a flag.
    pub fn bool(&mut self, flag: bool) {
        self.push(Tag::Bool, flag.into());
    }

    /// Adds a string.
    pub fn text(&mut self, text: &'a str) {
        self.push(Tag::Text, text.len() as i64).pointer = text.as_ptr().cast();
    }

    /// Adds a GPU, or else the CPU.
    pub fn device(&mut self, device: Device) {
        self.push(Tag::Device, if let Device::Cuda(index) = device { index as i64 } else { -1 });
    }

    /// Begins a list of the next `length` values.
    pub fn list(&mut self, length: usize) {
        self.push(Tag::List, length as i64);
        self.owed = self.owed.checked_add(length).expect("no list is that long");
    }

    fn push(&mut self, tag: Tag, integer: i64) -> &mut Cell {
        match self.owed {
            0 => self.count += 1,
            _ => self.owed -= 1,
        }
        self.cells.push_mut(Cell { tag, integer, real: 0.0, pointer: std::ptr::null() })
    }
}

impl Value {
    /// Takes over the next value of a call's results.
    ///
    /// # Safety
    /// `next` must point at a value that the shim has written, and that has not been taken.
    pub(crate) unsafe fn take(next: &mut *const Cell) -> Self {
        // SAFETY: the caller's promise covers the cell, a list's items, and a tensor that is ours.
        unsafe {
            let Cell { tag, integer, real, pointer } = next.read();
            *next = next.add(1);
            match tag {
                Tag::None | Tag::Text | Tag::Device => Self::None,
                Tag::Tensor => Self::Tensor(Tensor::from_ptr(pointer.cast_mut().cast())),
                Tag::Int => Self::Int(integer),
                Tag::Float => Self::Float(real),
                Tag::Bool => Self::Bool(integer != 0),
                Tag::List => Self::List((0..integer).map(|_| Self::take(next)).collect()),
            }
        }
    }
}

/// A value's clone is the same tensor, and no copy.
impl Clone for Value {
    fn clone(&self) -> Self {
        match self {
            Self::None => Self::None,
            Self::Tensor(tensor) => Self::Tensor(tensor.shallow_clone()),
            &Self::Int(number) => Self::Int(number),
            &Self::Float(number) => Self::Float(number),
            &Self::Bool(flag) => Self::Bool(flag),
            Self::List(items) => Self::List(items.clone()),
        }
    }
}
