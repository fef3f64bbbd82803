//! Looks for damage in a whole file, where loading looks only at the frames that it draws.

use std::path::Path;

use crate::Result;

/// Decodes every frame of a video or image, and tells what is wrong with it, if anything.
///
/// This includes damage that loading would not refuse, because the decoder patches it up. The
/// reason does not repeat the file's name. Only a build without the `video` feature gives an error.
pub fn check_file(path: &Path) -> Result<Option<String>> {
    #[cfg(feature = "video")]
    return Ok(crate::video::verify(path).err().map(|fault| fault.to_string()));
    #[cfg(not(feature = "video"))]
    Err(crate::Error::in_file(
        path,
        "this build cannot decode videos; rebuild with the `video` feature",
    ))
}
