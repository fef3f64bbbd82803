//! Lists the files that a dataset holds, and their captions.

mod dropped;
mod items;
mod manifest;
mod msrvtt;
mod table;
mod webvid;

use std::path::{Path, PathBuf};

pub use dropped::DroppedRow;
use items::Items;
pub use table::is_json_list;

use crate::random::{Purpose, generator};
use crate::storage::{self, Lookup};
use crate::{Error, Fingerprint, Result};

const MISSING_FILES_NAMED: usize = 3;
const SYNTHETIC_CAPTION: &str = "a man rides a bicycle along a quiet road on a sunny day";

/// Chooses the part of a dataset to read, or the way to sample it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    /// The model learns from this split, which is sampled at random.
    Training,
    /// The model is scored on this split, which is read without randomness.
    Inference,
}

/// Says where a dataset lies, and in which layout.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// This is WebVid, laid out as published.
    WebVid {
        /// This folder holds `videos/{page_dir}/{videoid}.mp4`.
        data_dir: PathBuf,
        /// This folder holds `metadata/results_{cut}_{split}.csv`.
        metadata_dir: PathBuf,
        /// The cut is part of the table's name, such as `2M`.
        cut: String,
    },
    /// This is MSR-VTT, in the layout of Frozen in Time's author or with the widespread CSV lists.
    MsrVtt {
        /// This folder holds `{id}.mp4`, itself or in `videos/all`, `videos` or `MSRVTT_Videos`.
        data_dir: PathBuf,
        /// This folder holds `annotation/` and `high-quality/structured-symlinks/`, or the `MSRVTT_*`
        /// files.
        metadata_dir: PathBuf,
        /// The cut, such as `jsfusion`, chooses the lists of training and test videos.
        cut: String,
    },
    /// A manifest lists the user's own videos or images.
    Manifest {
        /// `manifest`, and the paths in it, are relative to this folder.
        data_dir: PathBuf,
        /// This is a CSV, TSV, JSON Lines or JSON file with `path` and `caption`.
        manifest: PathBuf,
    },
    /// Synthetic data repeats one random clip and one sentence. It serves for timing, not for learning.
    Synthetic,
}

/// A dataset lists at least one item. If it is from a [`Source`], each item has at least one caption.
#[derive(Clone, Debug)]
pub struct Dataset {
    contents: Contents,
    dropped_rows: Vec<DroppedRow>,
}

#[derive(Clone, Debug)]
enum Contents {
    Files { folder: PathBuf, items: Items },
    Uncaptioned(Vec<PathBuf>),
    Synthetic { len: usize },
}

impl Dataset {
    /// Reads the dataset's tables. It opens no video.
    pub fn open(source: &Source, split: Split) -> Result<Self> {
        match source {
            Source::WebVid { data_dir, metadata_dir, cut } => {
                webvid::open(data_dir, metadata_dir, cut, split)
            }
            Source::MsrVtt { data_dir, metadata_dir, cut } => {
                msrvtt::open(data_dir, metadata_dir, cut, split)
            }
            Source::Manifest { data_dir, manifest } => manifest::open(data_dir, manifest),
            Source::Synthetic => {
                let len = if split == Split::Training { 500_000 } else { 1_000 };
                Ok(Self { contents: Contents::Synthetic { len }, dropped_rows: Vec::new() })
            }
        }
    }

    /// Makes a dataset of videos or images without captions. It returns `None` if there are no paths.
    pub fn of_paths(paths: Vec<PathBuf>) -> Option<Self> {
        (!paths.is_empty())
            .then_some(Self { contents: Contents::Uncaptioned(paths), dropped_rows: Vec::new() })
    }

    /// Returns the number of items.
    #[expect(clippy::len_without_is_empty, reason = "a dataset is never empty")]
    pub fn len(&self) -> usize {
        match &self.contents {
            Contents::Files { items, .. } => items.len(),
            Contents::Uncaptioned(paths) => paths.len(),
            Contents::Synthetic { len } => *len,
        }
    }

    /// Returns the rows of its tables that were left out for lack of a path or a caption.
    pub fn dropped_rows(&self) -> &[DroppedRow] {
        &self.dropped_rows
    }

    /// Keeps a random `fraction` of the items, at least one, in their order. From 1 up, it keeps all.
    pub fn subsample(self, fraction: f64, seed: u64) -> Self {
        let count = (self.len() as f64 * fraction).round() as usize;
        self.keep_at_most(count.max(1), seed)
    }

    /// Returns the video or image of `item`, which is below [`len`](Self::len). Synthetic items have
    /// none.
    pub fn path(&self, item: usize) -> Option<PathBuf> {
        match &self.contents {
            Contents::Files { folder, items } => Some(folder.join(items.path(item))),
            Contents::Uncaptioned(paths) => Some(paths[item].clone()),
            Contents::Synthetic { .. } => None,
        }
    }

    /// Returns the captions of `item`, which is below [`len`](Self::len), in the order of their table.
    pub fn captions(&self, item: usize) -> impl ExactSizeIterator<Item = &str> {
        let numbers = match &self.contents {
            Contents::Files { items, .. } => items.caption_numbers(item),
            Contents::Uncaptioned(_) => 0..0,
            Contents::Synthetic { .. } => 0..1,
        };
        numbers.map(|number| match &self.contents {
            Contents::Files { items, .. } => items.caption(number),
            _ => SYNTHETIC_CAPTION,
        })
    }

    /// Hashes its paths and captions, in order. No video is read. Absolute paths lose the folder that they
    /// share, so that the data may move.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::of((self.len() as u64).to_le_bytes());
        if let Contents::Files { items, .. } = &self.contents {
            let paths = || (0..items.len()).map(|item| Path::new(items.path(item)));
            let mut shared =
                paths().next().filter(|first| first.is_absolute()).and_then(Path::parent);
            for path in paths() {
                shared =
                    shared.and_then(|it| it.ancestors().find(|folder| path.starts_with(folder)));
            }
            for (item, path) in paths().enumerate() {
                let path = shared.and_then(|folder| path.strip_prefix(folder).ok()).unwrap_or(path);
                fingerprint.add(path.as_os_str().as_encoded_bytes());
                self.captions(item).for_each(|caption| fingerprint.add(caption));
            }
        }
        fingerprint
    }

    /// Fails unless every item's file exists, so that a strict run stops before it starts.
    pub fn check_files_exist(&self) -> Result<()> {
        let (mut lookup, mut named, mut others) = (Lookup::default(), Vec::new(), 0);
        for path in (0..self.len()).filter_map(|item| self.path(item)) {
            match lookup.is_file(&path)? {
                true => {}
                false if named.len() < MISSING_FILES_NAMED => {
                    named.push(path.display().to_string())
                }
                false => others += 1,
            }
        }
        if named.is_empty() {
            return Ok(());
        }
        Err(Error::new(format!(
            "{} of the dataset's {} files cannot be found: {}{}; check `data_dir`, or set \
             `loading: \"lax\"` to skip them",
            named.len() + others,
            self.len(),
            named.join(", "),
            if others > 0 { format!(" and {others} more") } else { String::new() },
        )))
    }

    fn of_files(folder: PathBuf, items: Items, dropped_rows: Vec<DroppedRow>) -> Self {
        Self { contents: Contents::Files { folder, items }, dropped_rows }
    }

    fn keep_at_most(mut self, count: usize, seed: u64) -> Self {
        if count >= self.len() {
            return self;
        }
        let kept = |len| {
            let mut random = generator(seed, Purpose::Subsample, [0; 3]);
            let mut kept = rand::seq::index::sample(&mut random, len, count).into_vec();
            kept.sort_unstable();
            kept
        };
        match &mut self.contents {
            Contents::Files { items, .. } => *items = items.select(&kept(items.len())),
            Contents::Uncaptioned(paths) => {
                *paths = kept(paths.len()).into_iter().map(|item| paths[item].clone()).collect()
            }
            Contents::Synthetic { len } => *len = count,
        }
        self
    }
}

fn exists(path: &Path) -> Result<bool> {
    storage::exists(path).map_err(|error| Error::in_file(path, error))
}

/// Returns the first of these that passes a test which may fail.
fn first_that<T>(
    candidates: impl IntoIterator<Item = T>,
    mut passes: impl FnMut(&T) -> Result<bool>,
) -> Result<Option<T>> {
    let tested = |it| passes(&it).map(|passed| passed.then_some(it)).transpose();
    candidates.into_iter().find_map(tested).transpose()
}
