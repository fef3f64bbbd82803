//! GPUs' data sheets, and the time that kernels take by them.

use baton_torch_ext::imitation::Kernel;
use tch::Kind;

/// Kernels are taken to reach these shares of a data sheet's arithmetic and memory bandwidth.
const SHARE_OF_FLOPS: f64 = 0.65;
const SHARE_OF_BANDWIDTH: f64 = 0.8;
/// A kernel takes this long beside its work, to start and to drain.
const KERNEL_SECONDS: f64 = 3e-6;
/// The host takes this long for a launch, with libtorch's dispatch and autograd.
const LAUNCH_SECONDS: f64 = 20e-6;
/// Replaying a pass takes the host about as long as this many launches, with the copies in and out.
const LAUNCHES_OF_A_REPLAY: usize = 3;

/// This is a kind of GPU, as its maker describes it.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct Gpu {
    /// The name is in lower case, such as `a100-80gb`.
    pub name: &'static str,
    /// The driver shows this much memory.
    pub memory_bytes: u64,
    /// It sends at most this fast to another GPU of its machine, over NVLink or PCIe.
    pub link_bytes_per_second: f64,
    /// These are for dense products in f32, TF32, f16 and bf16, with sums in f32.
    teraflops: [f64; 4],
    bytes_per_second: f64,
}

/// Takes the memory in MiB, and the speeds of the memory and of the link in GB/s.
const fn gpu(name: &'static str, memory: u64, teraflops: [f64; 4], speeds: [f64; 2]) -> Gpu {
    let (bytes_per_second, link_bytes_per_second) = (speeds[0] * 1e9, speeds[1] * 1e9);
    Gpu { name, memory_bytes: memory << 20, link_bytes_per_second, teraflops, bytes_per_second }
}

impl Gpu {
    /// These are the GPUs whose data sheets are known. An A100 or H100 is the SXM form unless its name
    /// says otherwise.
    pub const ALL: &[Self] = &[
        gpu("h200", 143_771, [67.0, 494.0, 989.0, 989.0], [4800.0, 450.0]),
        gpu("h100", 81_559, [67.0, 494.0, 989.0, 989.0], [3350.0, 450.0]),
        gpu("h100-pcie", 81_559, [51.0, 378.0, 756.0, 756.0], [2000.0, 64.0]),
        gpu("a100-80gb", 81_920, [19.5, 156.0, 312.0, 312.0], [2039.0, 300.0]),
        gpu("a100-40gb", 40_960, [19.5, 156.0, 312.0, 312.0], [1555.0, 300.0]),
        gpu("l40s", 46_068, [91.6, 183.0, 362.0, 362.0], [864.0, 32.0]),
        gpu("l4", 23_034, [30.3, 60.0, 121.0, 121.0], [300.0, 32.0]),
        gpu("a10", 23_028, [31.2, 62.5, 125.0, 125.0], [600.0, 32.0]),
        gpu("t4", 15_360, [8.1, 8.1, 65.0, 8.1], [320.0, 16.0]),
        gpu("rtx4090", 24_564, [82.6, 82.6, 165.0, 165.0], [1008.0, 32.0]),
        gpu("rtx3090", 24_576, [35.6, 35.6, 71.0, 71.0], [936.0, 32.0]),
    ];

    /// Finds a GPU of [`Self::ALL`]. Only the letters and digits of the name count, in any case.
    pub fn named(name: &str) -> Option<Self> {
        let plain = |name: &str| name.to_lowercase().replace(|it: char| !it.is_alphanumeric(), "");
        Self::ALL.iter().copied().find(|gpu| plain(gpu.name) == plain(name))
    }

    /// Estimates the time of a pass: that of the GPU, or that of the host if the GPU has to wait for it.
    pub(super) fn seconds(&self, kernels: &[Kernel], tf32: bool, is_replayed: bool) -> f64 {
        let on_gpu = |&Kernel { flops, kind, bytes }: &Kernel| {
            let teraflops = self.teraflops[match kind {
                Kind::Half => 2,
                Kind::BFloat16 => 3,
                _ => usize::from(tf32),
            }];
            let computing = flops / (SHARE_OF_FLOPS * teraflops * 1e12);
            KERNEL_SECONDS + computing.max(bytes / (SHARE_OF_BANDWIDTH * self.bytes_per_second))
        };
        let launches = if is_replayed { LAUNCHES_OF_A_REPLAY } else { kernels.len().max(1) };
        kernels.iter().map(on_gpu).sum::<f64>().max(launches as f64 * LAUNCH_SECONDS)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_is_bound_by_arithmetic_by_memory_or_by_the_host() {
        let a100 = Gpu::named("A100 80GB").unwrap();
        let micros = |flops, kind, bytes, count, tf32, is_replayed| {
            let kernels = vec![Kernel { flops, kind, bytes }; count];
            (1e6 * a100.seconds(&kernels, tf32, is_replayed)).round()
        };
        assert_eq!(micros(0.65 * 312e9, Kind::BFloat16, 1e6, 1, false, false), 1003.0);
        assert_eq!(micros(0.65 * 312e9, Kind::Float, 1e6, 1, true, false), 2003.0);
        assert_eq!(micros(0.65 * 312e9, Kind::Float, 1e6, 1, false, false), 16_003.0);
        assert_eq!(micros(0.0, Kind::Float, 0.8 * 2039e6, 1, false, false), 1003.0);
        assert_eq!(micros(0.0, Kind::Float, 0.0, 100, false, false), 2000.0);
        assert_eq!(micros(0.0, Kind::Float, 0.0, 100, false, true), 300.0);
    }
}
