//! Names the layouts of datasets, and opens each with its reader.

use std::path::PathBuf;

use super::folder::{self, Captions};
use super::shards::Shards;
use super::{Columns, Contents, Dataset, coco, conceptual_captions, manifest, msrvtt, webvid};
use crate::Result;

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
}
