//! Finding and preparing devices.

use std::ffi::CStr;
use std::sync::{LazyLock, Once, OnceLock};

use tch::{Device, Kind, TchError, Tensor};

use crate::{ffi, imitation};

/// Returns the version of the libtorch that this program was compiled against.
pub fn libtorch_version() -> &'static str {
    env!("BATON_LIBTORCH_VERSION")
}

/// Returns whether this code is in a library that another program has loaded, such as Python. It then
/// changes none of libtorch's settings, and counts only the memory of its own threads.
pub fn is_guest() -> bool {
    ffi::baton_is_guest()
}

/// Registers CUDA with libtorch, or says why that is not possible.
///
/// Binaries link only libtorch's CPU half, so that one build runs with or without CUDA. Call this
/// before the first CUDA query: libtorch remembers its first answer.
///
/// From then on the whole process uses libtorch's deterministic kernels, and an operation that has
/// none is an error. The others add in any order, so no two runs would give the same bits.
/// `BATON_DETERMINISTIC=0` leaves them off, to measure what they cost. A [guest](is_guest) leaves that
/// to its host.
pub fn load_cuda() -> Result<(), String> {
    static LOADED: OnceLock<Result<(), String>> = OnceLock::new();
    let load = || {
        // SAFETY: the name is a C string, and after a failure `dlerror` returns one too.
        unsafe {
            if libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_NOW).is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
        }
        if !is_guest() && std::env::var_os("BATON_DETERMINISTIC").is_none_or(|value| value != "0") {
            ffi::baton_use_deterministic_kernels();
        }
        Ok(())
    };
    LOADED.get_or_init(load).clone()
}

/// Returns the memory of a GPU that no process has taken.
pub fn cuda_free_bytes(index: usize) -> Result<u64, TchError> {
    let mut bytes = 0;
    // SAFETY: the shim writes one integer.
    unsafe { ffi::baton_cuda_free_bytes(index as i64, &mut bytes) }.check()?;
    Ok(bytes)
}

/// Returns whether `BATON_REHEARSE_GPU=1` has the CPU take the code that is meant for GPUs, so that its
/// numbers can be checked without one.
pub fn rehearses_gpu() -> bool {
    static IS_SET: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("BATON_REHEARSE_GPU").is_some_and(|value| value == "1"));
    *IS_SET
}

/// Returns whether work on this device is arranged for few launches, and not for a CPU's caches.
pub fn counts_launches(device: Device) -> bool {
    device.is_cuda() || rehearses_gpu() || imitation::is_on()
}

/// Lets the f32 products of all the process's GPUs round their inputs to TF32, or forbids it. A
/// [guest](is_guest) follows its host.
pub fn allow_tf32(allowed: bool) -> Result<(), TchError> {
    if is_guest() { Ok(()) } else { ffi::baton_allow_tf32(allowed).check() }
}

/// Prepares a GPU for the calling thread and its stream. A matrix product with a bias and one
/// without show that the GPU has kernels, and make cuBLAS take its lasting workspaces before anything
/// is counted.
pub fn warm_up(device: Device) -> Result<(), TchError> {
    if device.is_cuda() {
        let matrix = Tensor::f_ones([16, 16], (Kind::Float, device))?;
        let _ = matrix.f_select(0, 0)?.f_addmm(&matrix, &matrix)?.f_mm(&matrix)?;
        static COUNTING: Once = Once::new();
        COUNTING.call_once(|| {
            if ffi::baton_count_gpu_memory().check().is_err() {
                tracing::warn!(
                    "the allocator that PYTORCH_CUDA_ALLOC_CONF chooses cannot be counted, so no \
                     budget holds on a GPU. Leave out its `backend`"
                );
            }
        });
    }
    Ok(())
}

/// Makes the calling thread one of Baton's, and sets how many threads its CPU kernels use. That also
/// becomes the default of new threads.
pub fn set_kernel_threads(count: usize) {
    ffi::baton_claim_thread();
    // A thread's first query resets its count to the process-wide one, so it has to come first.
    tch::get_num_threads();
    tch::set_num_threads(count as i32);
}
