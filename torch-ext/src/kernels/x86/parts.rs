//! Shares a kernel's work among the calling thread's kernel threads.

use std::ffi::c_void;
use std::ops::Range;

use crate::ffi;

/// Fewer operations than this are not worth waking a thread for.
const LEAST_OPERATIONS: usize = 1 << 18;

/// This cuts the items `0..total` into parts whose bounds depend on the sizes and the thread count
/// alone.
#[derive(Clone, Copy)]
pub struct Parts {
    pub count: usize,
    total: usize,
}

impl Parts {
    /// Cuts the items into as many parts as are worthwhile. No part is empty.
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

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Mutex;

    use super::*;

    #[test]
    fn each_part_has_a_thread_of_its_own_unless_the_work_is_small() {
        crate::device::set_kernel_threads(3);
        let seen = Mutex::new(Vec::new());
        Parts::new(10, LEAST_OPERATIONS).run(|part, items| {
            seen.lock().unwrap().push((part, items, std::thread::current().id()));
        });
        let mut seen = seen.into_inner().unwrap();
        seen.sort_by_key(|run| run.0);
        assert_eq!(seen.iter().map(|run| run.1.clone()).collect::<Vec<_>>(), [0..3, 3..6, 6..10]);
        assert_eq!(seen.iter().map(|run| run.2).collect::<HashSet<_>>().len(), 3);
        assert_eq!(Parts::new(10, 100).count, 1);
    }
}
