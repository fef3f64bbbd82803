//! Reads MSR-VTT, which has one file of captions, and lists of video ids for each cut.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::{Path, PathBuf};

use baton_pickle::Pickle;
use serde::Deserialize;

use super::table::{self, NOT_UTF8};
use super::{Dataset, DroppedRow, Items, Split, exists, first_that};
use crate::storage::{self, Lookup};
use crate::{Error, Result};

/// Each entry has a cut's name, its training list and its test list.
const CUTS: [(&str, &str, &str); 7] = [
    ("jsfusion", "train_list_jsfusion.txt", "val_list_jsfusion.txt"),
    ("miech", "train_list_miech.txt", "test_list_miech.txt"),
    ("full-val", "train_list_full.txt", "val_list_full.txt"),
    ("full-test", "train_list_full.txt", "test_list_full.txt"),
    ("val", "train_list.txt", "val_list.txt"),
    ("public_server_val", "train_list.txt", "public_server_val.txt"),
    ("public_server_test", "train_list.txt", "public_server_test.txt"),
];

/// Maps video ids, sorted as strings, to their captions.
type Videos = BTreeMap<String, Vec<String>>;

const LISTS: &str = "high-quality/structured-symlinks";
const TEST_TABLE: &str = "MSRVTT_JSFUSION_test.csv";
const TRAINING_TABLE: &str = "MSRVTT_train.9k.csv";
const SENTENCES: &str = "MSRVTT_data.json";

/// Holds the file of captions, in either layout.
#[derive(Deserialize)]
struct AnnotationFile {
    #[serde(alias = "sentences")]
    annotations: Vec<Annotation>,
}

#[derive(Deserialize)]
struct Annotation {
    #[serde(alias = "video_id")]
    image_id: String,
    caption: String,
}

pub(super) fn open(
    data_dir: &Path,
    metadata_dir: &Path,
    cut: &str,
    split: Split,
) -> Result<Dataset> {
    let list = metadata_dir.join(LISTS).join(list_name(cut, split)?);
    let has_tables = |folder: &PathBuf| {
        let tables = [TEST_TABLE, TRAINING_TABLE, SENTENCES];
        Ok(first_that(tables, |name| exists(&folder.join(name)))?.is_some())
    };
    let tables = [metadata_dir.to_owned(), metadata_dir.join("msrvtt_data")];
    let (videos, dropped) = match first_that(tables, has_tables)? {
        Some(folder) if !exists(&list)? => from_tables(&folder, cut, split)?,
        None if !exists(&metadata_dir.join(LISTS))? => {
            let problem = format!(
                "found neither {LISTS}/{} nor {SENTENCES} with {TEST_TABLE}; check `data_dir` and \
                 `metadata_dir`",
                list_name(cut, split)?
            );
            return Err(Error::in_file(metadata_dir, problem));
        }
        _ => from_lists(metadata_dir, &list, cut == "jsfusion" && split == Split::Inference)?,
    };
    let mut items = Items::default();
    for (id, captions) in &videos {
        items.push(&format!("{id}.mp4"), captions.iter().map(String::as_str));
    }
    let folders = ["videos/all", "videos", "MSRVTT_Videos", ""].map(|name| data_dir.join(name));
    let mut lookup = Lookup::default();
    let has_videos = |folder: &&PathBuf| {
        let is_there = |&item: &usize| lookup.is_file(&folder.join(items.path(item)));
        Ok(first_that(0..items.len(), is_there)?.is_some())
    };
    let folder = first_that(&folders, has_videos)?.unwrap_or(&folders[0]).clone();
    Ok(Dataset::of_files(folder, items, dropped))
}

/// Reads the widespread CSV layout. It returns the videos, and the rows that were left out.
fn from_tables(folder: &Path, cut: &str, split: Split) -> Result<(Videos, Vec<DroppedRow>)> {
    let (mut videos, mut dropped) = (Videos::new(), Vec::new());
    // The dataset's own three splits are ranges of its ids.
    let mut add_ids = |numbers: Range<usize>| {
        videos.extend(numbers.map(|number| (format!("video{number}"), Vec::new())));
        folder.join(SENTENCES)
    };
    let list = match (cut, split) {
        ("full-val" | "full-test", Split::Training) => add_ids(0..6513),
        ("full-val", Split::Inference) => add_ids(6513..7010),
        ("full-test", Split::Inference) => add_ids(7010..10000),
        ("jsfusion", Split::Training) => {
            dropped = table::read(&folder.join(TRAINING_TABLE), ["video_id"], |[id]| {
                videos.insert(id.to_owned(), Vec::new());
                Ok(())
            })?;
            folder.join(TRAINING_TABLE)
        }
        ("jsfusion", Split::Inference) => {
            let columns = ["video_id", "sentence"];
            dropped = table::read(&folder.join(TEST_TABLE), columns, |[id, sentence]| {
                videos.entry(id.to_owned()).or_default().push(sentence.to_owned());
                Ok(())
            })?;
            return Ok((videos, dropped));
        }
        _ => {
            let problem = format!(
                "the `cut` {cut} needs the lists in {LISTS}; the files here give jsfusion, \
                 full-val and full-test"
            );
            return Err(Error::in_file(folder, problem));
        }
    };
    dropped.extend(add_captions(&mut videos, &folder.join(SENTENCES), &list)?);
    Ok((videos, dropped))
}

/// Reads the layout of Frozen in Time's author. It returns the videos, and those that were left out.
fn from_lists(
    metadata_dir: &Path,
    list: &Path,
    one_caption: bool,
) -> Result<(Videos, Vec<DroppedRow>)> {
    let text = read_text(list)?;
    let ids = text.split(['\r', '\n']).map(table::trim).filter(|id| !id.is_empty());
    let mut videos: Videos = ids.map(|id| (id.to_owned(), Vec::new())).collect();
    let dropped = add_captions(&mut videos, &metadata_dir.join("annotation/MSR_VTT.json"), list)?;
    if one_caption {
        keep_chosen_captions(&mut videos, &list.with_file_name("jsfusion_val_caption_idx.pkl"))?;
    }
    Ok((videos, dropped))
}

fn list_name(cut: &str, split: Split) -> Result<&'static str> {
    let (_, training, test) = CUTS.iter().find(|(name, ..)| *name == cut).ok_or_else(|| {
        let known = CUTS.map(|(name, ..)| name).join(", ");
        Error::new(format!("MSR-VTT has no `cut` named `{cut}`; use one of {known}"))
    })?;
    Ok(if split == Split::Training { training } else { test })
}

/// Gives each video its captions. It removes the videos of `list` that have none, and returns them.
fn add_captions(videos: &mut Videos, path: &Path, list: &Path) -> Result<Vec<DroppedRow>> {
    let expected = "expected `annotations`, a list of objects with `image_id` and `caption`, or \
                    `sentences`, with `video_id` and `caption`";
    let file: AnnotationFile = serde_json::from_str(table::trim(&read_text(path)?))
        .map_err(|error| Error::in_file(path, format!("{error}; {expected}")))?;
    for Annotation { image_id, caption } in file.annotations {
        if let Some(captions) = videos.get_mut(&image_id) {
            captions.push(caption);
        }
    }
    let uncaptioned = videos.extract_if(.., |_, captions| captions.is_empty());
    let dropped = Vec::from_iter(uncaptioned.map(|(id, _)| DroppedRow {
        table: list.into(),
        line: None,
        reason: format!("{id} has no caption").into(),
        is_fault: false,
    }));
    if videos.is_empty() {
        let problem = format!("lists no video that has a caption in {}", path.display());
        return Err(Error::in_file(list, problem));
    }
    Ok(dropped)
}

/// Keeps the one fixed caption per video that the 1k-A test scores.
fn keep_chosen_captions(videos: &mut Videos, path: &Path) -> Result<()> {
    let pickle = Pickle::read(&*read(path)?).map_err(|error| {
        Error::in_file(path, format!("not a pickled dict of caption numbers by video: {error}"))
    })?;
    let number = |(video, id)| Some((video, usize::try_from(pickle.integer(id)?).ok()?));
    let chosen: HashMap<_, _> = pickle.entries(pickle.root).filter_map(number).collect();
    for (id, captions) in videos {
        let count = captions.len();
        match chosen.get(&**id) {
            Some(&number) if number < count => *captions = vec![captions.swap_remove(number)],
            Some(number) => {
                let problem = format!("chooses caption {number} of {id}, which has only {count}");
                return Err(Error::in_file(path, problem + " (they are numbered from 0)"));
            }
            None => return Err(Error::in_file(path, format!("chooses no caption for {id}"))),
        }
    }
    Ok(())
}

fn read_text(path: &Path) -> Result<String> {
    String::from_utf8(read(path)?).map_err(|_| Error::in_file(path, NOT_UTF8))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    storage::read(path).map_err(|error| {
        Error::in_file(path, format!("{error}; check `data_dir`, `metadata_dir` and `cut`"))
    })
}
