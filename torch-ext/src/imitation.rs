//! Imitates a GPU on the CPU, to find what work would take there.
//!
//! The thread takes the code that is meant for GPUs, and its operations allocate what CUDA's would.
//! Large ones compute nothing and give zeros, in pages that are never touched. So any size is quick.

use std::cell::RefCell;

use tch::Kind;

type Report = extern "C" fn(flops: f64, bytes: f64, dtype: i32);

unsafe extern "C" {
    safe fn baton_imitate_gpu(report: Option<Report>);
}

thread_local! {
    static LAUNCHED: RefCell<Option<Vec<Kernel>>> = const { RefCell::new(None) };
}

/// This is the work of one launch.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Kernel {
    /// Only matrix products and attention count any.
    pub flops: f64,
    /// The factors of those products have this dtype.
    pub kind: Kind,
    /// The kernel reads and writes this many bytes.
    pub bytes: f64,
}

/// Runs `body` with this thread's CPU standing for a GPU. Calls must not nest.
pub fn imitating<T>(body: impl FnOnce() -> T) -> T {
    struct End;
    impl Drop for End {
        fn drop(&mut self) {
            baton_imitate_gpu(None);
            LAUNCHED.set(None);
        }
    }
    LAUNCHED.set(Some(Vec::new()));
    baton_imitate_gpu(Some(report));
    let _end = End;
    body()
}

/// Returns whether this thread is within [`imitating`].
pub fn is_on() -> bool {
    LAUNCHED.with_borrow(Option::is_some)
}

/// Returns what this thread would have launched since the last call.
pub fn take_kernels() -> Vec<Kernel> {
    LAUNCHED.with_borrow_mut(|kernels| kernels.as_mut().map(std::mem::take)).unwrap_or_default()
}

extern "C" fn report(flops: f64, bytes: f64, dtype: i32) {
    // These are the numbers of libtorch's `ScalarType`.
    let kind = match dtype {
        5 => Kind::Half,
        15 => Kind::BFloat16,
        _ => Kind::Float,
    };
    LAUNCHED.with_borrow_mut(|all| {
        all.iter_mut().for_each(|all| all.push(Kernel { flops, kind, bytes }))
    });
}

#[cfg(test)]
mod tests {
    use tch::{Device, Tensor};

    use super::*;
    use crate::device::libtorch_version;
    use crate::memory::Account;

    #[test]
    fn a_product_that_would_take_the_cpu_minutes_is_counted_and_charged_and_gives_zeros() {
        const SIDE: i64 = 1 << 14;
        let account = Account::default();
        let (product, kernels) = imitating(|| {
            let matrix = Tensor::ones([SIDE, SIDE], (Kind::BFloat16, Device::Cpu));
            take_kernels();
            (account.charging(|| matrix.mm(&matrix.tr())), take_kernels())
        });
        let (flops, bytes) = (2.0 * SIDE.pow(3) as f64, 6.0 * SIDE.pow(2) as f64);
        assert_eq!(kernels, [Kernel { flops, kind: Kind::BFloat16, bytes }]);
        let workspace = if libtorch_version().starts_with("2.11.") { 0 } else { 32 << 20 };
        assert_eq!(account.take_peak(), (2 << 28) + workspace);
        assert_eq!(product.double_value(&[7, 7]), 0.0);
        assert!(!is_on());
    }

    #[test]
    fn integers_and_small_tensors_have_their_values() {
        imitating(|| {
            let indices = Tensor::arange(1 << 17, (Kind::Int64, Device::Cpu)) * 2;
            let small = Tensor::ones([3], tch::kind::FLOAT_CPU).sum(None);
            assert_eq!((indices.int64_value(&[-1]), small.double_value(&[])), ((1 << 18) - 2, 3.0));
        });
    }
}
