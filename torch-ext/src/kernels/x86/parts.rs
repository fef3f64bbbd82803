//! Shares a kernel's work among the calling thread's kernel threads.

use std::ffi::c_void;
use std::ops::Range;

use crate::ffi;

/// Fewer operations than this are not worth waking a thread for.
const LEAST_OPERATIONS: usize = 1 << 18;

/// The items `0..total`, in parts whose bounds depend on the sizes and the thread count alone.
#[derive(Clone, Copy)]
pub struct Parts {
    pub count: usize,
    total: usize,
}

impl Parts {
    /// No part is empty.
    pub fn new(total: usize, operations_per_item: usize) -> Self {
        let worthwhile = (total.saturating_mul(operations_per_item) / LEAST_OPERATIONS).min(total);
        Self { count: worthwhile.clamp(1, tch::get_num_threads() as usize), total }
    }

    /// Calls `body` with each part's number and items, and returns when all are done.
    pub fn run<Body: Fn(usize, Range<usize>) + Sync>(self, body: Body) {
        unsafe extern "C" fn call<Body: Fn(usize, Range<usize>)>(job: *const c_void, part: usize) {
            let (Parts { count, total }, body) = &*job.cast::<(Parts, Body)>();
            body(part, total * part / count..total * (part + 1) / count);
        }
        if self.count == 1 {
            return body(0, 0..self.total);
        }
        let job = (self, body);
        // SAFETY: the job is `Sync`, is of the type that `call` expects, and outlives the call.
        unsafe { ffi::baton_run_parts(self.count as i64, (&raw const job).cast(), call::<Body>) }
            .check()
            .unwrap_or_else(|error| panic!("{error}"));
    }
}
