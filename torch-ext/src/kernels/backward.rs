//! Gives a kernel's output its place in autograd's graph.
#![allow(unsafe_op_in_unsafe_fn)]

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use tch::Tensor;
use torch_sys::C_tensor;

use crate::autograd::Saved;
use crate::ffi;

/// A rule maps the output's gradient, which is contiguous, to one for each input.
type Rule = Box<dyn Fn(&Tensor) -> Vec<Tensor> + Send>;

/// Returns whether autograd is following any of these tensors.
pub fn is_wanted(inputs: &[&Tensor]) -> bool {
    // SAFETY: the tensor is live.
    inputs.iter().any(|input| unsafe { ffi::baton_records(input.as_ptr()) })
}

/// Makes `rule` the backward pass of `output`. What it holds is freed as soon as it has run, like the
/// tensors that autograd saves itself. `reads` are those among them that the caller has too: the pass
/// fails if one has been changed.
pub fn set(
    output: &Tensor,
    inputs: &[&Tensor],
    reads: &[&Tensor],
    rule: impl Fn(&Tensor) -> Vec<Tensor> + Send + 'static,
) {
    let reads: Vec<_> = reads.iter().copied().map(Saved::new).collect();
    let rule = move |gradient: &Tensor| {
        if let Some(change) = reads.iter().find_map(|saved| saved.get().err()) {
            resume_unwind(Box::new(change.to_string()));
        }
        rule(gradient)
    };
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
    fn a_kernel_refuses_a_change_in_place_to_what_its_backward_pass_reads() {
        use crate::kernels::{AttentionGroup, Projections, Rows, grouped_attention, layer_norm};
        let ones = |shape: &[i64]| Tensor::ones(shape, tch::kind::FLOAT_CPU);
        let all = || vec![AttentionGroup { queries: Rows::run(0, 2), keys: Rows::run(0, 2) }];
        type Kernel<'a> = &'a dyn Fn(&Tensor) -> Option<Tensor>;
        let kernels: [Kernel; 2] =
            [&|input| Some(layer_norm(input, &ones(&[24]), &ones(&[24]), 1e-6)), &|input| {
                grouped_attention(Projections::Joined(input), 1, None, all)
            }];
        for kernel in kernels {
            let mut input = ones(&[2, 24]).set_requires_grad(true) * 2.0;
            let output = kernel(&input).expect("this test needs a CPU with AVX2 and FMA");
            input += 1.0;
            let error = output.sum(None).f_backward().unwrap_err();
            assert!(error.to_string().contains("changed in place"), "{error}");
        }
    }

    #[test]
    fn a_panic_in_a_rule_becomes_the_error_of_the_backward_pass() {
        let input = Tensor::from(1.0_f32).set_requires_grad(true);
        let output = Tensor::from(2.0_f32);
        set(&output, &[&input], &[], |gradient| panic!("no room for {} more", gradient.numel()));
        let error = output.f_backward().unwrap_err();
        assert!(error.to_string().contains("no room for 1 more"), "{error}");
    }
}
