//! MSR-VTT: one file of captions, and lists of video ids for each cut.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use serde::Deserialize;

use super::table::{self, NOT_UTF8};
use super::{Dataset, Items, Split};
use crate::{Error, Result};

/// Each cut's name, training list and test list.
const CUTS: [(&str, &str, &str); 7] = [
    ("jsfusion", "train_list_jsfusion.txt", "val_list_jsfusion.txt"),
    ("miech", "train_list_miech.txt", "test_list_miech.txt"),
    ("full-val", "train_list_full.txt", "val_list_full.txt"),
    ("full-test", "train_list_full.txt", "test_list_full.txt"),
    ("val", "train_list.txt", "val_list.txt"),
    ("public_server_val", "train_list.txt", "public_server_val.txt"),
    ("public_server_test", "train_list.txt", "public_server_test.txt"),
];

/// Video ids, sorted as strings, with their captions.
type Videos = BTreeMap<String, Vec<String>>;

#[derive(Deserialize)]
struct AnnotationFile {
    annotations: Vec<Annotation>,
}

#[derive(Deserialize)]
struct Annotation {
    image_id: String,
    caption: String,
}

pub(super) fn open(
    data_dir: &Path,
    metadata_dir: &Path,
    cut: &str,
    split: Split,
) -> Result<Dataset> {
    let lists = metadata_dir.join("high-quality/structured-symlinks");
    let list = lists.join(list_name(cut, split)?);
    let mut videos: Videos = read_text(&list)?
        .split(['\r', '\n'])
        .map(|line| table::trim(line).to_owned())
        .filter(|id| !id.is_empty())
        .map(|id| (id, Vec::new()))
        .collect();
    let listed = videos.len();

    let annotations = metadata_dir.join("annotation/MSR_VTT.json");
    add_captions(&mut videos, &annotations)?;
    videos.retain(|_, captions| !captions.is_empty());
    if videos.is_empty() {
        let problem = format!("lists no video that has a caption in {}", annotations.display());
        return Err(Error::in_file(&list, problem));
    }
    if cut == "jsfusion" && split == Split::Inference {
        keep_chosen_captions(&mut videos, &lists.join("jsfusion_val_caption_idx.pkl"))?;
    }

    let mut items = Items::default();
    for (id, captions) in &videos {
        items.push(&format!("{id}.mp4"), captions.iter().map(String::as_str));
    }
    Ok(Dataset::of_files(data_dir.join("videos/all"), items, listed - videos.len()))
}

fn list_name(cut: &str, split: Split) -> Result<&'static str> {
    let (_, training, test) = CUTS.iter().find(|(name, ..)| *name == cut).ok_or_else(|| {
        let known = CUTS.map(|(name, ..)| name).join(", ");
        Error::new(format!("MSR-VTT has no `cut` named `{cut}`; use one of {known}"))
    })?;
    Ok(if split == Split::Training { training } else { test })
}

fn add_captions(videos: &mut Videos, path: &Path) -> Result<()> {
    let file: AnnotationFile =
        serde_json::from_str(table::trim(&read_text(path)?)).map_err(|error| {
            let expected =
                "expected `annotations`, a list of objects with `image_id` and `caption`";
            Error::in_file(path, format!("{error}; {expected}"))
        })?;
    for Annotation { image_id, caption } in file.annotations {
        if let Some(captions) = videos.get_mut(&image_id) {
            captions.push(caption);
        }
    }
    Ok(())
}

/// The 1k-A test scores one fixed caption per video.
fn keep_chosen_captions(videos: &mut Videos, path: &Path) -> Result<()> {
    let bytes = fs::read(path).map_err(|error| unreadable(path, &error))?;
    let options = serde_pickle::DeOptions::new().decode_strings();
    let chosen: HashMap<String, usize> =
        serde_pickle::from_slice(&bytes, options).map_err(|error| {
            Error::in_file(path, format!("not a pickled dict of caption numbers by video: {error}"))
        })?;
    for (id, captions) in videos {
        let count = captions.len();
        match chosen.get(id) {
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
    fs::read_to_string(path).map_err(|error| unreadable(path, &error))
}

fn unreadable(path: &Path, error: &std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::InvalidData => Error::in_file(path, NOT_UTF8),
        _ => Error::in_file(path, format!("{error}; check `data_dir`, `metadata_dir` and `cut`")),
    }
}
