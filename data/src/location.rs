//! Says where an item's frames are: a file, a member of a shard, or a segment of a video.

use std::fmt;
use std::io::ErrorKind;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::storage::{self, Blob};
use crate::{Error, Result};

/// A location is a video or an image, or a part of one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Location {
    /// This is the video or image itself, or the shard that holds it.
    pub file: PathBuf,
    /// It is set for a member of a shard.
    pub member: Option<Member>,
    /// It is set for a stretch of a video.
    pub segment: Option<Segment>,
}

/// A member is a file inside a tar file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub(crate) name: String,
    pub(crate) bytes: Range<u64>,
}

/// A segment has the frames from `start` up to, but not at, `end`. Both count from the first frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Segment {
    /// The segment begins here.
    pub start: Duration,
    /// With `None` it goes on to the video's end.
    pub end: Option<Duration>,
}

impl Location {
    /// Returns the path that messages and lists show. That of a member goes on from its shard's.
    pub fn path(&self) -> PathBuf {
        match &self.member {
            Some(member) => self.file.join(member.name.trim_start_matches('/')),
            None => self.file.clone(),
        }
    }

    /// Opens the bytes for `read`. The inner error is the file's own fault, which a loader may skip. A
    /// fault of a bucket must end the run, since skipping would change the result.
    #[cfg_attr(not(feature = "video"), expect(dead_code))]
    pub(crate) fn read<T, Fault: fmt::Display>(
        &self,
        read: impl FnOnce(&Blob) -> std::result::Result<T, Fault>,
    ) -> Result<std::result::Result<T, String>> {
        let bytes = self.member.as_ref().map(|member| member.bytes.clone());
        let ahead =
            if self.segment.is_some() { storage::FIRST_WINDOW } else { storage::PART_BYTES };
        let blob = match Blob::open(&self.file, bytes, ahead) {
            Ok(blob) => blob,
            Err(error) if !storage::is_remote(&self.file) => {
                return Ok(Err(match error.kind() {
                    _ if self.file.to_string_lossy().contains("://") => {
                        "no such file; a path is never fetched as a URL, so download it first"
                            .into()
                    }
                    ErrorKind::NotFound => "no such file".into(),
                    _ => error.to_string(),
                }));
            }
            Err(error) => {
                use ErrorKind::{InvalidFilename, NotFound, UnexpectedEof};
                return match error.kind() {
                    NotFound | InvalidFilename | UnexpectedEof => Ok(Err(error.to_string())),
                    _ => Err(Error::in_file(&self.file, error)),
                };
            }
        };
        let result = read(&blob).map_err(|fault| fault.to_string());
        blob.outage().map_or(Ok(result), |outage| Err(Error::in_file(&self.file, outage)))
    }
}

impl<P: AsRef<Path>> From<P> for Location {
    fn from(file: P) -> Self {
        Self { file: file.as_ref().to_owned(), member: None, segment: None }
    }
}

impl Segment {
    /// Returns the start and the end in seconds.
    pub fn seconds(self) -> [Option<f64>; 2] {
        // Dividing gives the nearest number to the time as it was written, which adding does not.
        [Some(self.start), self.end].map(|time| Some(time?.as_micros() as f64 / 1e6))
    }
}

impl fmt::Display for Segment {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let [start, end] = self.seconds();
        write!(formatter, "from {} s", start.unwrap_or_default())?;
        end.map_or(Ok(()), |end| write!(formatter, " to {end} s"))
    }
}
