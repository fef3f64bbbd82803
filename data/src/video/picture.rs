//! Turns a decoded picture into upright RGB.

use ffmpeg_next::color::Space;
use ffmpeg_next::format::Pixel;
use ffmpeg_next::frame;
use ffmpeg_next::software::scaling::{self, Flags};

use super::hdr::{Signal, ToneMap};
use super::{Result, ffi};
use crate::image::Image;

/// An orientation is one of the eight ways to turn and mirror a picture. It says how to find a shown
/// pixel in the stored picture.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Orientation {
    transposed: bool,
    /// The stored picture's columns run backwards.
    reversed_x: bool,
    /// The stored picture's rows run backwards.
    reversed_y: bool,
}

impl Orientation {
    /// Returns the orientation nearest to a display matrix, which shows stored (x, y) at
    /// (ax + cy, bx + dy).
    pub fn of(matrix: &[u8]) -> Option<Self> {
        let entry = |at: usize| Some(i32::from_ne_bytes(*matrix.get(4 * at..)?.first_chunk()?));
        let (a, b, c, d) = (entry(0)?, entry(1)?, entry(3)?, entry(4)?);
        let transposed = b.unsigned_abs() > a.unsigned_abs();
        let (along_x, along_y) = if transposed { (b, c) } else { (a, d) };
        Some(Self { transposed, reversed_x: along_x < 0, reversed_y: along_y < 0 })
    }

    /// Returns the orientation that an EXIF value from 1 to 8 names.
    pub fn of_exif(value: usize) -> Option<Self> {
        (1..=8).contains(&value).then_some(Self {
            transposed: value >= 5,
            reversed_x: matches!(value, 2 | 3 | 7 | 8),
            reversed_y: matches!(value, 3 | 4 | 6 | 7),
        })
    }

    /// Returns the orientation that a decoded picture states. FFmpeg 4 gives a JPEG file's only as a tag.
    fn of_picture(picture: &frame::Video) -> Option<Self> {
        match picture.side_data(frame::side_data::Type::DisplayMatrix) {
            Some(matrix) => Self::of(matrix.data()),
            None if cfg!(ffmpeg_5) => None,
            None => {
                let tags = picture.metadata();
                // The library hands a file's bytes over as text without checking them.
                let tag = String::from_utf8_lossy(tags.get("Orientation")?.as_bytes());
                Self::of_exif(tag.trim().parse().ok()?)
            }
        }
    }

    pub fn apply(self, stored: Image) -> Image {
        if self == Self::default() {
            return stored;
        }
        let (columns, rows) = (stored.width, stored.height);
        let (width, height) = if self.transposed { (rows, columns) } else { (columns, rows) };
        let mut rgb = Vec::with_capacity(stored.rgb.len());
        for row in 0..height {
            for column in 0..width {
                let (x, y) = if self.transposed { (row, column) } else { (column, row) };
                let x = if self.reversed_x { columns - 1 - x } else { x };
                let y = if self.reversed_y { rows - 1 - y } else { y };
                rgb.extend_from_slice(&stored.rgb[(y * columns + x) * 3..][..3]);
            }
        }
        Image { width, height, rgb }
    }
}

/// Converts the pictures of one clip, whose size and format may change on the way.
pub(super) struct Converter {
    /// The container's orientation applies to pictures that state none of their own.
    orientation: Orientation,
    /// The container's signal applies to pictures that state none of their own.
    signal: Signal,
    scaler: Option<scaling::Context>,
}

impl Converter {
    pub fn new(orientation: Orientation, signal: Signal) -> Self {
        Self { orientation, signal, scaler: None }
    }

    pub fn convert(&mut self, picture: &frame::Video) -> Result<Image> {
        let stored = self.unturned(picture, ffi::signal_of_picture(picture).or(self.signal))?;
        Ok(Orientation::of_picture(picture).unwrap_or(self.orientation).apply(stored))
    }

    /// Converts a picture without turning it, and by `signal`, whatever the picture itself states.
    pub fn unturned(&mut self, picture: &frame::Video, signal: Signal) -> Result<Image> {
        if let Some(tone_map) = ToneMap::of(signal) {
            let exact = Flags::BICUBIC | Flags::ACCURATE_RND | Flags::BITEXACT;
            let deep = self.in_format(picture, Pixel::RGB48LE, exact, Space::BT2020NCL)?;
            return Ok(tone_map.apply(&deep));
        }
        // The `ffmpeg` program uses this filter. At equal size it acts on the chroma alone.
        let padded = self.in_format(picture, Pixel::RGB24, Flags::BICUBIC, Space::BT470BG)?;
        let (width, height) = (padded.width() as usize, padded.height() as usize);
        let rows = padded.data(0).chunks(padded.stride(0)).map(|row| &row[..width * 3]);
        Ok(Image { width, height, rgb: Vec::from_iter(rows).concat() })
    }

    /// Converts a picture to the `target` format. `matrix` applies if the picture states none.
    fn in_format(
        &mut self,
        picture: &frame::Video,
        target: Pixel,
        flags: Flags,
        matrix: Space,
    ) -> Result<frame::Video> {
        let (format, width, height) = (picture.format(), picture.width(), picture.height());
        let source = scaling::context::Definition { format, width, height };
        let fits = |scaler: &scaling::Context| {
            *scaler.input() == source && scaler.output().format == target
        };
        let scaler = match self.scaler.take().filter(fits) {
            Some(scaler) => scaler,
            None => scaling::Context::get(format, width, height, target, width, height, flags)?,
        };
        let scaler = self.scaler.insert(scaler);
        ffi::use_colours_of(picture, matrix, scaler);
        let mut converted = frame::Video::empty();
        scaler.run(picture, &mut converted)?;
        Ok(converted)
    }
}
