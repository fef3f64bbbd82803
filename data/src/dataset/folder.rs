//! Reads a folder of videos and images that has no table.

use std::collections::{HashMap, HashSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use super::captions::{MAX_NOTES_BYTES, Notes};
use super::{Columns, Dataset, DroppedRow, Items};
use crate::{Error, Prefetcher, Result, media, storage};

/// The original trainer gives this caption to each file of a folder that it only embeds.
const PLACEHOLDER: &str = "placeholder";
/// This many files of notes are read at once, since each is a request in a bucket.
const READERS: usize = 16;

#[derive(Clone, Copy)]
pub(super) enum Captions<'a> {
    /// They are in a file of the same name, with or without the ending of the video or image.
    Beside(&'a Columns),
    /// A file's caption is the name of its folder, with spaces for underscores.
    Classes,
    /// There are none, and only the videos or only the images are taken.
    None { videos: bool },
}

/// Lists the files in the order of their paths.
pub(super) fn open(folder: &Path, captions: Captions) -> Result<Dataset> {
    let files = storage::files(folder).map_err(|error| Error::in_file(folder, error))?;
    let (mut files, others): (Vec<_>, Vec<_>) =
        files.into_iter().partition(|it| media::is_media(it));
    let mut notes = HashMap::<_, Vec<_>>::new();
    match captions {
        Captions::None { videos } => files.retain(|file| media::is_video(file) == videos),
        Captions::Beside(columns) => {
            drop_thumbnails(&mut files);
            for (stem, ending, file) in others.iter().filter_map(|file| split(file, columns)) {
                notes.entry(stem).or_default().push((ending, file));
            }
        }
        Captions::Classes => drop_thumbnails(&mut files),
    }
    let captions_of = |file: &Path| match captions {
        Captions::None { .. } => Ok(Ok(vec![PLACEHOLDER.to_owned()])),
        Captions::Classes => {
            let class = file.parent().filter(|&parent| parent != folder).and_then(Path::file_name);
            let class = class.map(|name| vec![name.to_string_lossy().replace('_', " ")]);
            Ok(class.ok_or_else(|| "it is in no class's folder".to_owned()))
        }
        Captions::Beside(columns) => {
            let beside = [file, &file.with_extension("")].map(|stem| notes.get(stem));
            let beside = beside.into_iter().flatten().flatten();
            let read = beside.map(|(ending, file)| Ok((ending.clone(), read(file)?)));
            Ok(Notes(read.collect::<Result<_>>()?).captions(columns))
        }
    };
    let (mut items, mut dropped) = (Items::default(), Vec::new());
    let readers = if storage::is_remote(folder) { READERS } else { 0 };
    std::thread::scope(|scope| {
        let read = |number: usize| captions_of(&files[number]);
        let found = Prefetcher::scoped(scope, 0..files.len(), readers, 4 * READERS, read);
        for (file, captions) in files.iter().zip(found) {
            match (file.strip_prefix(folder).unwrap_or(file).to_str(), captions?) {
                (Some(path), Ok(captions)) => items.push(path, captions.iter().map(String::as_str)),
                (None, _) => dropped.push(DroppedRow::fault(file, None, "its name is not UTF-8")),
                (_, Err(reason)) => dropped.push(DroppedRow::fault(file, None, reason)),
            }
        }
        Ok(())
    })?;
    Dataset::of_files(folder.to_owned(), items, dropped).or_refusal(folder)
}

/// Drops each image that is named after a video, as `dog.webp` and `dog.mp4.jpg` are after `dog.mp4`.
fn drop_thumbnails(files: &mut Vec<PathBuf>) {
    let videos = files.iter().filter(|file| media::is_video(file));
    let names: HashSet<_> = videos.flat_map(|it| [it.with_extension(""), it.clone()]).collect();
    files.retain(|file| media::is_video(file) || !names.contains(&file.with_extension("")));
}

/// Returns the path without its ending, that ending and the path, if the file may hold a caption.
fn split<'a>(file: &'a Path, columns: &Columns) -> Option<(PathBuf, String, &'a Path)> {
    let name = file.file_name()?.to_str()?;
    name.match_indices('.').find_map(|(dot, _)| {
        let ending = name[dot + 1..].to_lowercase();
        Notes::are_in(&ending, columns).then(|| (file.with_file_name(&name[..dot]), ending, file))
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read =
        storage::open(path).and_then(|it| it.take(MAX_NOTES_BYTES + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| Error::in_file(path, error))
}
