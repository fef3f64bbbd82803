//! Keeps what a scan found in a file, from which one sample can be read without the others.
//!
//! The file has a line of JSON with the [`Summary`]; then each record's offset and the last one's end,
//! as little-endian `u64` that count from the first record; then the records, as JSON.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Once, OnceLock};

use serde::{Deserialize, Serialize};

use super::scan::{Record, Scanned, scan};
use crate::dataset::{Columns, Item};
use crate::{Error, Fingerprint, Location, Result, media, storage};

/// Raise it with any change to the file, or to what a scan finds.
const VERSION: u32 = 2;

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Summary {
    version: u32,
    pub samples: usize,
    pub most_captions: usize,
    pub has_only_images: bool,
    /// It hashes the samples' names, captions and lengths. Only the lengths tell two preparations of
    /// one dataset apart.
    pub fingerprint: String,
    pub faults: Vec<String>,
    /// The offsets and the records have this many bytes.
    body_bytes: u64,
}

#[derive(Debug)]
pub(super) struct Index {
    pub shard: PathBuf,
    pub summary: Summary,
    columns: Columns,
    /// This is the index's file, and where its offsets begin.
    file: Option<(PathBuf, u64)>,
    /// It holds the offsets and the records where the file could not be written, or has gone since.
    body: OnceLock<Vec<u8>>,
}

impl Index {
    /// Opens the cached index of this `version` of a shard. If there is none, it calls `announce` and
    /// makes one.
    pub fn open(
        shard: &Path,
        version: &str,
        cache: Option<&Path>,
        columns: &Columns,
        announce: impl Fn(),
    ) -> Result<Self> {
        let whole_path = shard.canonicalize().unwrap_or_else(|_| shard.to_owned());
        let name = Fingerprint::of(whole_path.as_os_str().as_encoded_bytes())
            .with(format!("{VERSION} {version} {:?} {:?}", columns.path, columns.caption));
        let path = cache.map(|cache| cache.join(format!("{name}.index")));
        let index = |summary, file, body| Self {
            shard: shard.to_owned(),
            summary,
            columns: columns.clone(),
            file,
            body,
        };
        if let Some((summary, start)) = path.as_deref().and_then(read_summary) {
            return Ok(index(summary, path.map(|path| (path, start)), OnceLock::new()));
        }
        announce();
        let (summary, body) = encode(scan(shard, columns)?);
        let line = serde_json::to_string(&summary).expect("it is plain data") + "\n";
        let is_written = |path: &PathBuf| {
            static WARNED: Once = Once::new();
            let written = storage::write(path, &[line.as_bytes(), &body].concat());
            let warn = |error: &io::Error| {
                let fix = "so every start scans them. XDG_CACHE_HOME names another place";
                tracing::warn!(
                    "cannot keep the shards' indexes in {} ({error}), {fix}",
                    path.display()
                );
            };
            written.inspect_err(|error| WARNED.call_once(|| warn(error))).is_ok()
        };
        Ok(match path.filter(is_written) {
            Some(path) => index(summary, Some((path, line.len() as u64)), OnceLock::new()),
            None => index(summary, None, body.into()),
        })
    }

    pub fn item(&self, sample: usize) -> Result<Item> {
        let cached =
            self.file.as_ref().filter(|_| self.body.get().is_none()).and_then(|(path, start)| {
                let file = File::open(path).ok()?;
                self.record(sample, |at, bytes| file.read_exact_at(bytes, start + at).ok())
            });
        let Record(member, captions) = cached.map_or_else(|| self.record_in_memory(sample), Ok)?;
        let location = Location { file: self.shard.clone(), member: Some(member), segment: None };
        Ok(Item { location: Some(location), captions })
    }

    fn record_in_memory(&self, sample: usize) -> Result<Record> {
        let changed = || Error::in_file(&self.shard, "the shard has changed while it was in use");
        let body = match self.body.get() {
            Some(body) => body,
            None => match encode(scan(&self.shard, &self.columns)?) {
                (now, body) if now.fingerprint == self.summary.fingerprint => {
                    self.body.get_or_init(|| body)
                }
                _ => return Err(changed()),
            },
        };
        let read = |at: u64, bytes: &mut [u8]| {
            body.get(at as usize..)?.get(..bytes.len()).map(|it| bytes.copy_from_slice(it))
        };
        self.record(sample, read).ok_or_else(changed)
    }

    fn record(&self, sample: usize, read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Record> {
        let mut offsets = [[0; 8]; 2];
        read(8 * sample as u64, offsets.as_flattened_mut())?;
        let [start, end] = offsets.map(u64::from_le_bytes);
        let length = end.checked_sub(start).filter(|_| end <= self.summary.body_bytes)?;
        let mut json = vec![0; length as usize];
        read(8 * (self.summary.samples as u64 + 1) + start, &mut json)?;
        serde_json::from_slice(&json).ok()
    }
}

/// Returns the summary and its length, unless the file is absent or damaged.
fn read_summary(path: &Path) -> Option<(Summary, u64)> {
    let (file, mut line) = (File::open(path).ok()?, Vec::new());
    let start = BufReader::with_capacity(1024, &file).read_until(b'\n', &mut line).ok()? as u64;
    let summary: Summary = serde_json::from_slice(&line).ok()?;
    let is_whole = file.metadata().ok()?.len() - start == summary.body_bytes;
    (summary.version == VERSION && is_whole).then_some((summary, start))
}

fn encode(Scanned { records, faults }: Scanned) -> (Summary, Vec<u8>) {
    let (mut body, mut json, mut fingerprint) = (vec![0; 8], Vec::new(), Fingerprint::default());
    for record @ Record(member, captions) in &records {
        serde_json::to_writer(&mut json, record).expect("it is plain data");
        body.extend((json.len() as u64).to_le_bytes());
        [&member.name].into_iter().chain(captions).for_each(|text| fingerprint.add(text));
        fingerprint.add((member.bytes.end - member.bytes.start).to_le_bytes());
    }
    body.append(&mut json);
    let summary = Summary {
        version: VERSION,
        samples: records.len(),
        most_captions: records.iter().map(|record| record.1.len()).max().unwrap_or(0),
        has_only_images: records.iter().all(|record| media::is_image(record.0.name.as_ref())),
        fingerprint: fingerprint.to_string(),
        faults,
        body_bytes: body.len() as u64,
    };
    (summary, body)
}
