//! Looks for damage in a whole file, where loading looks only at the frames that it draws.

use crate::{Location, Result};

/// Decodes every frame of a video or image, and tells what is wrong with it, if anything. Of a
/// segment it decodes the first and the last.
///
/// This includes damage that loading would not refuse, because the decoder patches it up. The
/// reason does not repeat the file's name. An error means that the file could not be looked at,
/// as when its bucket is out of reach.
pub fn check_file(location: impl Into<Location>) -> Result<Option<String>> {
    let location = location.into();
    #[cfg(feature = "video")]
    return Ok(location.read(|blob| crate::video::verify(blob, location.segment))?.err());
    #[cfg(not(feature = "video"))]
    Err(crate::Error::in_file(
        &location.file,
        "this build cannot decode videos; rebuild with the `video` feature",
    ))
}
