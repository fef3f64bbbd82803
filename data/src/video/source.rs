//! Opens a local file, and refuses what no reader need look at.

use std::fs::File;
use std::io::{ErrorKind, Read, Seek};
use std::path::Path;

use super::form::Form;
use super::framing::Framing;
use super::picture::Orientation;
use super::{Fault, Result, exif};

/// A file up to this size can be read into memory in one piece. FFmpeg counts its bytes in an `int`.
const WHOLE_BYTES: u64 = 1 << 30;

/// A source is an open file that is as long as it states.
pub(super) struct Source {
    /// The file is positioned at its start.
    pub file: File,
    pub form: Form,
    /// This comes from the EXIF block of a PNG or WebP file.
    pub orientation: Orientation,
    /// It is set for an MP4 file whose header does not list all of its packets.
    pub is_fragmented: bool,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        let mut file = open_regular(path)?;
        let Framing { form, is_cut_short, is_fragmented, exif } = Framing::of(&file)?;
        if let Form::Unsupported(name) = form {
            return Err(Fault::Unsupported(name.into()));
        }
        if is_cut_short {
            return Err(Fault::Truncated);
        }
        file.rewind()?;
        let orientation = exif.as_deref().and_then(exif::orientation).unwrap_or_default();
        Ok(Self { file, form, orientation, is_fragmented })
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        if self.file.metadata()?.len() > WHOLE_BYTES {
            return Err(Fault::Unsupported("an image of over 1 GiB".into()));
        }
        let mut bytes = Vec::new();
        self.file.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

/// Opens a regular file. It checks the kind first, because opening a named pipe waits for a writer.
fn open_regular(path: &Path) -> Result<File> {
    match path.metadata() {
        Err(_) if path.to_string_lossy().contains("://") => Err(Fault::Url),
        Err(error) if error.kind() == ErrorKind::NotFound => Err(Fault::Missing),
        Err(error) => Err(error.into()),
        Ok(file) if !file.is_file() => Err(Fault::NotAFile),
        Ok(file) if file.len() == 0 => Err(Fault::Empty),
        Ok(_) => Ok(File::open(path)?),
    }
}
