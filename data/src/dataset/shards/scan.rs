//! Finds the samples of one shard from its headers and its small files. No video or image is read.
//!
//! As in WebDataset, a member's key is its path up to the first dot of its name, the rest is its
//! ending, and members that follow each other under one key are a sample.

use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::dataset::Columns;
use crate::dataset::captions::{MAX_NOTES_BYTES, Notes};
use crate::storage::{self, Blob};
use crate::{Error, Member, Result, media};

pub(super) const COMPRESSED: &str =
    "a compressed shard cannot be read in place; decompress it to a plain .tar file";
const UNFINISHED: &str = "as when a download has not finished";
const BLOCK: u64 = 512;
/// Writers pad an archive to whole records, which have this many bytes unless they are told otherwise.
const USUAL_RECORD: u64 = 20 * BLOCK;
const LARGEST_RECORD: u64 = 512 * BLOCK;

#[derive(Serialize, Deserialize)]
pub(super) struct Record(pub Member, pub Vec<String>);

#[derive(Default)]
pub(super) struct Scanned {
    pub records: Vec<Record>,
    /// Each names a sample that is left out, or says what is wrong with the shard.
    pub faults: Vec<String>,
}

#[derive(Default)]
struct Sample {
    key: String,
    /// Each video or image has its ending here.
    media: Vec<(String, Member)>,
    notes: Notes,
}

/// Says what follows an archive's last member.
enum Tail {
    Padding,
    /// There are more zeros than padding explains. They may begin inside the last member.
    Zeros,
    Data,
}

/// Fails only if the shard cannot be read. Of a damaged one, it gives the whole samples before the damage.
pub(super) fn scan(shard: &Path, columns: &Columns) -> Result<Scanned> {
    let unreadable = |error: &dyn std::fmt::Display| Error::in_file(shard, error);
    let file =
        Blob::open(shard, None, storage::FIRST_WINDOW).map_err(|error| unreadable(&error))?;
    let (mut scanned, mut sample, mut end) = (Scanned::default(), Sample::default(), 0);
    let walked = walk(&file, columns, &mut end, &mut sample, &mut scanned);
    let walked = walked.and_then(|()| tail(&file, end));
    match (&walked, file.outage()) {
        (_, Some(outage)) => return Err(unreadable(&outage)),
        (Err(error), _) if error.raw_os_error().is_some() => return Err(unreadable(error)),
        _ => {}
    }
    // Zeros mark an archive's end, so a cut shows even between two members.
    let is_cut = end + BLOCK > file.len();
    let is_last_whole = !is_cut && matches!(walked, Ok(Tail::Padding | Tail::Data));
    let fault = match (walked, &*sample.key) {
        (Ok(Tail::Padding), _) if !is_cut => None,
        (Ok(Tail::Data), _) if !is_cut => Some(format!(
            "more data follows the archive's end at byte {end}, as when shards are joined with \
             `cat`; keep them apart, or join them with `tar --concatenate`"
        )),
        (Ok(Tail::Zeros), "") => Some(format!("the shard begins with zeros, {UNFINISHED}")),
        (Ok(Tail::Zeros), key) => {
            Some(format!("the shard gives way to zeros at sample {key}, {UNFINISHED}"))
        }
        _ if file.bytes_at(0, 2).is_ok_and(|mark| mark == b"\x1f\x8b") => Some(COMPRESSED.into()),
        (_, "") if file.len() == 0 => Some("the shard is empty".into()),
        (_, "") if end == 0 => Some("this is not a tar file, or it is cut short".into()),
        (Err(error), key) if !is_cut && error.kind() != io::ErrorKind::UnexpectedEof => {
            Some(format!("the shard is cut short or damaged at sample {key}"))
        }
        (_, key) => Some(format!("the shard is cut short at sample {key}")),
    };
    if is_last_whole {
        scanned.add(sample, columns);
    }
    scanned.faults.extend(fault);
    if let ([], [first, _, ..]) = (&scanned.records[..], &scanned.faults[..]) {
        scanned.faults = vec![format!(
            "none of its {} samples can be used, such as {first}",
            scanned.faults.len()
        )];
    }
    Ok(scanned)
}

/// Adds every sample but the last, which it leaves in `sample`. `end` is where the last member ends.
fn walk(
    file: &Blob,
    columns: &Columns,
    end: &mut u64,
    sample: &mut Sample,
    scanned: &mut Scanned,
) -> io::Result<()> {
    let mut archive = tar::Archive::new(Buffered(BufReader::with_capacity(4096, file.clone())));
    for entry in archive.entries_with_seek()? {
        let mut entry = entry?;
        let start = entry.raw_file_position();
        let bytes = start..start.saturating_add(entry.size()).min(file.len() + 1);
        *end = bytes.end.next_multiple_of(BLOCK);
        let name = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        let base = name.rfind('/').map_or(0, |slash| slash + 1);
        // A name that begins with a dot is no sample's, such as the `._` files of macOS.
        let Some(dot @ 1..) = name[base..].find('.') else { continue };
        let kind = entry.header().entry_type();
        if !(kind.is_file() || kind.is_hard_link() || kind.is_symlink()) || name.starts_with("__") {
            continue;
        }
        let (key, ending) = (&name[..base + dot], name[base + dot + 1..].to_lowercase());
        if key != sample.key {
            let next = Sample { key: key.to_owned(), ..Sample::default() };
            scanned.add(std::mem::replace(sample, next), columns);
        }
        let is_media = match &columns.path {
            Some(named) => ending.eq_ignore_ascii_case(named.trim_start_matches('.')),
            None => media::is_media(name.as_ref()),
        };
        if is_media && !bytes.is_empty() {
            sample.media.push((ending, Member { name, bytes }));
        } else if Notes::are_in(&ending, columns) {
            let mut contents = Vec::new();
            entry.by_ref().take(MAX_NOTES_BYTES + 1).read_to_end(&mut contents)?;
            sample.notes.0.push((ending, contents));
        }
    }
    Ok(())
}

/// Looks at what follows `end`. It reads no further than one block past the longest padding.
fn tail(file: &Blob, end: u64) -> io::Result<Tail> {
    // Other sizes of records are powers of two, and divide the file's length.
    let record = 1 << (file.len() | LARGEST_RECORD).trailing_zeros();
    let (left, padding) = (file.len().saturating_sub(end), 2 * BLOCK + USUAL_RECORD.max(record));
    let bytes = file.bytes_at(file.len() - left, left.min(padding + BLOCK) as usize)?;
    Ok(match bytes.iter().any(|&byte| byte != 0) {
        true => Tail::Data,
        false if left > padding => Tail::Zeros,
        false => Tail::Padding,
    })
}

impl Scanned {
    fn add(&mut self, Sample { key, mut media, notes }: Sample, columns: &Columns) {
        if key.is_empty() {
            return;
        }
        // A video wins over its thumbnail, and `a.jpg` over `a.mask.png`.
        let rank = |(ending, member): &(String, Member)| {
            (!media::is_video(member.name.as_ref()), ending.contains('.'))
        };
        media.sort_by_key(rank);
        let member = match &media[..] {
            [] => Err("it has no video or image, or only an empty one or a link".to_owned()),
            [one, other, ..] if rank(one) == rank(other) => Err(format!(
                "it has both .{} and .{} (`columns.path` names the one to take)",
                one.0, other.0
            )),
            _ => Ok(media.swap_remove(0).1),
        };
        match member.and_then(|member| Ok(Record(member, notes.captions(columns)?))) {
            Ok(record) => self.records.push(record),
            Err(reason) => self.faults.push(format!("sample {key}: {reason}")),
        }
    }
}

/// Keeps its buffer over the short steps from one header to the next, which `BufReader` would drop.
struct Buffered(BufReader<Blob>);

impl Read for Buffered {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Seek for Buffered {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let SeekFrom::Current(step) = to else { return self.0.seek(to) };
        self.0.seek_relative(step).and_then(|()| self.0.stream_position())
    }
}
