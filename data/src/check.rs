//! Looks for damage in a whole file, where loading looks only at the frames that it draws.

use std::path::Path;

use crate::Result;

/// Decodes every frame of a video or image, and tells what is wrong with it, if anything.
///
/// This includes damage that loading would not refuse, because the decoder patches it up. The
/// reason does not repeat the file's name. An error means that the file could not be looked at,
/// as when its bucket is out of reach.
pub fn check_file(path: &Path) -> Result<Option<String>> {
    #[cfg(feature = "video")]
    return Ok(crate::storage::on_disk_or_reason(path)?
        .and_then(|file| crate::video::verify(&file).map_err(|fault| fault.to_string()))
        .err());
    #[cfg(not(feature = "video"))]
    Err(crate::Error::in_file(
        path,
        "this build cannot decode videos; rebuild with the `video` feature",
    ))
}
