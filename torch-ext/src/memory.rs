//! Counts the bytes that tensors really take, by account.
//!
//! On the CPU, a block is charged to the account of the thread that allocates it, until it is
//! freed. On a GPU, an account is charged the allocator's change while it is the thread's account,
//! which is right as long as no other thread frees on that GPU, or allocates but through [`aside`].
//! A block that two streams have used is off by the allocator's rounding; see [`Account::settle`].

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use tch::{Device, TchError, Tensor};

use crate::ffi;

thread_local! {
    static CURRENT: RefCell<Option<Account>> = const { RefCell::new(None) };
}

static UNOWNED: Mutex<BTreeMap<usize, Unowned>> = Mutex::new(BTreeMap::new());

/// Bytes that a GPU's allocator counts, and no account should.
#[derive(Default)]
struct Unowned {
    /// All that [`aside`] has allocated.
    aside: i64,
    /// At the last reading, of freed blocks that wait for a stream. The allocator lets them go in
    /// some later allocation, which must not be taken for a change in that account.
    waiting: i64,
}

/// A count of bytes on one device. Clones share the count.
#[derive(Clone)]
pub struct Account(Arc<Counter>);

struct Counter {
    raw: NonNull<ffi::Account>,
    device: Device,
    /// The GPU's usage when this last became its thread's account.
    baseline: AtomicI64,
}

// SAFETY: all of the C++ object's fields are atomic.
unsafe impl Send for Counter {}
// SAFETY: as above.
unsafe impl Sync for Counter {}

impl Drop for Counter {
    fn drop(&mut self) {
        // SAFETY: this gives up the hold that `baton_account_new` gave us.
        unsafe { ffi::baton_account_release(self.raw.as_ptr()) }
    }
}

impl Account {
    /// An empty account for tensors on this device.
    pub fn new(device: Device) -> Self {
        let raw = NonNull::new(ffi::baton_account_new()).expect("`new` does not return null");
        Self(Arc::new(Counter { raw, device, baseline: AtomicI64::new(0) }))
    }

    /// The bytes that are charged to it now.
    pub fn live(&self) -> u64 {
        // SAFETY: we hold the account.
        unsafe { ffi::baton_account_live(self.raw()) }.max(0) as u64
    }

    /// The most bytes that were charged to it since the last call.
    pub fn take_peak(&self) -> u64 {
        // SAFETY: we hold the account.
        unsafe { ffi::baton_account_take_peak(self.raw()) }.max(0) as u64
    }

    /// For when none of its tensors is left. On a GPU, drops what rounding has added or taken.
    pub fn settle(&self) {
        // SAFETY: we hold the account.
        self.add_on_gpu(-unsafe { ffi::baton_account_live(self.raw()) });
        self.take_peak();
    }

    /// Charges what the calling thread allocates during `body` to this account.
    pub fn charging<T>(&self, body: impl FnOnce() -> T) -> T {
        let _restore = Restore(switch_to(Some(self.clone())));
        body()
    }

    /// Takes over a tensor on this account's device that no account is charged for.
    pub fn adopt(&self, tensor: &Tensor) -> Result<(), TchError> {
        self.add_on_gpu(recharge(tensor, self.raw())?);
        Ok(())
    }

    /// Stops charging this account for a tensor whose data nothing else holds.
    pub fn give_up(&self, tensor: &Tensor) -> Result<(), TchError> {
        self.add_on_gpu(-recharge(tensor, ptr::null_mut())?);
        Ok(())
    }

    fn raw(&self) -> *mut ffi::Account {
        self.0.raw.as_ptr()
    }

    fn add_on_gpu(&self, bytes: i64) {
        if self.0.device.is_cuda() {
            // SAFETY: we hold the account.
            unsafe { ffi::baton_account_add(self.raw(), bytes) }
        }
    }

    /// The GPU's usage, now and at most since the last reading. `None` on the CPU, and on a GPU
    /// whose allocator has not started.
    fn gpu_usage(&self) -> Option<(i64, i64)> {
        let Device::Cuda(index) = self.0.device else { return None };
        let (mut live, mut peak, mut waiting) = (0, 0, 0);
        let mut unowned = UNOWNED.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the shim writes three integers.
        unsafe { ffi::baton_cuda_take_usage(index as i64, &mut live, &mut peak, &mut waiting) }
            .check()
            .ok()?;
        let unowned = unowned.entry(index).or_default();
        let waited = std::mem::replace(&mut unowned.waiting, waiting);
        let live = live - waiting - unowned.aside;
        Some((live, live.max(peak - waited - unowned.aside)))
    }
}

/// Charges what the calling thread allocates during `body` to no account.
pub fn uncharged<T>(body: impl FnOnce() -> T) -> T {
    let _restore = Restore(switch_to(None));
    body()
}

/// Allocates one tensor on a thread that does not drive `device`, without the thread that does
/// being charged for it.
pub fn aside<E>(device: Device, allocate: impl FnOnce() -> Result<Tensor, E>) -> Result<Tensor, E> {
    let Device::Cuda(index) = device else { return allocate() };
    let mut unowned = UNOWNED.lock().unwrap_or_else(PoisonError::into_inner);
    let tensor = allocate()?;
    unowned.entry(index).or_default().aside +=
        (tensor.numel() * tensor.kind().elt_size_in_bytes()) as i64;
    Ok(tensor)
}

/// Makes the C library keep freed memory for reuse, for the whole process.
///
/// Every update allocates and frees the same blocks. By default those go back to the kernel, and
/// each page then faults when it is next written, which costs about a tenth of the time.
pub fn keep_freed_pages() {
    // A thread's heaps have 64 MiB each, and one is unmapped only if it is larger than the padding.
    #[cfg(target_env = "gnu")]
    for (option, mebibytes) in
        [(libc::M_TOP_PAD, 64), (libc::M_TRIM_THRESHOLD, 1024), (libc::M_MMAP_THRESHOLD, 32)]
    {
        // SAFETY: it takes two integers, and locks the allocator itself.
        unsafe { libc::mallopt(option, mebibytes << 20) };
    }
}

struct Restore(Option<Account>);

impl Drop for Restore {
    fn drop(&mut self) {
        switch_to(self.0.take());
    }
}

/// Returns the thread's previous account.
fn switch_to(next: Option<Account>) -> Option<Account> {
    let previous = CURRENT.replace(next.clone());
    // SAFETY: `CURRENT` holds the account for as long as the shim's pointer names it.
    unsafe { ffi::baton_charge_thread(next.as_ref().map_or(ptr::null_mut(), Account::raw)) };
    if let Some((account, (live, peak))) =
        previous.as_ref().and_then(|one| Some((one, one.gpu_usage()?)))
    {
        account.add_on_gpu(peak - account.0.baseline.load(Ordering::Relaxed));
        account.add_on_gpu(live - peak);
    }
    if let Some((account, (live, _))) = next.as_ref().and_then(|one| Some((one, one.gpu_usage()?)))
    {
        account.0.baseline.store(live, Ordering::Relaxed);
    }
    previous
}

/// Moves a CPU tensor to the account, which may be null, and returns the tensor's bytes.
fn recharge(tensor: &Tensor, account: *mut ffi::Account) -> Result<i64, TchError> {
    let mut bytes = 0;
    // SAFETY: the tensor is live, the caller holds the account, and the shim writes one integer.
    unsafe { ffi::baton_recharge(tensor.as_ptr(), account, &mut bytes) }.check()?;
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kilobytes(count: i64) -> Tensor {
        Tensor::empty([250 * count], tch::kind::FLOAT_CPU)
    }

    #[test]
    fn a_block_is_charged_from_its_allocation_until_it_is_freed_on_any_thread() {
        let account = Account::new(Device::Cpu);
        let (kept, _resident) = account.charging(|| {
            drop(kilobytes(5));
            (kilobytes(2), uncharged(|| kilobytes(9)))
        });
        let _outside = kilobytes(7);
        assert_eq!((account.live(), account.take_peak(), account.take_peak()), (2000, 5000, 2000));
        std::thread::spawn(move || drop(kept)).join().unwrap();
        assert_eq!(account.live(), 0);
    }

    #[test]
    fn a_block_moves_between_accounts_and_may_outlive_them() {
        let [sender, receiver] = [(); 2].map(|()| Account::new(Device::Cpu));
        let message = sender.charging(|| kilobytes(3));
        sender.give_up(&message).unwrap();
        assert_eq!((sender.live(), receiver.live()), (0, 0));
        receiver.adopt(&message).unwrap();
        assert_eq!((sender.live(), receiver.live()), (0, 3000));
        drop(receiver);
        drop(message);
    }
}
