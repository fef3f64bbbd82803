//! Eight floats in one register.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};

pub const LANES: usize = 8;

/// This is a register of eight floats. Only the unsafe constructors make one, so a value shows that the
/// CPU has AVX2 and FMA.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Lanes(pub __m256);

/// Defines methods that are nothing but instructions on values of [`Lanes`].
macro_rules! instructions {
    ($($(#[$doc:meta])* $vis:vis fn $name:ident($($arguments:tt)*) -> $result:ty $body:block)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($($arguments)*) -> $result {
            // SAFETY: a `Lanes` exists, so the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}

impl Lanes {
    #[inline(always)]
    pub unsafe fn splat(value: f32) -> Self {
        Self(_mm256_set1_ps(value))
    }

    instructions! {
        /// Returns `self * factor + addend`, rounded once.
        pub fn mul_add(self, factor: Self, addend: Self) -> Self {
            Self(_mm256_fmadd_ps(self.0, factor.0, addend.0))
        }

        pub fn max(self, other: Self) -> Self {
            Self(_mm256_max_ps(self.0, other.0))
        }

        pub fn abs(self) -> Self {
            Self(_mm256_andnot_ps(_mm256_set1_ps(-0.0), self.0))
        }

        /// Returns `negative` in the lanes whose sign bit is set, and `positive` in the others.
        pub fn choose(self, negative: Self, positive: Self) -> Self {
            Self(_mm256_blendv_ps(positive.0, negative.0, self.0))
        }

        /// Returns these lanes with `filler` in all from number `count` on.
        pub fn keep_first(self, count: usize, filler: f32) -> Self {
            let numbers = Self(_mm256_setr_ps(0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5));
            (numbers - Self::splat(count as f32)).choose(self, Self::splat(filler))
        }

        /// Returns the sum of all lanes, in every lane.
        pub fn total(self) -> Self {
            let halves = self + Self(_mm256_permute2f128_ps::<1>(self.0, self.0));
            let pairs = halves + Self(_mm256_permute_ps::<0b01_00_11_10>(halves.0));
            pairs + Self(_mm256_permute_ps::<0b10_11_00_01>(pairs.0))
        }

        /// Returns the largest of all lanes, in every lane.
        pub fn largest(self) -> Self {
            let halves = self.max(Self(_mm256_permute2f128_ps::<1>(self.0, self.0)));
            let pairs = halves.max(Self(_mm256_permute_ps::<0b01_00_11_10>(halves.0)));
            pairs.max(Self(_mm256_permute_ps::<0b10_11_00_01>(pairs.0)))
        }

        /// Returns the sum of the lanes of each of four registers.
        pub fn totals(four: [Self; 4]) -> [f32; 4] {
            let [a, b, c, d] = four;
            let sums = _mm256_hadd_ps(_mm256_hadd_ps(a.0, b.0), _mm256_hadd_ps(c.0, d.0));
            let sums = _mm_add_ps(_mm256_castps256_ps128(sums), _mm256_extractf128_ps::<1>(sums));
            std::mem::transmute::<__m128, [f32; 4]>(sums)
        }

        pub fn first(self) -> f32 {
            _mm256_cvtss_f32(self.0)
        }

        /// Evaluates a polynomial whose coefficients start with the highest power's.
        pub fn polynomial(self, coefficients: &[f32]) -> Self {
            let mut sum = Self::splat(coefficients[0]);
            for &coefficient in &coefficients[1..] {
                sum = sum.mul_add(self, Self::splat(coefficient));
            }
            sum
        }

        /// Returns the exponential, for exponents up to zero. A NaN stays one. Below -60 the result is
        /// zero, which keeps later products clear of subnormal numbers: some CPUs are very slow with
        /// those.
        pub fn exp(self) -> Self {
            // ln 2 in two parts, of which the first times a small integer is exact.
            const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
            const SERIES: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
            let twos = _mm256_cvtps_epi32((self * Self::splat(std::f32::consts::LOG2_E)).0);
            let whole = Self(_mm256_cvtepi32_ps(twos));
            let rest = whole.mul_add(Self::splat(-LN_2[0]), self);
            let rest = whole.mul_add(Self::splat(-LN_2[1]), rest);
            let power = _mm256_slli_epi32::<23>(_mm256_add_epi32(twos, _mm256_set1_epi32(127)));
            let result = rest.polynomial(&SERIES) * Self(_mm256_castsi256_ps(power));
            let vanishes = _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, _mm256_set1_ps(-60.0));
            Self(_mm256_andnot_ps(vanishes, result.0))
        }
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident $instruction:ident;)*) => {$(
        impl $operator for Lanes {
            type Output = Self;
            instructions! {
                fn $method(self, other: Self) -> Self { Self($instruction(self.0, other.0)) }
            }
        }
    )*};
}

operators! {
    Add add _mm256_add_ps;
    Sub sub _mm256_sub_ps;
    Mul mul _mm256_mul_ps;
    Div div _mm256_div_ps;
}
