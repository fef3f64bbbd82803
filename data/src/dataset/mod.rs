//! Lists the files that a dataset holds, and their captions.

mod captions;
mod coco;
mod columns;
mod conceptual_captions;
mod dropped;
mod folder;
mod items;
mod manifest;
mod msrvtt;
mod shards;
mod table;
mod times;
mod webvid;

use std::path::{Path, PathBuf};

pub use coco::is_coco;
pub use columns::Columns;
pub use dropped::DroppedRow;
use folder::Captions;
use items::Items;
use shards::Shards;
pub use table::is_json_list;

use crate::random::{Purpose, generator};
use crate::storage::{self, Lookup};
use crate::{Error, Fingerprint, Location, Result, media};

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
    /// These are WebDataset's tar files, which are read in place.
    WebDataset {
        /// This folder holds the shards.
        data_dir: PathBuf,
        /// It names them, as in `{00000..00099}.tar`. With `None`, all `.tar` files in and under the
        /// folder are taken.
        shards: Option<String>,
        /// Each shard's index is kept in this folder. With `None`, it is made anew and held in memory.
        cache: Option<PathBuf>,
    },
    /// Each video or image in and under this folder has a `.txt` or `.json` file beside it.
    Folder(PathBuf),
    /// Each video or image under this folder has the name of its own folder as its caption.
    ClassFolders(PathBuf),
    /// The images in and under this folder all have the same stand-in for a caption.
    ImageDirectory(PathBuf),
    /// This is the same for videos.
    VideoDirectory(PathBuf),
    /// This is COCO's caption JSON.
    Coco {
        /// The images are in this folder, or in one in it such as `val2017` or `images`.
        data_dir: PathBuf,
        /// This file is relative to `data_dir`.
        annotations: PathBuf,
    },
    /// This is Conceptual Captions 3M, in the layout of Frozen in Time's author.
    ConceptualCaptions {
        /// This folder holds `training/` and `validation/`.
        data_dir: PathBuf,
        /// This folder holds the two tables.
        metadata_dir: PathBuf,
    },
    /// Synthetic data repeats one random clip and one sentence. It serves for timing, not for learning.
    Synthetic,
}

/// An item is one video or image, with its captions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    /// Synthetic items have none.
    pub location: Option<Location>,
    /// They are in the order of their table.
    pub captions: Vec<String>,
}

/// A dataset lists at least one item. If it is from a [`Source`], each item has at least one caption.
#[derive(Clone, Debug)]
pub struct Dataset {
    contents: Contents,
    dropped_rows: Vec<DroppedRow>,
    unused_times: Option<PathBuf>,
}

#[derive(Clone, Debug)]
enum Contents {
    Files { folder: PathBuf, items: Items },
    Shards(Shards),
    Uncaptioned(Vec<Location>),
    Synthetic { len: usize },
}

impl Dataset {
    /// Reads the dataset's tables, whose columns have their usual names. It opens no video.
    pub fn open(source: &Source, split: Split) -> Result<Self> {
        Self::open_with(source, split, &Columns::default())
    }

    /// Works as [`Self::open`] does, with these columns.
    pub fn open_with(source: &Source, split: Split, columns: &Columns) -> Result<Self> {
        match source {
            Source::WebVid { data_dir, metadata_dir, cut } => {
                webvid::open(data_dir, metadata_dir, cut, split)
            }
            Source::MsrVtt { data_dir, metadata_dir, cut } => {
                msrvtt::open(data_dir, metadata_dir, cut, split)
            }
            Source::Manifest { data_dir, manifest } => manifest::open(data_dir, manifest, columns),
            Source::WebDataset { data_dir, shards, cache } => {
                let (shards, dropped) =
                    Shards::open(data_dir, shards.as_deref(), cache.as_deref(), columns)?;
                Self::new(Contents::Shards(shards), dropped).or_refusal(data_dir)
            }
            Source::Folder(folder) => folder::open(folder, Captions::Beside(columns)),
            Source::ClassFolders(folder) => folder::open(folder, Captions::Classes),
            Source::ImageDirectory(folder) => {
                folder::open(folder, Captions::None { videos: false })
            }
            Source::VideoDirectory(folder) => folder::open(folder, Captions::None { videos: true }),
            Source::Coco { data_dir, annotations } => coco::open(data_dir, annotations),
            Source::ConceptualCaptions { data_dir, metadata_dir } => {
                conceptual_captions::open(data_dir, metadata_dir, split)
            }
            Source::Synthetic => {
                let len = if split == Split::Training { 500_000 } else { 1_000 };
                Ok(Self::new(Contents::Synthetic { len }, Vec::new()))
            }
        }
    }

    /// Makes a dataset of videos or images without captions. It returns `None` if there are none.
    pub fn of_paths(paths: Vec<impl Into<Location>>) -> Option<Self> {
        let locations = Vec::from_iter(paths.into_iter().map(Into::into));
        (!locations.is_empty()).then(|| Self::new(Contents::Uncaptioned(locations), Vec::new()))
    }

    /// Returns the number of items.
    #[expect(clippy::len_without_is_empty, reason = "a dataset is never empty")]
    pub fn len(&self) -> usize {
        match &self.contents {
            Contents::Files { items, .. } => items.len(),
            Contents::Shards(shards) => shards.len(),
            Contents::Uncaptioned(locations) => locations.len(),
            Contents::Synthetic { len } => *len,
        }
    }

    /// Returns the item of this number, which is below [`len`](Self::len). Only one of a shard can fail,
    /// since it is looked up in that shard's index.
    pub fn item(&self, item: usize) -> Result<Item> {
        Ok(match &self.contents {
            Contents::Files { folder, items } => {
                let (file, segment) = (folder.join(items.path(item)), items.segment(item));
                let captions = items.captions(item).map(str::to_owned).collect();
                Item { location: Some(Location { file, member: None, segment }), captions }
            }
            Contents::Shards(shards) => shards.item(item)?,
            Contents::Uncaptioned(all) => {
                Item { location: Some(all[item].clone()), captions: Vec::new() }
            }
            Contents::Synthetic { .. } => {
                Item { location: None, captions: vec![SYNTHETIC_CAPTION.to_owned()] }
            }
        })
    }

    /// Yields all items, in order.
    pub fn items(&self) -> impl ExactSizeIterator<Item = Result<Item>> {
        (0..self.len()).map(|item| self.item(item))
    }

    /// Returns the most captions that an item has. For shards, items that were left out count too.
    pub fn most_captions(&self) -> usize {
        match &self.contents {
            Contents::Files { items, .. } => {
                (0..items.len()).map(|item| items.captions(item).len()).max().unwrap_or(0)
            }
            Contents::Shards(shards) => shards.most_captions(),
            Contents::Uncaptioned(_) => 0,
            Contents::Synthetic { .. } => 1,
        }
    }

    /// Tells whether every file's name is that of a picture.
    pub fn has_only_images(&self) -> bool {
        let is_image = |path: &Path| media::is_media(path) && !media::is_video(path);
        match &self.contents {
            Contents::Files { items, .. } => {
                (0..items.len()).all(|item| is_image(items.path(item).as_ref()))
            }
            Contents::Shards(shards) => !shards.have_videos(),
            Contents::Uncaptioned(all) => all.iter().all(|location| is_image(&location.path())),
            Contents::Synthetic { .. } => false,
        }
    }

    /// Returns the rows, files and samples that were left out, as for lack of a path or a caption.
    pub fn dropped_rows(&self) -> &[DroppedRow] {
        &self.dropped_rows
    }

    /// Returns its table if that has `start` and `end`, and [`Columns::segments`] is not set.
    pub fn unused_times(&self) -> Option<&Path> {
        self.unused_times.as_deref()
    }

    /// Keeps a random `fraction` of the items, at least one, in their order. From 1 up, it keeps all.
    pub fn subsample(self, fraction: f64, seed: u64) -> Self {
        let count = (self.len() as f64 * fraction).round() as usize;
        self.keep_at_most(count.max(1), seed)
    }

    /// Sets `count` items aside, always the same ones. Inference gets those, and training the others.
    pub fn hold_out(self, count: usize, split: Split) -> Result<Self> {
        let len = self.len();
        if !(1..len).contains(&count) {
            return Err(Error::new(format!(
                "`hold_out` is {count}, and the dataset has only {len} items"
            )));
        }
        let held_out = drawn(len, count, 0);
        Ok(self.select(match split {
            Split::Training => {
                (0..len).filter(|item| held_out.binary_search(item).is_err()).collect()
            }
            Split::Inference => held_out,
        }))
    }

    /// Hashes its paths and captions, in order. No video is read. Absolute paths lose the folder that they
    /// share, so that the data may move.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut fingerprint = Fingerprint::of((self.len() as u64).to_le_bytes());
        if let Contents::Shards(shards) = &self.contents {
            shards.add_to(&mut fingerprint);
        }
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
                items.captions(item).for_each(|caption| fingerprint.add(caption));
                if let Some(segment) = items.segment(item) {
                    let times = [Some(segment.start), segment.end].into_iter().flatten();
                    times.for_each(|time| fingerprint.add(time.as_micros().to_le_bytes()));
                }
            }
        }
        fingerprint
    }

    /// Fails if a sample or a shard was left out, or if an item's file does not exist, so that a strict
    /// run stops before it starts.
    pub fn check_files_exist(&self) -> Result<()> {
        let mut faults = self.dropped_rows.iter().filter(|row| row.is_fault);
        if let Some(first) = faults.next() {
            let more = match faults.count() {
                0 => String::new(),
                more => format!(" and the {more} more that `baton check` lists"),
            };
            return Err(Error::new(format!(
                "{first}; mend that{more}, or set `loading: \"lax\"` to go on without"
            )));
        }
        let Contents::Files { folder, items } = &self.contents else { return Ok(()) };
        let (mut lookup, mut named, mut others) = (Lookup::default(), Vec::new(), 0);
        for path in (0..items.len()).map(|item| folder.join(items.path(item))) {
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

    fn new(contents: Contents, dropped_rows: Vec<DroppedRow>) -> Self {
        Self { contents, dropped_rows, unused_times: None }
    }

    fn of_files(folder: PathBuf, items: Items, dropped_rows: Vec<DroppedRow>) -> Self {
        Self::new(Contents::Files { folder, items }, dropped_rows)
    }

    /// Refuses a dataset that was read from `place` and has no item.
    fn or_refusal(self, place: &Path) -> Result<Self> {
        match (self.len(), self.dropped_rows.first()) {
            (1.., _) => Ok(self),
            (0, None) => Err(Error::in_file(place, "it has no video or image; check `data_dir`")),
            (0, Some(first)) => Err(Error::in_file(
                place,
                format!("nothing in it can be used. The first fault is in {first}"),
            )),
        }
    }

    fn keep_at_most(self, count: usize, seed: u64) -> Self {
        let len = self.len();
        if count >= len { self } else { self.select(drawn(len, count, seed)) }
    }

    fn select(mut self, kept: Vec<usize>) -> Self {
        match &mut self.contents {
            Contents::Files { items, .. } => *items = items.select(&kept),
            Contents::Shards(shards) => shards.select(kept),
            Contents::Uncaptioned(all) => {
                *all = kept.iter().map(|&item| all[item].clone()).collect()
            }
            Contents::Synthetic { len } => *len = kept.len(),
        }
        self
    }
}

/// Returns `count` rising numbers below `len`.
fn drawn(len: usize, count: usize, seed: u64) -> Vec<usize> {
    let mut random = generator(seed, Purpose::Subsample, [0; 3]);
    let mut drawn = rand::seq::index::sample(&mut random, len, count).into_vec();
    drawn.sort_unstable();
    drawn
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
