//! Reads the keys of a loader that say where its dataset is, and in which layout.

use std::path::PathBuf;

use baton_data::{Columns, Source};
use baton_trainer::config::Section;
use baton_trainer::files;

/// Each layout uses some of these keys. The others have no effect.
pub const SOURCE_KEYS: [&str; 7] =
    ["data_dir", "metadata_dir", "manifest", "cut", "shards", "columns", "segments"];

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    WebVid,
    MsrVtt,
    Manifest,
    WebDataset,
    Folder,
    ClassFolders,
    Coco,
    ConceptualCaptions,
    ImageDirectory,
    VideoDirectory,
    Synthetic,
}

/// Also returns the keys that name folders, with their values.
pub fn read(block: &Section) -> (Source, Columns, Vec<(String, PathBuf)>) {
    use Layout::*;
    let layouts = [
        ("WebVid", WebVid),
        ("MSRVTT", MsrVtt),
        ("Manifest", Manifest),
        ("WebDataset", WebDataset),
        ("Folder", Folder),
        ("ClassFolders", ClassFolders),
        ("COCO", Coco),
        ("ConceptualCaptions3M", ConceptualCaptions),
        ("ImageDirectory", ImageDirectory),
        ("VideoDirectory", VideoDirectory),
        ("synthetic", Synthetic),
    ];
    let layout = block.choice("dataset_name", &layouts).unwrap_or(Synthetic);
    let (needed, optional): (&[_], &[_]) = match layout {
        WebVid | MsrVtt => (&["data_dir", "cut"], &["metadata_dir"]),
        Manifest => (&["manifest"], &["data_dir", "columns", "segments"]),
        WebDataset => (&["data_dir"], &["shards", "columns"]),
        Folder => (&["data_dir"], &["columns"]),
        Coco => (&["manifest"], &["data_dir"]),
        ConceptualCaptions => (&["data_dir"], &["metadata_dir"]),
        ClassFolders | ImageDirectory | VideoDirectory => (&["data_dir"], &[]),
        Synthetic => (&[], &[]),
    };
    let is_used = |key: &str| needed.contains(&key) || optional.contains(&key);
    block.require(needed);
    block.without_effect(&Vec::from_iter(SOURCE_KEYS.into_iter().filter(|key| !is_used(key))));
    let mut folders = Vec::new();
    let mut folder = |key| {
        let path = block.path(key).filter(|_| is_used(key))?;
        folders.push((block.path_of(key), path.clone()));
        Some(path)
    };
    let data_dir = folder("data_dir").unwrap_or_else(|| ".".into());
    let metadata_dir = folder("metadata_dir").unwrap_or_else(|| data_dir.clone());
    let cut = || block.text("cut").unwrap_or_default();
    let manifest = || block.path("manifest").unwrap_or_default();
    let shards = block.text("shards");
    let source = match layout {
        WebVid => Source::WebVid { data_dir, metadata_dir, cut: cut() },
        MsrVtt => Source::MsrVtt { data_dir, metadata_dir, cut: cut() },
        Manifest => Source::Manifest { data_dir, manifest: manifest() },
        WebDataset => of_shards(data_dir, shards),
        Folder => Source::Folder(data_dir),
        ClassFolders => Source::ClassFolders(data_dir),
        Coco => Source::Coco { data_dir, annotations: manifest() },
        ConceptualCaptions => Source::ConceptualCaptions { data_dir, metadata_dir },
        ImageDirectory => Source::ImageDirectory(data_dir),
        VideoDirectory => Source::VideoDirectory(data_dir),
        Synthetic => Source::Synthetic,
    };
    (source, read_columns(block, layout), folders)
}

/// Describes shards whose indexes are kept in the user's cache.
pub fn of_shards(data_dir: PathBuf, shards: Option<String>) -> Source {
    Source::WebDataset { data_dir, shards, cache: files::cache().map(|it| it.join("shards")) }
}

/// Tells whether the original trainer would find a validation set there.
pub fn has_splits(source: &Source) -> bool {
    use Source::*;
    has_two_tables(source) || matches!(source, ImageDirectory(_) | VideoDirectory(_) | Synthetic)
}

/// Tells whether the set lists other items for training than for inference.
pub fn has_two_tables(source: &Source) -> bool {
    use Source::*;
    matches!(source, WebVid { .. } | MsrVtt { .. } | ConceptualCaptions { .. })
}

/// These are the `dataset_name`s of the sets for which [`has_only_images`] holds.
pub const IMAGE_SETS: [&str; 3] = ["COCO", "ConceptualCaptions3M", "ImageDirectory"];

pub fn has_only_images(source: &Source) -> bool {
    use Source::*;
    matches!(source, Coco { .. } | ConceptualCaptions { .. } | ImageDirectory(_))
}

fn read_columns(block: &Section, layout: Layout) -> Columns {
    let (names, mut columns) = (block.section("columns"), Columns::default());
    [columns.path, columns.caption, columns.start, columns.end] =
        ["path", "caption", "start", "end"].map(|key| names.text(key));
    columns.segments = block.flag("segments");
    match layout {
        Layout::Folder => names.without_effect(&["path", "start", "end"]),
        Layout::WebDataset => names.without_effect(&["start", "end"]),
        _ => {}
    }
    columns
}
