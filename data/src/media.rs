//! What commands ask of FFmpeg besides loading a dataset.

use std::path::Path;

use crate::Result;
use crate::generative::frames::{self, Size};

/// Separated by spaces.
pub(crate) const ENDINGS: &str = "mp4 m4v mov mkv webm avi mpg mpeg ts mts m2ts wmv flv ogv 3gp gif jpg jpeg png webp bmp tif tiff ppm pgm";

/// The endings of videos and images, in lower case and without their dot.
pub fn endings() -> impl Iterator<Item = &'static str> {
    ENDINGS.split(' ')
}

/// Whether a file's name is that of a video or an image.
pub fn is_media(path: &Path) -> bool {
    path.extension().is_some_and(|end| endings().any(|known| end.eq_ignore_ascii_case(known)))
}

/// The centre of a video's middle frame, or of an image, as the contents of a PNG file.
pub fn thumbnail(path: &Path, width: usize, height: usize) -> Result<Vec<u8>> {
    let size = Size { width, height };
    let frame = frames::read(path, size, &|count| vec![count / 2])?;
    frames::png(path, &frame.map_err(|reason| crate::Error::in_file(path, reason))?, size)
}

/// The FFmpeg that this program has loaded.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Ffmpeg {
    /// That of libavcodec, such as `59.37.100`.
    pub version: String,
    /// The common codecs, each with whether it can be decoded.
    pub decoders: Vec<(&'static str, bool)>,
}

/// `None` in a build without the `video` feature.
pub fn ffmpeg() -> Option<Ffmpeg> {
    #[cfg(feature = "video")]
    return Some(crate::video::library());
    #[cfg(not(feature = "video"))]
    None
}
