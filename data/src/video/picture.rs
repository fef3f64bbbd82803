//! Turns a decoded picture into upright RGB.

use ffmpeg_next::format::Pixel;
use ffmpeg_next::frame;
use ffmpeg_next::software::scaling::{self, Flags};

use super::{Result, ffi};
use crate::image::Image;

/// One of the eight ways to turn and mirror a picture: how to find a shown pixel in the stored one.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Orientation {
    transposed: bool,
    /// The stored picture's columns run backwards.
    reversed_x: bool,
    /// The stored picture's rows run backwards.
    reversed_y: bool,
}

impl Orientation {
    /// The nearest one to a display matrix, which shows stored (x, y) at (ax + cy, bx + dy).
    pub fn of(matrix: &[u8]) -> Option<Self> {
        let entry = |at: usize| Some(i32::from_ne_bytes(*matrix.get(4 * at..)?.first_chunk()?));
        let (a, b, c, d) = (entry(0)?, entry(1)?, entry(3)?, entry(4)?);
        let transposed = b.unsigned_abs() > a.unsigned_abs();
        let (along_x, along_y) = if transposed { (b, c) } else { (a, d) };
        Some(Self { transposed, reversed_x: along_x < 0, reversed_y: along_y < 0 })
    }

    /// The one that an EXIF value from 1 to 8 names.
    pub fn of_exif(value: usize) -> Option<Self> {
        (1..=8).contains(&value).then_some(Self {
            transposed: value >= 5,
            reversed_x: matches!(value, 2 | 3 | 7 | 8),
            reversed_y: matches!(value, 3 | 4 | 6 | 7),
        })
    }

    fn apply(self, stored: &frame::Video) -> Image {
        let (columns, rows) = (stored.width() as usize, stored.height() as usize);
        let (width, height) = if self.transposed { (rows, columns) } else { (columns, rows) };
        let (bytes, stride) = (stored.data(0), stored.stride(0));
        let mut rgb = Vec::with_capacity(width * height * 3);
        for row in 0..height {
            if self == Self::default() {
                rgb.extend_from_slice(&bytes[row * stride..][..width * 3]);
                continue;
            }
            for column in 0..width {
                let (x, y) = if self.transposed { (row, column) } else { (column, row) };
                let x = if self.reversed_x { columns - 1 - x } else { x };
                let y = if self.reversed_y { rows - 1 - y } else { y };
                rgb.extend_from_slice(&bytes[y * stride + x * 3..][..3]);
            }
        }
        Image { width, height, rgb }
    }
}

/// Converts the pictures of one clip, whose size and format may change on the way.
pub(super) struct Converter {
    /// The container's word, for pictures that carry none of their own.
    orientation: Orientation,
    scaler: Option<scaling::Context>,
}

impl Converter {
    pub fn new(orientation: Orientation) -> Self {
        Self { orientation, scaler: None }
    }

    pub fn convert(&mut self, picture: &frame::Video) -> Result<Image> {
        let (format, width, height) = (picture.format(), picture.width(), picture.height());
        let source = scaling::context::Definition { format, width, height };
        let scaler = match self.scaler.take().filter(|scaler| *scaler.input() == source) {
            Some(scaler) => scaler,
            // The `ffmpeg` program's filter. At equal size it acts on the chroma alone.
            None => scaling::Context::get(
                format,
                width,
                height,
                Pixel::RGB24,
                width,
                height,
                Flags::BICUBIC,
            )?,
        };
        let scaler = self.scaler.insert(scaler);
        ffi::use_colours_of(picture, scaler);
        let mut stored = frame::Video::empty();
        scaler.run(picture, &mut stored)?;

        let matrix = picture.side_data(frame::side_data::Type::DisplayMatrix);
        let orientation = matrix.and_then(|matrix| Orientation::of(matrix.data()));
        Ok(orientation.unwrap_or(self.orientation).apply(&stored))
    }
}
