//! Looks at a file's framing, and refuses what no reader need look at.

use super::form::Form;
use super::framing::Framing;
use super::picture::Orientation;
use super::{Fault, Result, exif};
use crate::storage::Blob;

/// A file up to this size can be read into memory in one piece. FFmpeg counts its bytes in an `int`.
const WHOLE_BYTES: u64 = 1 << 30;

/// A source is an open file that is as long as it states.
#[derive(Clone)]
pub(super) struct Source {
    /// The file is positioned at its start.
    pub file: Blob,
    pub form: Form,
    /// This comes from the EXIF block of a PNG or WebP file.
    pub orientation: Orientation,
    /// It is set for an MP4 file whose header does not list all of its packets.
    pub is_fragmented: bool,
}

impl Source {
    pub fn open(file: &Blob) -> Result<Self> {
        if file.len() == 0 {
            return Err(Fault::Empty);
        }
        let Framing { form, is_cut_short, is_fragmented, exif } = Framing::of(file.clone())?;
        if let Form::Unsupported(name) = form {
            return Err(Fault::Unsupported(name.into()));
        }
        if is_cut_short {
            return Err(Fault::Truncated);
        }
        let orientation = exif.as_deref().and_then(exif::orientation).unwrap_or_default();
        Ok(Self { file: file.clone(), form, orientation, is_fragmented })
    }

    pub fn into_bytes(self) -> Result<Vec<u8>> {
        if self.file.len() > WHOLE_BYTES {
            return Err(Fault::Unsupported("an image of over 1 GiB".into()));
        }
        Ok(self.file.bytes_at(0, self.file.len() as usize)?)
    }
}
