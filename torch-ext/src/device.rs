//! Finding and preparing devices.

use std::ffi::CStr;
use std::sync::OnceLock;

use tch::{Device, Kind, TchError, Tensor};

use crate::ffi;

/// The version of the libtorch that this program was compiled against.
pub fn libtorch_version() -> &'static str {
    env!("BATON_LIBTORCH_VERSION")
}

/// Registers CUDA with libtorch, or says why that is not possible.
///
/// Binaries link only libtorch's CPU half, so that one build runs with or without CUDA. Call this
/// before the first CUDA query: libtorch remembers its first answer.
///
/// From then on the whole process uses libtorch's deterministic kernels, and an operation that has
/// none is an error. The others add in any order, so no two runs would give the same bits.
pub fn load_cuda() -> Result<(), String> {
    static LOADED: OnceLock<Result<(), String>> = OnceLock::new();
    let load = || {
        // SAFETY: the name is a C string, and after a failure `dlerror` returns one too.
        unsafe {
            if libc::dlopen(c"libtorch_cuda.so".as_ptr(), libc::RTLD_NOW).is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
        }
        ffi::baton_use_deterministic_kernels();
        Ok(())
    };
    LOADED.get_or_init(load).clone()
}

/// The memory of a GPU that no process has taken.
pub fn cuda_free_bytes(index: usize) -> Result<u64, TchError> {
    let mut bytes = 0;
    // SAFETY: the shim writes one integer.
    unsafe { ffi::baton_cuda_free_bytes(index as i64, &mut bytes) }.check()?;
    Ok(bytes)
}

/// On a GPU, runs a matrix product with a bias and one without. That shows that the GPU has kernels,
/// and makes cuBLAS take its lasting workspaces for the calling thread now, before anything is counted.
pub fn warm_up(device: Device) -> Result<(), TchError> {
    if device.is_cuda() {
        let matrix = Tensor::f_ones([16, 16], (Kind::Float, device))?;
        let _ = matrix.f_select(0, 0)?.f_addmm(&matrix, &matrix)?.f_mm(&matrix)?;
    }
    Ok(())
}

/// Sets how many threads the calling thread's CPU kernels use.
pub fn set_kernel_threads(count: usize) {
    // A thread's first query resets its count to the process-wide one, so it has to come first.
    tch::get_num_threads();
    tch::set_num_threads(count as i32);
}
