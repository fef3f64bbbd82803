//! Maps HDR pictures (PQ and HLG) to the SDR that models are trained on.
//!
//! Light is measured against HDR's reference white, so what an SDR picture could show keeps its
//! colour, and only highlights are compressed. The mapping is the same for every picture: it reads
//! no statistics of a clip, and no instructions that differ between processors.

use std::sync::LazyLock;

use ffmpeg_next::frame;
use gamut_color::ColourPrimaries;
use gamut_color::linalg::{mat_inv_3x3, mat_mul3};
use gamut_color::matrix::rgb_to_xyz_matrix;
use gamut_color::transfer::{BT1886_GAMMA, hlg_inverse_oetf, pq_eotf};

use crate::image::Image;

/// This is the reference white of ITU-R BT.2408. Below, light is in multiples of it.
const WHITE_NITS: f64 = 203.0;
/// This is the peak of HLG's reference display, in ITU-R BT.2100.
const HLG_PEAK_NITS: f64 = 1000.0;
const HLG_GAMMA: f64 = 1.2;
/// Light up to here is kept. More is squeezed into the rest of SDR's range.
const KNEE: f64 = 0.75;
/// [`BYTES`] is indexed by the root of light, which spaces its entries finely near black.
const STEPS_PER_ROOT: f32 = 8192.0;

/// Maps a 16-bit PQ signal to light.
static PQ: LazyLock<Vec<f32>> = LazyLock::new(|| light_table(pq_eotf));
/// Maps a 16-bit HLG signal to light. The display's gamma acts on each channel, as in FFmpeg's `zscale`.
static HLG: LazyLock<Vec<f32>> = LazyLock::new(|| {
    light_table(|signal| HLG_PEAK_NITS * hlg_inverse_oetf(signal).powf(HLG_GAMMA))
});
static BYTES: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let light = |step| (f64::from(step) / f64::from(STEPS_PER_ROOT)).powi(2);
    let byte = |step| (255.0 * rolled_off(light(step)).powf(BT1886_GAMMA.recip())).round() as u8;
    (0..=u16::MAX).map(byte).collect()
});

fn light_table(nits: fn(f64) -> f64) -> Vec<f32> {
    let light = |signal| nits(f64::from(signal) / f64::from(u16::MAX)) / WHITE_NITS;
    (0..=u16::MAX).map(|signal| light(signal) as f32).collect()
}

/// Applies Reinhard's curve above the knee, which it leaves at a slope of 1. It never reaches 1.
fn rolled_off(light: f64) -> f64 {
    let excess = (light - KNEE).max(0.0);
    light.min(KNEE) + excess / (1.0 + excess / (1.0 - KNEE))
}

/// Says what light a picture's RGB values stand for, in the numbers of ITU-T H.273.
#[derive(Clone, Copy)]
pub(super) struct Signal {
    pub transfer: u16,
    pub primaries: u16,
}

impl Signal {
    pub const UNSTATED: Self = Self { transfer: 2, primaries: 2 };

    /// Fills in what this signal leaves unstated from `other`.
    pub fn or(self, other: Self) -> Self {
        let stated = |own, other| if matches!(own, 0 | 2) { other } else { own };
        Self {
            transfer: stated(self.transfer, other.transfer),
            primaries: stated(self.primaries, other.primaries),
        }
    }
}

pub(super) struct ToneMap {
    light: &'static [f32],
    to_bt709: [[f32; 3]; 3],
}

impl ToneMap {
    /// Returns the tone map for a signal, or `None` for SDR. Unknown primaries are taken for BT.2020's.
    pub fn of(signal: Signal) -> Option<Self> {
        let light = match signal.transfer {
            16 => &PQ,
            18 => &HLG,
            _ => return None,
        };
        let to_xyz = |primaries: ColourPrimaries| {
            let (corners, white) = primaries.chromaticities()?;
            rgb_to_xyz_matrix(&corners, white)
        };
        let stated = ColourPrimaries::from_code_point(signal.primaries).and_then(to_xyz);
        let source = stated.or_else(|| to_xyz(ColourPrimaries::Bt2020))?;
        let matrix = mat_mul3(&mat_inv_3x3(&to_xyz(ColourPrimaries::Bt709)?)?, &source);
        Some(Self { light, to_bt709: matrix.map(|row| row.map(|entry| entry as f32)) })
    }

    /// Maps `picture`, which is in `RGB48LE`, to SDR. Colours that BT.709 lacks are clipped.
    pub fn apply(&self, picture: &frame::Video) -> Image {
        let (width, height) = (picture.width() as usize, picture.height() as usize);
        let (mut rgb, bytes) = (vec![0; width * height * 3], &BYTES[..]);
        let rows = picture.data(0).chunks(picture.stride(0));
        for (row, mapped) in rows.zip(rgb.chunks_mut(width * 3)) {
            for (pixel, mapped) in row.as_chunks::<6>().0.iter().zip(mapped.as_chunks_mut().0) {
                let light = |at: usize| {
                    self.light[usize::from(u16::from_le_bytes([pixel[at], pixel[at + 1]]))]
                };
                let (red, green, blue) = (light(0), light(2), light(4));
                let byte = |[r, g, b]: [f32; 3]| {
                    let root = (r * red + g * green + b * blue).max(0.0).sqrt();
                    bytes[usize::from((root * STEPS_PER_ROOT + 0.5) as u16)]
                };
                let [first, second, third] = self.to_bt709;
                *mapped = [byte(first), byte(second), byte(third)];
            }
        }
        Image { width, height, rgb }
    }
}

#[test]
fn highlights_keep_their_order_and_come_near_white() {
    let byte = |light: f32| BYTES[(light.sqrt() * STEPS_PER_ROOT) as usize];
    // These are reference white, and then twice and five times as bright.
    assert_eq!([1.0, 2.0, 5.0].map(byte), [241, 251, 254]);
}
