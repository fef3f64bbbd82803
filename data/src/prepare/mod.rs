//! Writes a dataset again as WebDataset shards whose samples load quickly.
//!
//! A video becomes an MP4 file of a few small JPEG frames, each of which decodes by itself, and an
//! image a small JPEG file. Beside it, `.txt` has the first caption, and `.json` all of them and where
//! the sample came from.

mod sample;

use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use sample::Sample;
use serde::{Deserialize, Serialize};

use crate::{Dataset, Error, Loading, Prefetcher, Result, Skipped, storage};

/// A small set is cut into about this many shards, since a stop loses the one that is being written.
const WANTED_SHARDS: usize = 32;
const SHARD_ITEMS: [usize; 2] = [16, 1000];

/// Says what is kept of each video or image.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Options {
    /// A frame's short side is scaled down to this many pixels, and never up.
    pub short_side: usize,
    /// A video keeps this many frames for each of its seconds, evenly spaced.
    pub fps: f64,
    /// A short video keeps this many, if it has them.
    pub least_frames: usize,
    /// A long video keeps no more than this many.
    pub most_frames: usize,
    /// This is JPEG's quantiser on FFmpeg's scale, from 1 (finest) to 31.
    pub quantiser: u8,
}

/// Counts what went into some shards. Each pair has the figure before and after.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Totals {
    /// This many items were written.
    pub items: usize,
    /// This many of them are videos.
    pub videos: usize,
    /// The videos last this long.
    pub seconds: f64,
    /// They have this many frames.
    pub frames: [u64; 2],
    /// This adds up the pixels in one frame of each item.
    pub pixels: [u64; 2],
    /// These are the bytes of the files, without those of which segments were taken, and of the shards.
    pub bytes: [u64; 2],
    /// Lax loading has left out these files, each for its reason.
    pub skipped: Vec<(String, String)>,
}

impl Totals {
    /// Adds the figures of other shards.
    pub fn add(&mut self, other: Self) {
        (self.items, self.videos) = (self.items + other.items, self.videos + other.videos);
        self.seconds += other.seconds;
        let sums = [&mut self.frames, &mut self.pixels, &mut self.bytes];
        for (sum, more) in sums.into_iter().zip([other.frames, other.pixels, other.bytes]) {
            *sum = [sum[0] + more[0], sum[1] + more[1]];
        }
        self.skipped.extend(other.skipped);
    }
}

/// Holds what is noted beside a shard.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct Figures {
    #[serde(flatten)]
    totals: Totals,
    /// Each of the skipped files has its item's number here, since items may share a file.
    skipped_items: Vec<usize>,
}

impl Figures {
    fn skip(&mut self, item: usize, Skipped { path, reason }: Skipped) {
        self.totals.skipped.push((path.to_string_lossy().into(), reason));
        self.skipped_items.push(item);
    }
}

/// Describes the writing of one dataset.
pub struct Preparation<'a> {
    /// Its items keep their order.
    pub dataset: &'a Dataset,
    /// The shards go here, as `00000.tar` and so on. Those that are here already must be of the same
    /// dataset and options.
    pub folder: PathBuf,
    /// They apply to every item.
    pub options: Options,
    /// It says what to do about a file that cannot be read.
    pub loading: Loading,
    /// This many items are converted at once. The number changes no byte.
    pub workers: usize,
}

impl Preparation<'_> {
    /// Returns the number of shards.
    pub fn shards(&self) -> usize {
        self.dataset.len().div_ceil(self.shard_items())
    }

    /// Returns the names of the shards, as a pattern for [`Source::WebDataset`](crate::Source).
    pub fn pattern(&self) -> String {
        format!("{{00000..{:05}}}.tar", self.shards() - 1)
    }

    /// Writes the shards that are not whole yet, or that lack an item which can now be read, and returns
    /// the totals of all. `progress` gets each number of items that are done, and whether they were so
    /// before.
    pub fn write(&self, progress: impl Fn(usize, bool)) -> Result<Totals> {
        let mut totals = Totals::default();
        for number in 0..self.shards() {
            let first = number * self.shard_items();
            let items = first..self.dataset.len().min(first + self.shard_items());
            // The figures are written second, so they mark a shard as whole.
            let [shard, figures] =
                [".tar", "_stats.json"].map(|end| self.folder.join(format!("{number:05}{end}")));
            let earlier = finished(&shard, &figures);
            let standing = earlier.clone().map(|it| self.retry_skipped(it)).transpose()?.flatten();
            let written = match standing {
                Some(standing) => {
                    progress(items.len(), true);
                    standing
                }
                None => self.write_shard(&shard, items, &progress)?,
            };
            if earlier.as_ref() != Some(&written) {
                let json = serde_json::to_vec(&written).expect("it is plain data");
                storage::write(&figures, &json).map_err(|error| unwritable(&figures, error))?;
            }
            totals.add(written.totals);
        }
        Ok(totals)
    }

    fn shard_items(&self) -> usize {
        self.dataset.len().div_ceil(WANTED_SHARDS).clamp(SHARD_ITEMS[0], SHARD_ITEMS[1])
    }

    /// The inner error is a file that lax loading leaves out.
    fn convert(&self, item: usize) -> Result<std::result::Result<Sample, Skipped>> {
        match Sample::of(self.dataset.item(item)?, &self.options)? {
            Err(skipped) if self.loading == Loading::Strict => Err(skipped.refusal()),
            converted => Ok(converted),
        }
    }

    /// Tries a finished shard's skipped items again, since a fault may pass. It returns `None` if one
    /// can now be read, and else the figures with the present reasons.
    fn retry_skipped(&self, mut figures: Figures) -> Result<Option<Figures>> {
        let items = std::mem::take(&mut figures.skipped_items);
        figures.totals.skipped.clear();
        std::thread::scope(|scope| {
            let (workers, convert) =
                (self.workers.min(items.len()), |number: usize| self.convert(items[number]));
            let samples = Prefetcher::scoped(scope, 0..items.len(), workers, 4 * workers, convert);
            for (&item, sample) in items.iter().zip(samples) {
                let Err(skipped) = sample? else { return Ok(None) };
                figures.skip(item, skipped);
            }
            Ok(Some(figures))
        })
    }

    fn write_shard(
        &self,
        shard: &Path,
        items: Range<usize>,
        progress: &impl Fn(usize, bool),
    ) -> Result<Figures> {
        let (convert, mut figures) = (|item| self.convert(item), Figures::default());
        let fill = |file: &mut dyn Write| {
            std::thread::scope(|scope| {
                let mut archive = tar::Builder::new(io::BufWriter::new(file));
                let samples = Prefetcher::scoped(
                    scope,
                    items.clone(),
                    self.workers,
                    4 * self.workers,
                    convert,
                );
                for (item, sample) in items.clone().zip(samples) {
                    match sample.map_err(io::Error::other)? {
                        Ok(sample) => {
                            figures.totals.add(sample.append(&format!("{item:09}"), &mut archive)?)
                        }
                        Err(skipped) => figures.skip(item, skipped),
                    }
                    progress(1, false);
                }
                archive.into_inner()?.flush()
            })
        };
        storage::write_with(shard, fill)
            .map_err(|error| error.downcast().unwrap_or_else(|it| unwritable(shard, it)))?;
        // Two empty blocks end an archive.
        figures.totals.bytes[1] += 1024;
        Ok(figures)
    }
}

/// Returns the figures of a shard that an earlier start has written, if it is still as long as then.
fn finished(shard: &Path, figures: &Path) -> Option<Figures> {
    let figures: Figures = serde_json::from_slice(&storage::read(figures).ok()?).ok()?;
    (storage::Blob::open(shard, None, 1).ok()?.len() == figures.totals.bytes[1]).then_some(figures)
}

fn unwritable(path: &Path, cause: io::Error) -> Error {
    Error::in_file(path, format!("cannot write: {cause}"))
}
