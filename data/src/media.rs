//! Gives commands what they need from FFmpeg besides loading a dataset.

use std::path::Path;

use crate::frames::{self, Size};
use crate::{Location, Result};

/// Lists the endings of the videos and images that can be decoded, in lower case, without their dot
/// and separated by spaces. Those of videos come first.
pub const ENDINGS: &str = "mp4 m4v mov qt 3gp 3gpp 3g2 f4v mkv webm avi divx mpg mpeg mpe \
    m1v m2v vob mod tod ts mts m2t m2ts wmv asf flv ogv ogm mxf dv dif nut ivf y4m h264 264 h265 \
    265 hevc mjpeg mjpg gif apng jpg jpeg jpe jfif jif mpo png webp heic heif hif heics heifs avif \
    avifs bmp tif tiff ppm pgm pbm pnm";

/// Lists the endings of media that reading refuses with a message that names their format and the fix.
const REFUSED_ENDINGS: &str = "jxl jp2 j2k psd exr rm rmvb dng cr2 cr3 nef arw raf orf rw2";

/// Tells whether a file's name is that of a video or an image, even of one that reading refuses.
pub fn is_media(path: &Path) -> bool {
    let mut known = ENDINGS.split(' ').chain(REFUSED_ENDINGS.split(' '));
    path.extension().is_some_and(|end| known.any(|known| end.eq_ignore_ascii_case(known)))
}

/// Tells whether a file's name is that of a video, and not of a format that is mostly for pictures.
pub(crate) fn is_video(path: &Path) -> bool {
    let mut videos = ENDINGS.split(' ').take_while(|&ending| ending != "jpg");
    path.extension().is_some_and(|end| videos.any(|known| end.eq_ignore_ascii_case(known)))
}

/// Tells whether a file's name is that of a picture. One with an unknown ending may be a video.
pub fn is_image(path: &Path) -> bool {
    is_media(path) && !is_video(path)
}

/// Returns the centre of a video's middle frame, or of an image, as the contents of a PNG file.
pub fn thumbnail(location: &Location, width: usize, height: usize) -> Result<Vec<u8>> {
    let (size, path) = (Size { width, height }, &location.path());
    let frame = frames::read(location.clone(), size, &|count| vec![count / 2])?;
    frames::png(path, &frame.map_err(|reason| crate::Error::in_file(path, reason))?, size)
}

/// Describes the FFmpeg that this program has loaded.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Ffmpeg {
    /// This is the version of libavcodec, such as `59.37.100`.
    pub version: String,
    /// Each entry names a common codec, and tells whether it can be decoded.
    pub decoders: Vec<(&'static str, bool)>,
}

/// Describes the loaded FFmpeg. It returns `None` in a build without the `video` feature.
pub fn ffmpeg() -> Option<Ffmpeg> {
    #[cfg(feature = "video")]
    return Some(crate::video::library()).map(|(version, decoders)| Ffmpeg { version, decoders });
    #[cfg(not(feature = "video"))]
    None
}
