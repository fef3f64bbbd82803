//! Reads the first page of a TIFF file.
//!
//! FFmpeg's decoder tells of damage only in its strict mode, in which it also refuses every tag
//! that it does not know. So it is shown only the tags that lay out the pixels. It misreads some
//! layouts and calls others invalid, so those are refused here, by name.

use ffmpeg_next::codec::Id;

use super::exif::{self, Directory};
use super::form::CAMERA_RAW;
use super::hdr::Signal;
use super::picture::Converter;
use super::{Fault, Result, check_size, decode};
use crate::image::Image;

const SUBFILE_TYPE: u16 = 254;
const WIDTH: u16 = 256;
const HEIGHT: u16 = 257;
const BITS: u16 = 258;
const COMPRESSION: u16 = 259;
const COLOUR_MODEL: u16 = 262;
const FILL_ORDER: u16 = 266;
const STRIP_PLACES: u16 = 273;
const CHANNELS: u16 = 277;
const STRIP_ROWS: u16 = 278;
const STRIP_BYTES: u16 = 279;
const PLANES: u16 = 284;
const FAX_3_OPTIONS: u16 = 292;
const FAX_4_OPTIONS: u16 = 293;
const PREDICTOR: u16 = 317;
const PALETTE: u16 = 320;
const TILE_WIDTH: u16 = 322;
const SUBFILES: u16 = 330;
const SAMPLE_FORMAT: u16 = 339;
const SUBSAMPLING: u16 = 530;
const DNG_VERSION: u16 = 50706;

/// These tags lay out the pixels. They are in rising order, as the decoder wants them.
const LAYOUT: [u16; 16] = [
    WIDTH,
    HEIGHT,
    BITS,
    COMPRESSION,
    COLOUR_MODEL,
    FILL_ORDER,
    STRIP_PLACES,
    CHANNELS,
    STRIP_ROWS,
    STRIP_BYTES,
    PLANES,
    FAX_3_OPTIONS,
    FAX_4_OPTIONS,
    PREDICTOR,
    PALETTE,
    SUBSAMPLING,
];

/// Decodes the first page of `file`, which is at most 1 GiB long.
pub(super) fn read(mut file: Vec<u8>) -> Result<Image> {
    let tags = Directory::first(&file).ok_or(Fault::Truncated)?;
    check_whole(&tags, file.len())?;
    if let Some(form) = unsupported_form(&tags) {
        return Err(Fault::Unsupported(form));
    }
    check_size(tags.value(WIDTH).unwrap_or(0), tags.value(HEIGHT).unwrap_or(0))?;
    let orientation = exif::orientation(&file).unwrap_or_default();

    let (layout, place) = (layout(&tags), tags.in_order((file.len() as u32).to_le_bytes()));
    file[4..8].copy_from_slice(&place);
    file.extend(layout);
    Converter::new(orientation, Signal::UNSTATED).convert(&decode::still(Id::TIFF, &[], &file)?)
}

fn check_whole(tags: &Directory, length: usize) -> Result<()> {
    let is_lost = |&tag: &u16| tags.entry(tag).is_some() && tags.values(tag).is_none();
    let strips = tags.values(STRIP_PLACES).zip(tags.values(STRIP_BYTES));
    let end = strips.and_then(|(places, sizes)| places.zip(sizes).map(|(a, b)| a + b).max());
    if LAYOUT.iter().any(is_lost) || end > Some(length) { Err(Fault::Truncated) } else { Ok(()) }
}

fn unsupported_form(tags: &Directory) -> Option<String> {
    let [compression, bits, channels, planes, format] =
        [COMPRESSION, BITS, CHANNELS, PLANES, SAMPLE_FORMAT]
            .map(|tag| tags.value(tag).unwrap_or(1));
    let is_readable = match (tags.value(COLOUR_MODEL).unwrap_or(1), channels, bits) {
        // These are grey, or have a palette.
        (0 | 1 | 3, 1, 1 | 2 | 4 | 8) | (0 | 1, 1, 16) => true,
        // These are RGB, with or without alpha.
        (2, 3 | 4, 8 | 16) => true,
        // These are grey with alpha, CMYK and YCbCr.
        (1, 2, 8 | 16) | (5, 4 | 5, 8) | (6, 3, 8) => planes == 1,
        _ => false,
    };
    // The first page of most raw files is a small preview.
    let is_preview = tags.value(SUBFILE_TYPE) == Some(1) && tags.entry(SUBFILES).is_some();
    Some(if is_preview || tags.entry(DNG_VERSION).is_some() {
        CAMERA_RAW.into()
    } else if tags.entry(TILE_WIDTH).is_some() {
        "a TIFF in tiles".into()
    } else if matches!(compression, 6 | 7) {
        "a TIFF with JPEG compression".into()
    } else if !matches!(compression, 1..=5 | 8 | 32773 | 32946) {
        format!("a TIFF with compression number {compression}")
    } else if format != 1 {
        "a TIFF of signed or floating-point values".into()
    } else if !is_readable {
        format!("a TIFF with this layout of colours ({channels} x {bits} bits)")
    } else {
        return None;
    })
}

/// Builds a directory of the [`LAYOUT`] tags. Their longer values stay where they are.
fn layout(tags: &Directory) -> Vec<u8> {
    let short = |number: u16| tags.in_order(number.to_le_bytes());
    let long = |number: u32| tags.in_order(number.to_le_bytes());
    let entry = |tag: u16| match tags.entry(tag) {
        // The decoder lacks this default, and refuses a single channel that is called a plane.
        None if tag == STRIP_ROWS => {
            Some([&short(tag)[..], &short(4), &long(1), &long(u32::MAX)].concat())
        }
        _ if tag == PLANES && tags.value(CHANNELS).unwrap_or(1) == 1 => None,
        entry => entry.map(Vec::from),
    };
    let entries = Vec::from_iter(LAYOUT.into_iter().filter_map(entry));
    [&short(entries.len() as u16)[..], &entries.concat(), &long(0)].concat()
}
