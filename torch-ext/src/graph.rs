//! CUDA graphs: work that is captured once, and then launched as a whole on the same memory.
//!
//! On the CPU a graph is a list of libtorch's operations, so that the code around graphs can be
//! checked with real numbers. There a capture also computes.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use tch::{Device, TchError, Tensor};
use torch_sys::C_tensor;

use crate::device::{cuda_free_bytes, warm_up};
use crate::ffi::{Opaque, Status};
use crate::memory::{Account, uncharged};
use crate::stream::{Ready, SideStream};

unsafe extern "C" {
    fn baton_pool_new(gpu: i64, out: *mut *mut Opaque) -> Status;
    fn baton_pool_free(pool: *mut Opaque);
    safe fn baton_empty_gpu_cache() -> Status;
    safe fn baton_reserved_by_thread() -> i64;
    fn baton_capture_begin(pool: *const Opaque, out: *mut *mut Opaque) -> Status;
    fn baton_capture_end(graph: *const Opaque) -> Status;
    fn baton_graph_replay(graph: *const Opaque) -> Status;
    fn baton_graph_free(graph: *mut Opaque);
    fn baton_graph_input(like: *const C_tensor, out: *mut *mut C_tensor) -> Status;
    fn baton_graph_view(
        graph: *const Opaque,
        tensor: *const C_tensor,
        out: *mut *mut C_tensor,
    ) -> Status;
}

/// A pool is memory that graphs share. What is freed in one capture serves the later ones, so a replay
/// may overwrite whatever was not alive during its graph's capture.
pub struct Pool {
    raw: *mut Opaque,
    device: Device,
    account: Account,
    bytes: u64,
}

impl Pool {
    /// Creates an empty pool. `account` is charged all that the pool takes from the GPU, until the pool
    /// is dropped.
    pub fn new(device: Device, account: Account) -> Result<Self, TchError> {
        let gpu = if let Device::Cuda(index) = device { index as i64 } else { -1 };
        let mut raw = ptr::null_mut();
        // SAFETY: the shim writes one pointer that we then own.
        unsafe { baton_pool_new(gpu, &mut raw) }.check()?;
        Ok(Self { raw, device, account, bytes: 0 })
    }

    /// Returns the bytes that the pool has taken.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        // A replay may still be running. If the wait fails, the GPU runs nothing any more.
        let _ = Ready::after_work_on(self.device).and_then(Ready::wait);
        self.account.add(-(self.bytes as i64));
        // SAFETY: nothing else owns the handle. Graphs have handles of their own.
        unsafe { baton_pool_free(self.raw) }
    }
}

/// A recorder captures graphs on one device, for the thread that made it.
pub struct Recorder {
    device: Device,
    stream: SideStream,
}

impl Recorder {
    /// Creates a recorder. The calling thread must be the one that drives `device`.
    pub fn new(device: Device) -> Result<Self, TchError> {
        let mut stream = SideStream::exclusive();
        // cuBLAS has workspaces for each stream, which must not land in a pool.
        uncharged(|| stream.on(device, |_| warm_up(device)))?;
        Ok(Self { device, stream })
    }

    /// Makes room for captures that may take that many bytes. During one, the allocator cannot give
    /// back what it has cached, so it does that now if the GPU has too little free.
    pub fn make_room(&self, bytes: u64) -> Result<(), TchError> {
        match self.device {
            Device::Cuda(gpu) if cuda_free_bytes(gpu)? < bytes => baton_empty_gpu_cache().check(),
            _ => Ok(()),
        }
    }

    /// Captures what `body` launches. It fails if `body` reads values from the device, or copies to
    /// or from it. A pool whose graphs have all been dropped cannot be used again.
    ///
    /// Call it inside [`seeded`](crate::random::seeded): a capture takes over the device's generator.
    pub fn capture<T>(
        &mut self,
        pool: &mut Pool,
        body: impl FnOnce() -> T,
    ) -> Result<(Graph, T), TchError> {
        let device = self.device;
        // The start of a capture writes the seed that replays read, and so must not overlap any.
        let finish_work = || Ready::after_work_on(device)?.wait();
        let capture = |_: &mut SideStream| {
            let mut raw = ptr::null_mut();
            // SAFETY: the pool is live, and the shim writes one pointer that we then own.
            unsafe { baton_capture_begin(pool.raw, &mut raw) }.check()?;
            let (graph, before) = (Graph(raw), baton_reserved_by_thread());
            let result = catch_unwind(AssertUnwindSafe(body));
            // SAFETY: this is the graph whose capture the thread began.
            let ended = unsafe { baton_capture_end(graph.0) }.check();
            let taken = baton_reserved_by_thread() - before;
            pool.account.add(taken);
            pool.bytes += taken as u64;
            finish_work()?;
            Ok((graph, result, ended))
        };
        finish_work()?;
        let (graph, result, ended) = uncharged(|| self.stream.on(device, capture))?;
        let result = result.unwrap_or_else(|panic| resume_unwind(panic));
        ended.map(|()| (graph, result))
    }
}

/// Returns room in the current capture's pool for an input such as `like`, to be filled before each
/// replay.
pub fn input_like(like: &Tensor) -> Result<Tensor, TchError> {
    let mut input = ptr::null_mut();
    // SAFETY: the tensor is live, and on success the shim hands over a new one.
    unsafe {
        baton_graph_input(like.as_ptr(), &mut input).check()?;
        Ok(Tensor::from_ptr(input))
    }
}

/// A graph is work that has been captured.
pub struct Graph(*mut Opaque);

impl Graph {
    /// Launches the graph on the thread's stream. It draws random numbers from the device's generator.
    pub fn replay(&self) -> Result<(), TchError> {
        // SAFETY: the graph is live.
        unsafe { baton_graph_replay(self.0) }.check()
    }

    /// Returns the place of `tensor`, without keeping later captures from using it.
    ///
    /// `tensor` is in this graph's pool, or outlives the view.
    pub fn view(&self, tensor: &Tensor) -> Result<Tensor, TchError> {
        let mut view = ptr::null_mut();
        // SAFETY: both are live, and on success the shim hands over a new tensor.
        unsafe {
            baton_graph_view(self.0, tensor.as_ptr(), &mut view).check()?;
            Ok(Tensor::from_ptr(view))
        }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing else owns the handle.
        unsafe { baton_graph_free(self.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn capture<T>(body: impl FnOnce() -> T) -> (Graph, T) {
        let mut pool = Pool::new(Device::Cpu, Account::default()).unwrap();
        Recorder::new(Device::Cpu).unwrap().capture(&mut pool, body).unwrap()
    }

    #[test]
    fn a_replay_reads_what_its_input_holds_by_then() {
        let example = Tensor::from_slice(&[1.0_f32, 2.0]);
        let (graph, (mut input, output)) = capture(|| {
            let input = input_like(&example).unwrap();
            let output = (&input * 2.0).flip(0).narrow(0, 0, 1) + 1.0;
            (input, output)
        });
        input.copy_(&Tensor::from_slice(&[5.0_f32, 7.0]));
        graph.replay().unwrap();
        assert_eq!(output.double_value(&[0]), 15.0);
    }

    #[test]
    fn reading_a_value_is_refused_during_a_capture_and_only_then() {
        let number = Tensor::from(3.0);
        let (_, read) = capture(|| number.f_double_value(&[]));
        assert!(read.unwrap_err().to_string().contains("on the host"));
        assert_eq!(number.double_value(&[]), 3.0);
    }
}
