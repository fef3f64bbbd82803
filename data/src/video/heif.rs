//! Reads the main picture of a HEIC or AVIF still.
//!
//! A phone stores a photograph as a grid of tiles, beside a thumbnail, a depth map and more. FFmpeg
//! would give one of these for the whole, or nothing, so here it only decodes the tiles.

use std::sync::atomic::AtomicBool;

use ffmpeg_next::codec::Id;
use ffmpeg_next::color::{Range, Space};
use gamut_isobmff::{
    CleanAperture, ColourInformation, ImageGrid, IsoBmffImage, Item, NclxColr, PropertyKind,
};

use super::container::check_running;
use super::hdr::Signal;
use super::picture::{Converter, Orientation};
use super::{Fault, Result, check_size, decode, ffi};
use crate::image::Image;

pub(super) fn read(mut bytes: Vec<u8>, stop: &AtomicBool) -> Result<Image> {
    rename_uri_items(&mut bytes);
    let file = gamut_isobmff::read(&bytes).map_err(|error| {
        let cause = error.static_message().unwrap_or_default().trim_start_matches("ISOBMFF: ");
        match error.kind() {
            gamut_core::ErrorKind::Unsupported => unsupported(cause),
            _ => damaged(cause),
        }
    })?;
    let converter = Converter::new(Orientation::default(), Signal::UNSTATED);
    let mut reader = Reader { file: &file, converter, stop };
    let main = reader.item(file.primary_item_id)?;
    match &main.item_type {
        b"grid" => transformed(reader.grid(main)?, main),
        _ => reader.coded(main, colours(main)),
    }
}

/// Gives items of the type `uri `, in which recent iPhones keep notes, an unknown type. The parser
/// skips those, but would refuse the whole file for a `uri ` item.
fn rename_uri_items(bytes: &mut [u8]) {
    let mut boxes = gamut_isobmff::BoxReader::new(bytes);
    let meta = std::iter::from_fn(|| boxes.next_box().ok()?).find(|found| &found.ty == b"meta");
    let Some(meta) = meta else { return };
    let end = bytes.len() - boxes.remaining();
    for at in end - meta.body.len()..end {
        // The entry's version, flags, number and protection come before its type.
        if let [b'i', b'n', b'f', b'e', 2, _, _, _, _, _, _, _, b'u', b'r', b'i', last @ b' ', ..] =
            &mut bytes[at..end]
        {
            *last = b'_';
        }
    }
}

struct Reader<'a> {
    file: &'a IsoBmffImage,
    converter: Converter,
    stop: &'a AtomicBool,
}

impl<'a> Reader<'a> {
    fn item(&self, id: u32) -> Result<&'a Item> {
        let item = self.file.items.iter().find(|item| item.id == id);
        item.ok_or_else(|| damaged("a part is missing"))
    }

    /// Joins tiles of one size, row by row. Those at the right and the bottom may overhang.
    fn grid(&mut self, item: &Item) -> Result<Image> {
        let misfit = || damaged("its tiles do not make up its picture");
        let grid = ImageGrid::parse(&item.payload).map_err(|_| misfit())?;
        let (width, height) = (grid.output_width as usize, grid.output_height as usize);
        let (columns, rows) = (usize::from(grid.columns), usize::from(grid.rows));
        check_size(width, height)?;
        let tiles = item.references.iter().filter(|list| &list.reference_type == b"dimg");
        let tiles = Vec::from_iter(tiles.flat_map(|list| &list.to_item_ids));
        if tiles.len() != columns * rows || width * height == 0 {
            return Err(misfit());
        }

        let (mut rgb, mut size) = (vec![0; width * height * 3], None);
        for (place, &id) in tiles.into_iter().enumerate() {
            let tile = self.item(id)?;
            let tile = self.coded(tile, colours(item).or(colours(tile)))?;
            let (left, top) = (place % columns * tile.width, place / columns * tile.height);
            let fits = *size.get_or_insert((tile.width, tile.height)) == (tile.width, tile.height)
                && (left < width && width <= columns * tile.width)
                && (top < height && height <= rows * tile.height);
            if !fits {
                return Err(misfit());
            }
            let length = tile.width.min(width - left) * 3;
            let lines = rgb.chunks_mut(width * 3).skip(top);
            for (line, part) in lines.zip(tile.rgb.chunks(tile.width * 3)) {
                line[left * 3..][..length].copy_from_slice(&part[..length]);
            }
        }
        Ok(Image { width, height, rgb })
    }

    /// Decodes one item. The `colours` that the file states win over the coded picture's own.
    fn coded(&mut self, item: &Item, colours: Option<&NclxColr>) -> Result<Image> {
        check_running(self.stop)?;
        let configuration = properties(item).find_map(|property| match property {
            PropertyKind::CodecConfiguration { data, .. } => Some(&data[..]),
            _ => None,
        });
        let mut picture = match &item.item_type {
            b"hvc1" => decode::still(Id::HEVC, configuration.unwrap_or_default(), &item.payload)?,
            b"av01" => decode::still(Id::AV1, &[], &item.payload)?,
            kind => return Err(unsupported(&format!("a picture of type {}", kind.escape_ascii()))),
        };
        let mut signal = ffi::signal_of_picture(&picture);
        if let Some(stated) = colours {
            let (transfer, primaries) = (stated.transfer_characteristics, stated.colour_primaries);
            signal = Signal { transfer, primaries }.or(signal);
            picture.set_color_range(if stated.full_range { Range::JPEG } else { Range::MPEG });
            picture.set_color_space(match stated.matrix_coefficients {
                0 | 2 => picture.color_space(),
                1 => Space::BT709,
                5 | 6 => Space::BT470BG,
                9 => Space::BT2020NCL,
                number => return Err(unsupported(&format!("colour matrix number {number}"))),
            });
        }
        transformed(self.converter.unturned(&picture, signal)?, item)
    }
}

fn properties(item: &Item) -> impl Iterator<Item = &PropertyKind> {
    item.properties.iter().map(|property| &property.kind)
}

fn colours(item: &Item) -> Option<&NclxColr> {
    properties(item).find_map(|property| match property {
        PropertyKind::Colour(ColourInformation::Nclx(colours)) => Some(colours),
        _ => None,
    })
}

/// Crops, turns and mirrors the image in the file's order. The EXIF block only repeats this.
fn transformed(mut image: Image, item: &Item) -> Result<Image> {
    // An encoder may pad a picture beyond its stated size.
    for property in properties(item) {
        if let PropertyKind::ImageSpatialExtents { width, height } = *property {
            let (width, height) = (width as usize, height as usize);
            // Some writers state the size after turning.
            if (height, width) != (image.width, image.height) {
                image = cropped(image, (0, width), (0, height))?;
            }
        }
    }
    properties(item).try_fold(image, |image, property| {
        let exif_value = match *property {
            PropertyKind::CleanAperture(aperture) => return within(image, aperture),
            PropertyKind::Rotation(quarters) => [1, 8, 3, 6][usize::from(quarters % 4)],
            PropertyKind::Mirror(0) => 4,
            PropertyKind::Mirror(_) => 2,
            _ => 1,
        };
        Ok(Orientation::of_exif(exif_value).unwrap_or_default().apply(image))
    })
}

/// Crops the image to an aperture, which is a size and the offset of its centre from the picture's,
/// all as fractions.
fn within(image: Image, aperture: CleanAperture) -> Result<Image> {
    let span = |whole: usize, fractions: [(u32, u32); 2]| {
        let [length, offset] = fractions.map(|(n, d)| f64::from(n as i32) / f64::from(d));
        (((whole as f64 - length) / 2.0 + offset) as usize, length.round() as usize)
    };
    let a = aperture;
    let columns = span(image.width, [(a.width_n, a.width_d), (a.horiz_off_n, a.horiz_off_d)]);
    let rows = span(image.height, [(a.height_n, a.height_d), (a.vert_off_n, a.vert_off_d)]);
    cropped(image, columns, rows)
}

fn cropped(
    image: Image,
    (left, width): (usize, usize),
    (top, height): (usize, usize),
) -> Result<Image> {
    let fits = |start, length, whole: usize| (1..=whole.saturating_sub(start)).contains(&length);
    if !fits(left, width, image.width) || !fits(top, height, image.height) {
        return Err(damaged("it is smaller than it states"));
    }
    if (width, height) == (image.width, image.height) {
        return Ok(image);
    }
    let rows = image.rgb.chunks(image.width * 3).skip(top).take(height);
    let rgb = Vec::from_iter(rows.map(|row| &row[left * 3..][..width * 3])).concat();
    Ok(Image { width, height, rgb })
}

fn damaged(cause: &str) -> Fault {
    Fault::DamagedImage(cause.into())
}

fn unsupported(part: &str) -> Fault {
    Fault::Unsupported(format!("this form of HEIF ({part})"))
}

#[test]
fn an_item_of_notes_gets_a_type_that_the_parser_passes_over() {
    let file =
        |kind: &[u8]| [b"\0\0\0\x20meta\0\0\0\0\0\0\0\x14infe\x02\0\0\0\0\x07\0\0", kind].concat();
    for (before, after) in [(b"uri ", b"uri_"), (b"hvc1", b"hvc1")] {
        let mut bytes = file(before);
        rename_uri_items(&mut bytes);
        assert_eq!(bytes, file(after));
    }
}
