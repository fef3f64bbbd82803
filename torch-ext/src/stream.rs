//! Copies to and from GPUs, on streams of their own and ordered by events. No thread waits for a
//! GPU here, unless it needs the data in the host's memory.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use tch::{Device, TchError, Tensor};
use torch_sys::C_tensor;

use crate::ffi::{Opaque, Status};

unsafe extern "C" {
    safe fn baton_use_gpu(index: i64) -> Status;
    fn baton_pinned(tensor: *const C_tensor, out: *mut *mut C_tensor) -> Status;
    fn baton_stream_new(index: i64, priority: i32, out: *mut *mut Opaque) -> Status;
    fn baton_stream_free(stream: *mut Opaque);
    fn baton_stream_swap(stream: *mut Opaque) -> Status;
    fn baton_event_record(index: i64, out: *mut *mut Opaque) -> Status;
    fn baton_event_free(event: *mut Opaque);
    fn baton_event_wait(event: *const Opaque) -> Status;
    fn baton_event_await(event: *const Opaque, tensor: *const C_tensor) -> Status;
}

/// Makes a GPU the calling thread's current one, so that the thread opens no context on GPU 0.
pub fn use_device(device: Device) -> Result<(), TchError> {
    match device {
        Device::Cuda(index) => baton_use_gpu(index as i64).check(),
        _ => Ok(()),
    }
}

/// This is the moment at which a tensor's data is there. The default is a moment that has passed.
pub struct Ready(*mut Opaque);

// SAFETY: any thread may wait for a CUDA event, or destroy it.
unsafe impl Send for Ready {}

impl Default for Ready {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl Ready {
    /// Returns the moment when this thread's stream on `device` is done with the work that it has now.
    pub fn after_work_on(device: Device) -> Result<Self, TchError> {
        let mut ready = Self::default();
        if let Device::Cuda(index) = device {
            // SAFETY: the shim writes one pointer that we then own.
            unsafe { baton_event_record(index as i64, &mut ready.0) }.check()?;
        }
        Ok(ready)
    }

    /// Makes this thread wait for the moment.
    pub(crate) fn wait(self) -> Result<(), TchError> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the event is live.
        unsafe { baton_event_wait(self.0) }.check()
    }

    /// Lets this thread use the tensor. On a GPU, the thread's stream waits, and the tensor's
    /// memory is not reused until that stream is done with it. On the CPU, the thread waits.
    pub fn admit(self, tensor: &Tensor) -> Result<(), TchError> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the event and the tensor are live.
        unsafe { baton_event_await(self.0, tensor.as_ptr()) }.check()
    }
}

impl Drop for Ready {
    fn drop(&mut self) {
        // SAFETY: it is null, or an event that nothing else owns.
        unsafe { baton_event_free(self.0) }
    }
}

/// A side stream is a CUDA stream beside the one that computes, on each GPU that it is used with. Work
/// on one keeps its order, so transfers that must not wait for each other take different ones.
#[derive(Default)]
pub struct SideStream {
    streams: HashMap<usize, Stream>,
    priority: i32,
}

struct Stream(*mut Opaque);

impl Stream {
    fn new(gpu: usize, priority: i32) -> Result<Self, TchError> {
        let mut stream = ptr::null_mut();
        // SAFETY: the shim writes one pointer that we then own.
        unsafe { baton_stream_new(gpu as i64, priority, &mut stream) }.check()?;
        Ok(Self(stream))
    }

    /// Makes this the thread's stream, and stands for the previous one from then on.
    fn swap(&self) -> Result<(), TchError> {
        // SAFETY: we own the handle, and no other thread has it.
        unsafe { baton_stream_swap(self.0) }.check()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: nothing else owns the handle. The stream itself stays in libtorch's pool.
        unsafe { baton_stream_free(self.0) }
    }
}

impl SideStream {
    /// Creates a side stream whose CUDA streams neither the default kind has, nor NCCL: libtorch hands
    /// out the same 32 streams of a priority again and again, and those take the lowest and the
    /// highest.
    pub(crate) fn exclusive() -> Self {
        Self { priority: -1, ..Self::default() }
    }

    /// Runs `body` with this side stream as the thread's stream on `device`. The previous one is back
    /// afterwards, even if `body` panics.
    pub fn on<T>(
        &mut self,
        device: Device,
        body: impl FnOnce(&mut Self) -> Result<T, TchError>,
    ) -> Result<T, TchError> {
        let Device::Cuda(index) = device else { return body(self) };
        // Taken out meanwhile, since `body` may do anything to `self`.
        let stream =
            self.streams.remove(&index).map_or_else(|| Stream::new(index, self.priority), Ok)?;
        let result = between_swaps(|| stream.swap(), || body(self))?;
        self.streams.insert(index, stream);
        result
    }

    /// Starts a copy of `tensor`, which is there at `ready`, to another device. The host's side of
    /// it is pinned memory. The caller may drop `tensor` at once.
    pub fn copy(
        &mut self,
        tensor: &Tensor,
        ready: Ready,
        to: Device,
    ) -> Result<(Tensor, Ready), TchError> {
        let from = tensor.device();
        let copy = |_: &mut Self| {
            ready.admit(tensor)?;
            let source = if from.is_cuda() { tensor.shallow_clone() } else { pinned(tensor)? };
            let copy = source.f_to_device_(to, tensor.kind(), true, false)?;
            Ok((copy, Ready::after_work_on(if to.is_cuda() { to } else { from })?))
        };
        self.on(from, |stream| stream.on(to, copy))
    }
}

/// Swaps before `body` and after it, even if it panics.
fn between_swaps<T>(
    swap: impl Fn() -> Result<(), TchError>,
    body: impl FnOnce() -> T,
) -> Result<T, TchError> {
    swap()?;
    let result = catch_unwind(AssertUnwindSafe(body));
    let restored = swap();
    restored.and(Ok(result.unwrap_or_else(|panic| resume_unwind(panic))))
}

/// Returns a CPU tensor in memory that a GPU can read without the host's help: the tensor itself, if it
/// is there already.
pub fn pinned(tensor: &Tensor) -> Result<Tensor, TchError> {
    let mut pinned = ptr::null_mut();
    // SAFETY: the tensor is live, and on success the shim hands over a new one.
    unsafe {
        baton_pinned(tensor.as_ptr(), &mut pinned).check()?;
        Ok(Tensor::from_ptr(pinned))
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn the_previous_stream_is_back_after_a_panic() {
        let swaps = Cell::new(0);
        let swap = || {
            swaps.update(|count| count + 1);
            Ok(())
        };
        let panicking = || between_swaps(swap, || panic!("after {} swap", swaps.get()));
        let panic = catch_unwind(AssertUnwindSafe(panicking)).unwrap_err();
        assert_eq!((panic.downcast_ref(), swaps.get()), (Some(&"after 1 swap".to_owned()), 2));
    }
}
