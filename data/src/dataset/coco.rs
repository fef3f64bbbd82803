//! Reads COCO's caption JSON, which lists `images` and, apart from them, `annotations`.

use std::collections::HashMap;
use std::io::BufReader;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::table::{MAX_CELL_BYTES, trim};
use super::{Dataset, DroppedRow, Items, first_that};
use crate::storage::{self, Lookup};
use crate::{Error, Result, text};

/// The folder of the images is the first that has one of this many.
const IMAGES_TRIED: usize = 100;

#[derive(Deserialize)]
struct CaptionFile {
    images: Vec<ImageEntry>,
    annotations: Vec<Annotation>,
}

#[derive(Deserialize)]
struct ImageEntry {
    id: Value,
    file_name: String,
}

#[derive(Deserialize)]
struct Annotation {
    image_id: Value,
    caption: Option<String>,
}

/// Tells whether a file is COCO's JSON with captions, and not that of its boxes or anything else.
pub fn is_coco(path: &Path) -> bool {
    parse(path).is_ok_and(|file| file.annotations.iter().any(|it| it.caption.is_some()))
}

/// Items are in the order of `images`, and their captions in that of `annotations`.
pub(super) fn open(data_dir: &Path, annotations: &Path) -> Result<Dataset> {
    let path = data_dir.join(annotations);
    let CaptionFile { images, annotations } = parse(&path)?;
    // Tools that write this format give ids as numbers or as text, and some mix them.
    let key = |id: &Value| id.as_str().map_or_else(|| id.to_string(), str::to_owned);
    let mut captions = HashMap::new();
    for ImageEntry { id, .. } in &images {
        if captions.insert(key(id), Vec::new()).is_some() {
            return Err(Error::in_file(
                &path,
                format!("two images have the id {id}; give each its own"),
            ));
        }
    }
    let (mut items, mut dropped) = (Items::default(), Vec::new());
    let mut leave_out = |reason: String| dropped.push(DroppedRow::fault(&path, None, reason));
    for Annotation { image_id, caption } in &annotations {
        match (captions.get_mut(&key(image_id)), trim(caption.as_deref().unwrap_or_default())) {
            (_, "") => {}
            (_, long) if long.len() > MAX_CELL_BYTES => leave_out(format!(
                "a caption of image {image_id} is over the limit of {} KiB",
                MAX_CELL_BYTES >> 10
            )),
            (Some(all), caption) => all.push(caption),
            (None, _) => {
                leave_out(format!("a caption is of image {image_id}, which `images` lacks"))
            }
        }
    }
    for ImageEntry { id, file_name } in &images {
        match &captions[&key(id)][..] {
            [] => leave_out(format!("{file_name} has no caption")),
            all => items.push(&file_name.replace('\\', "/"), all.iter().copied()),
        }
    }
    // The images of `captions_val2017.json` are published in `val2017`.
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let part = stem.rsplit('_').next().unwrap_or_default();
    let folders = ["", part, &format!("images/{part}"), "images"].map(|name| data_dir.join(name));
    let mut lookup = Lookup::default();
    let has_images = |folder: &&std::path::PathBuf| {
        let is_there = |&item: &usize| lookup.is_file(&folder.join(items.path(item)));
        Ok(first_that(0..items.len().min(IMAGES_TRIED), is_there)?.is_some())
    };
    let folder = first_that(&folders, has_images)?.unwrap_or(&folders[0]).clone();
    Dataset::of_files(folder, items, dropped).or_refusal(&path)
}

fn parse(path: &Path) -> Result<CaptionFile> {
    let file = storage::open(path).map_err(|error| Error::in_file(path, error))?;
    serde_json::from_reader(BufReader::new(text::decoded(file))).map_err(|error| {
        let expected = "expected COCO's captions in UTF-8: `images` with `id` and `file_name`, and \
                        `annotations` with `image_id` and `caption`";
        Error::in_file(path, format!("{error}; {expected}"))
    })
}
