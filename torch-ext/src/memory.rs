//! Counts the bytes that tensors really take, by account.
//!
//! A block is charged to the account of the thread that allocates it, until any thread frees it.
//! A GPU's blocks count from its [warm-up](crate::device::warm_up) on.

use std::cell::RefCell;
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tch::{TchError, Tensor};

use crate::ffi;

thread_local! {
    static CURRENT: RefCell<Option<Account>> = const { RefCell::new(None) };
}

static KEEPS_FREED_PAGES: AtomicBool = AtomicBool::new(false);

/// An account is a count of bytes, which starts at zero. Clones share the count.
#[derive(Clone)]
pub struct Account(Arc<Counter>);

struct Counter(NonNull<ffi::Account>);

// SAFETY: all of the C++ object's fields are atomic.
unsafe impl Send for Counter {}
// SAFETY: as above.
unsafe impl Sync for Counter {}

impl Drop for Counter {
    fn drop(&mut self) {
        // SAFETY: this gives up the hold that `baton_account_new` gave us.
        unsafe { ffi::baton_account_release(self.0.as_ptr()) }
    }
}

impl Default for Account {
    fn default() -> Self {
        let raw = NonNull::new(ffi::baton_account_new()).expect("`new` does not return null");
        Self(Arc::new(Counter(raw)))
    }
}

impl Account {
    /// Returns the bytes that are charged to the account now.
    pub fn live(&self) -> u64 {
        // SAFETY: we hold the account.
        unsafe { ffi::baton_account_live(self.raw()) }.max(0) as u64
    }

    /// Returns the most bytes that were charged to the account since the last call.
    pub fn take_peak(&self) -> u64 {
        // SAFETY: we hold the account.
        unsafe { ffi::baton_account_take_peak(self.raw()) }.max(0) as u64
    }

    /// Charges what the calling thread allocates during `body` to this account.
    pub fn charging<T>(&self, body: impl FnOnce() -> T) -> T {
        let _restore = Restore(switch_to(Some(self.clone())));
        body()
    }

    /// Takes over a tensor's memory, from whichever account was charged for it.
    pub fn adopt(&self, tensor: &Tensor) -> Result<(), TchError> {
        // SAFETY: the tensor is live, and we hold the account.
        unsafe { ffi::baton_recharge(tensor.as_ptr(), self.raw()) }.check()
    }

    /// Charges the account for memory that is no tensor's.
    pub(crate) fn add(&self, bytes: i64) {
        // SAFETY: we hold the account.
        unsafe { ffi::baton_account_add(self.raw(), bytes) }
    }

    fn raw(&self) -> *mut ffi::Account {
        self.0.0.as_ptr()
    }
}

/// Stops charging any account for a tensor's memory.
pub fn discharge(tensor: &Tensor) -> Result<(), TchError> {
    // SAFETY: the tensor is live.
    unsafe { ffi::baton_recharge(tensor.as_ptr(), ptr::null_mut()) }.check()
}

/// Charges what the calling thread allocates during `body` to no account.
pub fn uncharged<T>(body: impl FnOnce() -> T) -> T {
    let _restore = Restore(switch_to(None));
    body()
}

/// Makes the C library keep freed memory for reuse, for the whole process.
///
/// Every update allocates and frees the same blocks. By default those go back to the kernel, and
/// each page then faults when it is next written, which costs about a tenth of the time.
pub fn keep_freed_pages() {
    KEEPS_FREED_PAGES.store(true, Ordering::Relaxed);
    // A thread's heaps have 64 MiB each, and one is unmapped only if it is larger than the padding.
    #[cfg(target_env = "gnu")]
    for (option, mebibytes) in
        [(libc::M_TOP_PAD, 64), (libc::M_TRIM_THRESHOLD, 1024), (libc::M_MMAP_THRESHOLD, 32)]
    {
        // SAFETY: it takes two integers, and locks the allocator itself.
        unsafe { libc::mallopt(option, mebibytes << 20) };
    }
}

/// Gives the kernel what [`keep_freed_pages`] has kept so far. Call it around work that is done once
/// or seldom, on the thread that does it.
pub fn release_freed_pages() {
    #[cfg(target_env = "gnu")]
    if KEEPS_FREED_PAGES.load(Ordering::Relaxed) {
        // SAFETY: these take integers and lock the allocator themselves, and the block is not used.
        unsafe {
            libc::mallopt(libc::M_TOP_PAD, 0);
            libc::mallopt(libc::M_TRIM_THRESHOLD, 0);
            // The end of a thread's heap goes back only when a large block is freed in that heap.
            libc::free(std::hint::black_box(libc::malloc(1 << 17)));
            libc::malloc_trim(0);
        }
        keep_freed_pages();
    }
}

struct Restore(Option<Account>);

impl Drop for Restore {
    fn drop(&mut self) {
        switch_to(self.0.take());
    }
}

/// Makes `next` the thread's account, and returns the previous one.
fn switch_to(next: Option<Account>) -> Option<Account> {
    let previous = CURRENT.replace(next.clone());
    // SAFETY: `CURRENT` holds the account for as long as the shim's pointer names it.
    unsafe { ffi::baton_charge_thread(next.as_ref().map_or(ptr::null_mut(), Account::raw)) };
    previous
}

#[cfg(test)]
mod tests {
    use super::*;

    fn kilobytes(count: i64) -> Tensor {
        Tensor::empty([250 * count], tch::kind::FLOAT_CPU)
    }

    #[test]
    fn a_block_is_charged_from_its_allocation_until_it_is_freed_on_any_thread() {
        let account = Account::default();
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
        let [sender, receiver] = [(); 2].map(|()| Account::default());
        let message = sender.charging(|| kilobytes(3));
        discharge(&message).unwrap();
        assert_eq!((sender.live(), receiver.live()), (0, 0));
        receiver.adopt(&message).unwrap();
        assert_eq!((sender.live(), receiver.live()), (0, 3000));
        drop(receiver);
        drop(message);
    }
}
