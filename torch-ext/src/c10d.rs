//! libtorch's distributed layer: its rendezvous store, and transfers over Gloo or NCCL.

use std::ffi::{CString, c_char, c_int};
use std::net::{IpAddr, TcpListener};
use std::os::fd::IntoRawFd;
use std::ptr;
use std::time::Duration;

use tch::{TchError, Tensor};
use torch_sys::C_tensor;

use crate::ffi::{Opaque, Status};

/// This says whether this build has the `nccl` feature.
pub const HAS_NCCL: bool = cfg!(feature = "nccl");

unsafe extern "C" {
    fn baton_store_open(
        host: *const c_char,
        port: u16,
        listener: c_int,
        milliseconds: i64,
        out: *mut *mut Opaque,
    ) -> Status;
    fn baton_store_free(store: *mut Opaque);
    fn baton_store_set(store: *const Opaque, key: *const c_char, value: u64) -> Status;
    fn baton_store_get(
        store: *const Opaque,
        key: *const c_char,
        found: *mut bool,
        value: *mut u64,
    ) -> Status;
    fn baton_gloo_new(
        store: *const Opaque,
        prefix: *const c_char,
        rank: c_int,
        size: c_int,
        address: *const c_char,
        out: *mut *mut Opaque,
    ) -> Status;
    #[cfg(feature = "nccl")]
    fn baton_nccl_new(
        store: *const Opaque,
        prefix: *const c_char,
        rank: c_int,
        size: c_int,
        most_blocks: c_int,
        out: *mut *mut Opaque,
    ) -> Status;
    fn baton_backend_free(backend: *mut Opaque);
    fn baton_backend_send(backend: *mut Opaque, tensor: *const C_tensor, to: c_int) -> Status;
    fn baton_backend_receive(backend: *mut Opaque, tensor: *const C_tensor, from: c_int) -> Status;
    fn baton_backend_all_to_all(
        backend: *mut Opaque,
        from: *const C_tensor,
        to: *const C_tensor,
    ) -> Status;
    fn baton_backend_check(backend: *mut Opaque) -> Status;
    fn baton_backend_abort(backend: *mut Opaque) -> Status;
}

/// This is a client of a `TCPStore`, through which backends find each other.
pub struct Store(*mut Opaque);

// SAFETY: a `TCPStore` locks itself for each call.
unsafe impl Send for Store {}
// SAFETY: as above.
unsafe impl Sync for Store {}

impl Store {
    /// Connects to a store. With a `listener`, this process also serves the store there. `timeout`
    /// bounds connecting, and later the forming of each backend.
    pub fn open(
        host: &str,
        port: u16,
        listener: Option<TcpListener>,
        timeout: Duration,
    ) -> Result<Self, TchError> {
        crate::files::raise_open_limit();
        let (host, mut store) = (CString::new(host)?, ptr::null_mut());
        let listener = listener.map_or(-1, IntoRawFd::into_raw_fd);
        let milliseconds = timeout.as_millis() as i64;
        // SAFETY: `host` is a C string, the shim takes the socket over, and it writes one pointer.
        unsafe { baton_store_open(host.as_ptr(), port, listener, milliseconds, &mut store) }
            .check()?;
        Ok(Self(store))
    }

    /// Sets a key for all clients.
    pub fn set(&self, key: &str, value: u64) -> Result<(), TchError> {
        // SAFETY: the store is live, and the key is a C string.
        unsafe { baton_store_set(self.0, CString::new(key)?.as_ptr(), value) }.check()
    }

    /// Returns a key's value if it is set, without waiting for it.
    pub fn get(&self, key: &str) -> Result<Option<u64>, TchError> {
        let (mut found, mut value) = (false, 0);
        // SAFETY: as in `set`, and the shim writes a flag and an integer.
        unsafe { baton_store_get(self.0, CString::new(key)?.as_ptr(), &mut found, &mut value) }
            .check()?;
        Ok(found.then_some(value))
    }
}

impl Drop for Store {
    fn drop(&mut self) {
        // SAFETY: nothing else owns the handle.
        unsafe { baton_store_free(self.0) }
    }
}

/// This is a `c10d::Backend`. Transfers have no tags and no buffer: between two ranks, each send meets
/// the next receive. None times out.
///
/// Gloo takes CPU tensors, and returns when the transfer is done. NCCL takes CUDA tensors, and
/// makes the calling thread's stream wait instead. Tensors are contiguous.
pub struct Backend(*mut Opaque);

// SAFETY: the shim starts each operation under a lock.
unsafe impl Send for Backend {}
// SAFETY: as above.
unsafe impl Sync for Backend {}

impl Backend {
    /// Forms a Gloo backend, and waits for the `size` ranks that use this `name`. It listens on
    /// `address`, or else on the interface that `GLOO_SOCKET_IFNAME` or the host's name gives.
    pub fn gloo(
        store: &Store,
        name: &str,
        rank: usize,
        size: usize,
        address: Option<IpAddr>,
    ) -> Result<Self, TchError> {
        let (name, mut backend) = (CString::new(name)?, ptr::null_mut());
        let address = address.map(|address| CString::new(address.to_string())).transpose()?;
        let address = address.as_deref().map_or(ptr::null(), |address| address.as_ptr());
        // SAFETY: the store is live, the strings are C strings, and the shim writes one pointer.
        unsafe {
            baton_gloo_new(store.0, name.as_ptr(), rank as _, size as _, address, &mut backend)
        }
        .check()?;
        Ok(Self(backend))
    }

    /// Forms an NCCL backend. The ranks that use this `name` meet in their first operation, and each
    /// operation has at most that many thread blocks.
    #[cfg(feature = "nccl")]
    pub fn nccl(
        store: &Store,
        name: &str,
        rank: usize,
        size: usize,
        most_blocks: usize,
    ) -> Result<Self, TchError> {
        let (name, mut backend) = (CString::new(name)?, ptr::null_mut());
        // SAFETY: the store is live, the name is a C string, and the shim writes one pointer.
        unsafe {
            baton_nccl_new(
                store.0,
                name.as_ptr(),
                rank as _,
                size as _,
                most_blocks as _,
                &mut backend,
            )
        }
        .check()?;
        Ok(Self(backend))
    }

    /// Fails, since this build has no NCCL.
    #[cfg(not(feature = "nccl"))]
    pub fn nccl(_: &Store, _: &str, _: usize, _: usize, _: usize) -> Result<Self, TchError> {
        Err(TchError::Torch("this build lacks the `nccl` feature".to_owned()))
    }

    /// Sends the tensor's data.
    pub fn send(&self, tensor: &Tensor, to: usize) -> Result<(), TchError> {
        // SAFETY: the backend and the tensor are live.
        unsafe { baton_backend_send(self.0, tensor.as_ptr(), to as _) }.check()
    }

    /// Fills a tensor of the size that the other rank sends.
    pub fn receive(&self, tensor: &Tensor, from: usize) -> Result<(), TchError> {
        // SAFETY: the backend and the tensor are live.
        unsafe { baton_backend_receive(self.0, tensor.as_ptr(), from as _) }.check()
    }

    /// Gives row `i` of `outgoing` to rank `i`, and fills row `i` of `incoming` from that rank. All
    /// ranks' tensors have one shape.
    pub fn all_to_all(&self, outgoing: &Tensor, incoming: &Tensor) -> Result<(), TchError> {
        // SAFETY: the backend and the tensors are live.
        unsafe { baton_backend_all_to_all(self.0, outgoing.as_ptr(), incoming.as_ptr()) }.check()
    }

    /// Fails if an NCCL operation has failed after its call had returned.
    pub fn check(&self) -> Result<(), TchError> {
        // SAFETY: the backend is live.
        unsafe { baton_backend_check(self.0) }.check()
    }

    /// Makes the transfers that are waiting fail, and all later ones.
    pub fn abort(&self) -> Result<(), TchError> {
        // SAFETY: the backend is live.
        unsafe { baton_backend_abort(self.0) }.check()
    }
}

impl Drop for Backend {
    fn drop(&mut self) {
        // SAFETY: nothing else owns the handle, and no call is using it.
        unsafe { baton_backend_free(self.0) }
    }
}

/// Sets what NCCL and libtorch read from the environment, in a build with NCCL. Call it before the first
/// backend, while no other thread reads the environment from C. What the user has set stays, but for
/// the handling of errors, and the interface of a group that is `on_loopback`.
pub fn prepare_nccl(on_loopback: bool) {
    let defaults = [
        // A GPU has several communicators at work, whose kernels must start in the host's order.
        ("NCCL_LAUNCH_ORDER_IMPLICIT", "1"),
        // With deterministic kernels, libtorch would set this itself, on a thread in mid-run.
        ("NCCL_ALGO", "^NVLS"),
    ];
    let unset = defaults.into_iter().filter(|(name, _)| std::env::var_os(name).is_none());
    // libtorch would end the process at an error, before the ranks could save. torchrun asks for that.
    let error_handling = Some(("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"));
    // NCCL prefers any other interface to loopback.
    let interface = on_loopback.then_some(("NCCL_SOCKET_IFNAME", "lo"));
    let differs =
        |(name, value): &(&str, &str)| std::env::var_os(name).is_none_or(|it| it != *value);
    let fixed = [error_handling, interface].into_iter().flatten().filter(differs);
    for (name, value) in unset.chain(fixed).filter(|_| HAS_NCCL) {
        // SAFETY: Rust's own readers take a lock, and the caller answers for those in C.
        unsafe { std::env::set_var(name, value) };
    }
}
