//! Seeds that are a function of what is drawn, never of where or when it is drawn.
//!
//! Saved runs depend on these values: a change here changes what a resumed run computes.

/// This is a stream of seeds for one purpose.
#[derive(Clone, Copy)]
pub struct Seed(u64);

impl Seed {
    pub fn for_parameter(run_seed: u64, name: &str) -> Self {
        name.bytes().fold(Self(run_seed).and(0), |seed, byte| seed.and(byte.into()))
    }

    pub fn for_forward(run_seed: u64, update: u64, layer: usize, micro_batch: usize) -> Self {
        Self(run_seed).and(1).and(update).and(layer as u64).and(micro_batch as u64)
    }

    /// Returns the next seed of the stream.
    pub fn draw(&mut self) -> u64 {
        *self = self.and(0);
        self.0
    }

    /// Returns a stream that has nothing to do with this one.
    pub fn other(self) -> Self {
        self.and(1)
    }

    fn and(self, part: u64) -> Self {
        Self(scramble(scramble(self.0) ^ part))
    }
}

/// Takes one step of SplitMix64: a bijection in which every input bit reaches every output bit.
fn scramble(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}
