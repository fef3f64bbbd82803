//! Calls libtorch's operators by name, behind safe functions.
//!
//! This crate serves Baton's Python package, and is not an interface for users' programs.
#![cfg(feature = "shim")]
#![allow(unsafe_code)]

mod operator;
mod randomness;
mod value;

use std::ffi::{CStr, c_char};

pub use operator::{Mode, Operator};
pub use randomness::{Randomness, reseed_gpu};
use tch::TchError;
pub use value::{Arguments, Value};

/// A status is null on success, and else the text of a C++ exception.
#[repr(transparent)]
#[must_use]
struct Status(*const c_char);

impl Status {
    fn check(self) -> Result<(), TchError> {
        // SAFETY: only the shim makes a `Status`, from a string that outlives this call.
        let message = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        message.map_or(Ok(()), |text| Err(TchError::Torch(text.to_string_lossy().into_owned())))
    }
}
