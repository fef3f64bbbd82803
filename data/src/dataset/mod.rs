//! Lists the files that a dataset holds, and their captions.

mod captions;
mod coco;
mod columns;
mod conceptual_captions;
mod dropped;
mod fingerprint;
mod folder;
mod items;
mod manifest;
mod msrvtt;
mod presence;
mod selection;
mod shards;
mod source;
mod table;
mod times;
mod webvid;

use std::path::{Path, PathBuf};

pub use coco::is_coco;
pub use columns::Columns;
pub use dropped::DroppedRow;
use items::Items;
use presence::{exists, first_that};
use shards::Shards;
pub use source::{Source, Split};
pub use table::is_json_list;

use crate::media::is_image;
use crate::{Location, Result};

const SYNTHETIC_CAPTION: &str = "a man rides a bicycle along a quiet road on a sunny day";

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
        match &self.contents {
            Contents::Files { items, .. } => {
                (0..items.len()).all(|item| is_image(items.path(item).as_ref()))
            }
            Contents::Shards(shards) => shards.have_only_images(),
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

    fn new(contents: Contents, dropped_rows: Vec<DroppedRow>) -> Self {
        Self { contents, dropped_rows, unused_times: None }
    }

    fn of_files(folder: PathBuf, items: Items, dropped_rows: Vec<DroppedRow>) -> Self {
        Self::new(Contents::Files { folder, items }, dropped_rows)
    }
}
