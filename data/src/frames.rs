//! Reads and writes frames of a fixed size. A frame is `[height, width, 3]`, with values from -0.5 to 0.5.

use std::path::Path;

use crate::image::Image;
pub use crate::image::Size;
use crate::{Error, Location, Result};

/// Holds what was decoded from a file, or says what is wrong with the file.
pub type Decoded<T> = std::result::Result<T, String>;

/// Crops the largest central part of an image that has the aspect ratio of `size`, and scales it to
/// that. Each pixel is the mean of the area that it covers.
pub fn fitted(image: &Image, size: Size) -> Vec<f32> {
    let scale =
        f64::min(image.width as f64 / size.width as f64, image.height as f64 / size.height as f64);
    let taps = |from: usize, to: usize| -> Vec<Vec<(usize, f32)>> {
        let margin = (from as f64 - scale * to as f64) / 2.0;
        let covered = |place: usize| {
            let (start, end) = (margin + scale * place as f64, margin + scale * (place + 1) as f64);
            let share = move |source: f64| (end.min(source + 1.0) - start.max(source)) / scale;
            let sources = start as usize..(end.ceil() as usize).min(from);
            sources.map(|source| (source, share(source as f64) as f32)).collect()
        };
        (0..to).map(covered).collect()
    };
    let columns = taps(image.width, size.width);
    let (mut frame, mut blended) = (Vec::with_capacity(size.values()), vec![0.0; image.width * 3]);
    for row in taps(image.height, size.height) {
        blended.fill(0.0);
        for (source, share) in row {
            let bytes = &image.rgb[source * image.width * 3..];
            blended.iter_mut().zip(bytes).for_each(|(sum, &byte)| *sum += share * f32::from(byte));
        }
        for column in &columns {
            frame.extend((0..3).map(|channel| {
                let terms =
                    column.iter().map(|&(source, share)| share * blended[source * 3 + channel]);
                terms.sum::<f32>() / 255.0 - 0.5
            }));
        }
    }
    frame
}

/// Fails in a build that can neither read nor write images and videos.
pub fn check_media_support() -> Result<()> {
    match cfg!(feature = "video") {
        true => Ok(()),
        false => Err(unsupported()),
    }
}

fn unsupported() -> Error {
    Error::new(
        "this build cannot read or write images and videos; rebuild with the `video` feature",
    )
}

/// Writes frames, which follow one another in `values`, as a video of 8 frames a second.
pub fn write_mp4(path: &Path, values: &[f32], size: Size) -> Result<()> {
    let images: Vec<_> =
        values.chunks_exact(size.values()).map(|frame| image(frame, size)).collect();
    media::write_mp4(path, &images)
}

/// Writes one frame as a PNG file.
pub fn write_png(path: &Path, frame: &[f32], size: Size) -> Result<()> {
    let written = crate::storage::write(path, &png(path, frame, size)?);
    written.map_err(|cause| Error::in_file(path, format!("cannot write: {cause}")))
}

/// Encodes a frame as the contents of a PNG file. `path` only serves error messages.
pub fn png(path: &Path, frame: &[f32], size: Size) -> Result<Vec<u8>> {
    media::png(path, &image(frame, size))
}

/// Converts a frame to bytes, and clamps values that are out of range.
fn image(frame: &[f32], Size { width, height }: Size) -> Image {
    let rgb = frame.iter().map(|value| ((value + 0.5) * 255.0).round() as u8).collect();
    Image { width, height, rgb }
}

pub use media::{description, read, seconds};

#[cfg(feature = "video")]
mod media {
    use std::sync::atomic::AtomicBool;

    use super::{Decoded, Error, Image, Location, Path, Result, Size, fitted};
    use crate::{storage, video};

    /// Reads the frames that `choose` picks, given the file's number of frames, and concatenates them.
    pub fn read(
        location: impl Into<Location>,
        size: Size,
        choose: &dyn Fn(usize) -> Vec<usize>,
    ) -> Result<Decoded<Vec<f32>>> {
        let (keep, stop) = (|image: Image| fitted(&image, size), AtomicBool::new(false));
        let location = location.into();
        let frames = location
            .read(|file| video::read_frames(file, location.segment, choose, &keep, &stop))?;
        Ok(frames.map(|frames| frames.concat()))
    }

    /// Returns the container's `description` tag.
    pub fn description(path: &Path) -> Result<Decoded<Option<String>>> {
        Location::from(path).read(video::description)
    }

    /// Returns the length of a video, or `None` for a picture.
    pub fn seconds(path: &Path) -> Result<Decoded<Option<f64>>> {
        Location::from(path).read(video::seconds)
    }

    pub fn write_mp4(path: &Path, images: &[Image]) -> Result<()> {
        // The muxer goes back in its file, which no store allows.
        let write = || -> std::result::Result<(), video::Fault> {
            let draft = storage::OnDisk::temporary()?;
            video::write_mp4(&draft, images)?;
            Ok(storage::write(path, &std::fs::read(&*draft)?)?)
        };
        write().map_err(|cause| Error::in_file(path, format!("cannot write: {cause}")))
    }

    pub fn png(path: &Path, image: &Image) -> Result<Vec<u8>> {
        video::png(image).map_err(|cause| Error::in_file(path, cause))
    }
}

#[cfg(not(feature = "video"))]
mod media {
    use super::{Decoded, Image, Location, Path, Result, Size, unsupported};

    /// Fails, since this build has no FFmpeg.
    pub fn read(
        _: impl Into<Location>,
        _: Size,
        _: &dyn Fn(usize) -> Vec<usize>,
    ) -> Result<Decoded<Vec<f32>>> {
        Err(unsupported())
    }

    /// Fails in the same way.
    pub fn description(_: &Path) -> Result<Decoded<Option<String>>> {
        Err(unsupported())
    }

    /// Fails in the same way.
    pub fn seconds(_: &Path) -> Result<Decoded<Option<f64>>> {
        Err(unsupported())
    }

    pub fn write_mp4(_: &Path, _: &[Image]) -> Result<()> {
        Err(unsupported())
    }

    pub fn png(_: &Path, _: &Image) -> Result<Vec<u8>> {
        Err(unsupported())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fitted_grey(rows: &[&[u8]], width: usize, height: usize) -> Vec<u8> {
        let rgb = rows.concat().into_iter().flat_map(|grey| [grey; 3]).collect();
        let (source, size) =
            (Image { width: rows[0].len(), height: rows.len(), rgb }, Size { width, height });
        image(&fitted(&source, size), size).rgb.into_iter().step_by(3).collect()
    }

    #[test]
    fn a_frame_is_the_centre_of_its_image_averaged_by_area() {
        let wide: [&[u8]; 2] = [&[0, 10, 20, 255], &[40, 50, 60, 70]];
        assert_eq!(fitted_grey(&wide, 4, 2), wide.concat());
        assert_eq!(fitted_grey(&wide, 2, 2), [10, 20, 50, 60]);
        assert_eq!(fitted_grey(&wide, 2, 1), [25, 101]);
        assert_eq!(fitted_grey(&[&[0, 90, 180]], 6, 2)[..6], [0, 0, 90, 90, 180, 180]);
        assert_eq!(fitted_grey(&[&[0, 90, 180]; 3].map(|row| &row[..]), 2, 2), [30, 150, 30, 150]);
    }

    #[cfg(feature = "video")]
    #[test]
    fn written_frames_read_back() {
        let (folder, size) = (tempfile::tempdir().unwrap(), Size { width: 18, height: 6 });
        let ramp =
            |index: usize| (index % 54) as f32 / 255.0 + (index / size.values()) as f32 * 0.4 - 0.5;
        let values: Vec<_> = (0..2 * size.values()).map(ramp).collect();
        let [png, mp4] = ["a.png", "a.mp4"].map(|name| folder.path().join(name));
        write_png(&png, &values[..size.values()], size).unwrap();
        write_mp4(&mp4, &values, size).unwrap();
        for (path, frames, margin) in [(png, 1, 1e-6), (mp4, 2, 0.03)] {
            let back = read(&path, size, &|count| (0..count).collect()).unwrap().unwrap();
            assert_eq!(back.len(), frames * size.values());
            assert!(back.iter().zip(&values).all(|(a, b)| (a - b).abs() < margin), "{path:?}");
        }
    }
}
