//! Names the columns of a table, and the keys and endings of a sample, that a dataset uses.

/// Of the names that a table has, the earliest here wins. `filename` and `filepath` count as spellings.
const PATHS: [&str; 8] =
    ["path", "file_name", "file_path", "video_path", "image_path", "video", "image", "file"];
const CAPTIONS: [&str; 6] = ["caption", "text", "sentence", "prompt", "title", "description"];
const STARTS: [&str; 4] = ["start", "start_time", "start_seconds", "start_sec"];
const ENDS: [&str; 4] = ["end", "end_time", "end_seconds", "end_sec"];

/// A name that is `None` stands for the usual ones.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Columns {
    /// This is the column of the file's path. In a shard it is the ending of the video or image.
    pub path: Option<String>,
    /// This is the column of the caption. In a shard or a folder it is a key of the sample's JSON, or
    /// the ending of its text.
    pub caption: Option<String>,
    /// A segment begins at this column's time.
    pub start: Option<String>,
    /// It ends at this one's.
    pub end: Option<String>,
    /// It says whether a table's times cut each row's segment from its file.
    pub segments: Option<bool>,
}

impl Columns {
    /// Lists the names of the path, the caption, the start and the end.
    pub(super) fn names(&self) -> [Vec<&str>; 4] {
        let Self { path, caption, start, end, .. } = self;
        [(path, &PATHS[..]), (caption, &CAPTIONS), (start, &STARTS), (end, &ENDS)].map(
            |(given, usual)| given.as_deref().map_or_else(|| usual.to_vec(), |name| vec![name]),
        )
    }
}
