//! An operator of libtorch's dispatcher.

use std::ffi::{CString, c_char, c_void};
use std::ptr;

use tch::TchError;

use crate::value::Cell;
use crate::{Arguments, Status, Value};

unsafe extern "C" {
    fn baton_find_operator(
        name: *const c_char,
        overload: *const c_char,
        out: *mut *mut c_void,
    ) -> Status;
    fn baton_free_operator(handle: *mut c_void);
    fn baton_call_operator(
        handle: *const c_void,
        arguments: *const Cell,
        count: usize,
        no_grad: bool,
        autocast: i64,
        on_gpu: bool,
        results: *mut *const Cell,
        result_count: *mut usize,
    ) -> Status;
}

/// This names an operator. A call finds its present definition, and fails if it has none.
pub struct Operator(*mut c_void);

// SAFETY: the dispatcher serves any number of threads, and the handle is never changed.
unsafe impl Send for Operator {}
// SAFETY: as above.
unsafe impl Sync for Operator {}

/// A mode holds for the length of one call.
#[derive(Clone, Copy, Default)]
pub struct Mode {
    /// Autograd does not record the call.
    pub no_grad: bool,
    /// Autocast is on, with the dtype of this number in libtorch.
    pub autocast: Option<u8>,
    /// Autocast follows CUDA's rules, and else the CPU's.
    pub on_gpu: bool,
}

impl Operator {
    /// Finds an operator by a name such as `aten::add.Tensor`.
    pub fn find(name: &str) -> Result<Self, TchError> {
        let (name, overload) = name.split_once('.').unwrap_or((name, ""));
        let (name, overload, mut handle) =
            (CString::new(name)?, CString::new(overload)?, ptr::null_mut());
        // SAFETY: both are C strings, and the shim writes one pointer that we then own.
        unsafe { baton_find_operator(name.as_ptr(), overload.as_ptr(), &mut handle) }.check()?;
        Ok(Self(handle))
    }

    /// Calls the operator with all the arguments of its schema. Several results come as a list.
    pub fn call(&self, arguments: &Arguments, mode: Mode) -> Result<Value, TchError> {
        if arguments.owed > 0 {
            return Err(TchError::Torch("a list among the arguments is not whole".to_owned()));
        }
        let (mut results, mut count) = (ptr::null(), 0);
        // SAFETY: the cells hold that many whole values, which borrow live tensors and strings. The
        // shim then hands over `count` values.
        unsafe {
            baton_call_operator(
                self.0,
                arguments.cells.as_ptr(),
                arguments.count,
                mode.no_grad,
                mode.autocast.map_or(-1, i64::from),
                mode.on_gpu,
                &mut results,
                &mut count,
            )
            .check()?;
            Ok(match count {
                0 => Value::None,
                1 => Value::take(&mut results),
                _ => Value::List((0..count).map(|_| Value::take(&mut results)).collect()),
            })
        }
    }
}

impl Drop for Operator {
    fn drop(&mut self) {
        // SAFETY: the shim allocated the handle, and nothing else owns it.
        unsafe { baton_free_operator(self.0) }
    }
}
