//! Gives a kernel's output its place in autograd's graph.
#![allow(unsafe_op_in_unsafe_fn)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tch::Tensor;
use torch_sys::C_tensor;

use crate::ffi;

/// From the output's gradient, which is contiguous, to one for each input.
type Rule = Box<dyn Fn(&Tensor) -> Vec<Tensor> + Send>;

/// Whether autograd is following any of these.
pub fn is_wanted(inputs: &[&Tensor]) -> bool {
    // SAFETY: the tensor is live.
    inputs.iter().any(|input| unsafe { ffi::baton_records(input.as_ptr()) })
}

/// What `rule` holds is freed as soon as it has run, like the tensors that autograd saves itself.
pub fn set(
    output: &Tensor,
    inputs: &[&Tensor],
    rule: impl Fn(&Tensor) -> Vec<Tensor> + Send + 'static,
) {
    let inputs = ffi::pointers(inputs.iter().copied());
    let rule = Box::into_raw(Box::<Rule>::new(Box::new(rule))).cast();
    // SAFETY: the tensors are live. The shim owns the rule, and gives it only to `run` and `free`.
    unsafe {
        ffi::baton_set_backward(output.as_ptr(), inputs.as_ptr(), inputs.len(), rule, run, free)
    }
    .check()
    .unwrap_or_else(|error| panic!("{error}"));
}

unsafe extern "C" fn run(
    rule: *mut c_void,
    gradient: *mut C_tensor,
    out: *mut *mut C_tensor,
    count: usize,
) -> *const c_char {
    thread_local!(static FAILURE: RefCell<CString> = RefCell::default());
    let (rule, gradient) = (&*rule.cast::<Rule>(), Tensor::from_ptr(gradient));
    // A panic, as when memory runs out, must not unwind through libtorch.
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let gradients = rule(&gradient);
        assert_eq!(gradients.len(), count, "a rule gives one gradient for each input");
        for (index, gradient) in gradients.into_iter().enumerate() {
            *out.add(index) = ManuallyDrop::new(gradient).as_mut_ptr();
        }
    }));
    let Err(panic) = outcome else { return std::ptr::null() };
    let message = panic.downcast_ref::<String>().map_or("a kernel failed", String::as_str);
    FAILURE.set(CString::new(message).unwrap_or_default());
    FAILURE.with_borrow(|failure| failure.as_ptr())
}

unsafe extern "C" fn free(rule: *mut c_void) {
    drop(Box::from_raw(rule.cast::<Rule>()));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_in_a_rule_becomes_the_error_of_the_backward_pass() {
        let input = Tensor::from(1.0_f32).set_requires_grad(true);
        let output = Tensor::from(2.0_f32);
        set(&output, &[&input], |gradient| panic!("no room for {} more", gradient.numel()));
        let error = output.f_backward().unwrap_err();
        assert!(error.to_string().contains("no room for 1 more"), "{error}");
    }
}
