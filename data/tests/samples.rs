//! Checks real clips against a full decode by the `ffmpeg` program.
#![cfg(feature = "video")]

mod common;

use std::fs;

use baton_data::{Split, check_file};
use common::{FullDecode, loader, open_manifest, options, required_path};

#[test]
#[ignore = "needs BATON_SAMPLES, and decodes for a minute"]
fn full_size_sampled_frames_are_those_of_a_full_decode() {
    let folders = fs::read_dir(required_path("BATON_SAMPLES").join("clips")).unwrap();
    let clips: Vec<_> = folders
        .flat_map(|folder| fs::read_dir(folder.unwrap().path()).into_iter().flatten())
        .map(|file| file.unwrap().path())
        .filter(|file| file.extension().is_some())
        .collect();
    assert!(clips.len() >= 35, "found only {} clips", clips.len());
    for clip in clips {
        let full = FullDecode::of(&clip);
        for wanted in [1, 4, 16] {
            full.assert_loader_agrees(wanted);
        }
        assert_eq!(check_file(&clip), Ok(None), "{}", clip.display());
    }
}

#[test]
#[ignore = "needs BATON_SAMPLES"]
fn the_manifest_trains_strictly() {
    let dataset =
        open_manifest(&required_path("BATON_SAMPLES").join("clips"), "clips.csv").unwrap();
    assert_eq!((dataset.len(), dataset.dropped_rows().len()), (33, 0));
    assert_eq!(dataset.check_files_exist(), Ok(()));
    for loaded in loader(dataset, options(Split::Training, 2, 224)).stream(0, 0..33, 4) {
        let frames = loaded.unwrap().sample.unwrap().frames;
        assert_eq!(common::bytes(&frames).len(), 2 * 3 * 224 * 224);
    }
}
