//! The declarations of the C++ files in `shim/`.

use std::ffi::{CStr, c_char, c_void};

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

/// This stands for a `torch::autograd::Edge`.
#[repr(C)]
pub struct Edge {
    _opaque: [u8; 0],
}

/// This stands for an `Account` of `shim/account.h`.
#[repr(C)]
pub struct Account {
    _opaque: [u8; 0],
}

/// This stands for any other C++ object, which Rust holds only by a pointer.
#[repr(C)]
pub struct Opaque([u8; 0]);

/// A status is null on success, and else the text of a C++ exception.
#[repr(transparent)]
#[must_use]
pub struct Status(*const c_char);

impl Status {
    pub fn check(self) -> Result<(), TchError> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: only the shim makes a `Status`, from a string that outlives this call.
        let message = unsafe { CStr::from_ptr(self.0) };
        Err(TchError::Torch(message.to_string_lossy().into_owned()))
    }
}

pub fn pointers<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<*const C_tensor> {
    tensors.into_iter().map(Tensor::as_ptr).collect()
}

unsafe extern "C" {
    pub fn baton_gradient_edge(tensor: *const C_tensor, out: *mut *mut Edge) -> Status;
    pub fn baton_free_edge(edge: *mut Edge);
    pub fn baton_backward(
        roots: *const *mut Edge,
        root_gradients: *const *const C_tensor,
        root_count: usize,
        targets: *const *mut Edge,
        target_count: usize,
        out: *mut *mut C_tensor,
    ) -> Status;
    pub fn baton_compact(tensor: *const C_tensor, out: *mut *mut C_tensor) -> Status;
    pub fn baton_fused_adamw(
        weights: *const *const C_tensor,
        gradients: *const *const C_tensor,
        first_moments: *const *const C_tensor,
        second_moments: *const *const C_tensor,
        count: usize,
        step: f64,
        learning_rate: f64,
        beta1: f64,
        beta2: f64,
        weight_decay: f64,
        epsilon: f64,
        gradient_divisor: f64,
    ) -> Status;
    pub fn baton_fill_uniform(tensor: *mut C_tensor, seed: u64, low: f64, high: f64) -> Status;
    pub fn baton_fill_normal(tensor: *mut C_tensor, seed: u64, deviation: f64) -> Status;
    pub safe fn baton_seed_default_generator(gpu: i64, seed: u64) -> Status;
    pub fn baton_storage_holders(tensor: *const C_tensor, out: *mut usize) -> Status;
    pub safe fn baton_use_deterministic_kernels();
    pub safe fn baton_allow_tf32(allowed: bool) -> Status;
    pub fn baton_cuda_free_bytes(index: i64, out: *mut u64) -> Status;

    pub fn baton_records(tensor: *const C_tensor) -> bool;
    pub fn baton_is_dense_cpu_f32(tensor: *const C_tensor) -> bool;
    pub fn baton_set_backward(
        output: *const C_tensor,
        inputs: *const *const C_tensor,
        count: usize,
        rule: *mut c_void,
        run: unsafe extern "C" fn(
            *mut c_void,
            *mut C_tensor,
            *mut *mut C_tensor,
            usize,
        ) -> *const c_char,
        free: unsafe extern "C" fn(*mut c_void),
    ) -> Status;
    pub fn baton_run_parts(
        count: i64,
        body: *const c_void,
        run: unsafe extern "C" fn(*const c_void, usize),
    ) -> Status;

    pub safe fn baton_is_guest() -> bool;
    pub safe fn baton_claim_thread();
    pub safe fn baton_account_new() -> *mut Account;
    pub fn baton_account_release(account: *mut Account);
    pub fn baton_account_add(account: *mut Account, bytes: i64);
    pub fn baton_account_live(account: *const Account) -> i64;
    pub fn baton_account_take_peak(account: *mut Account) -> i64;
    pub fn baton_charge_thread(account: *mut Account);
    pub fn baton_recharge(tensor: *const C_tensor, account: *mut Account) -> Status;
    pub safe fn baton_count_gpu_memory() -> Status;
}
