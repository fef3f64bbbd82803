//! Writes the demo's dataset: clips of one moving shape, with captions such as "a red square moves
//! left".

mod vocabulary;

use std::fs;
use std::path::Path;

use crate::random::{Purpose, generator};
use crate::scene::Scene;
use crate::{Error, Result, video};

const SIZES: std::ops::RangeInclusive<usize> = 16..=1024;

/// Says how much data to write.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// This is the side of a frame in pixels, from 16 to 1,024.
    pub size: usize,
    /// Each of the 72 captions gets this many training clips.
    pub training_clips_per_caption: usize,
    /// The seed decides each clip's position, speed, size and brightness.
    pub seed: u64,
}

impl Options {
    /// Makes options with seed 0.
    pub fn new(size: usize, training_clips_per_caption: usize) -> Self {
        Self { size, training_clips_per_caption, seed: 0 }
    }
}

/// Writes clips of 8 frames into `folder`, with the manifests `train.csv` and `test.csv` and the
/// tokenizer `text/tokenizer.json`. The test set has one further clip for each caption.
pub fn write(folder: &Path, options: &Options) -> Result<()> {
    if !SIZES.contains(&options.size) {
        let (size, least, greatest) = (options.size, SIZES.start(), SIZES.end());
        return Err(Error::new(format!(
            "cannot draw shapes at size {size}; use {least} to {greatest}"
        )));
    }
    let sets = [("train", options.training_clips_per_caption), ("test", 1)];
    for (set, (name, clips_per_caption)) in (0..).zip(sets) {
        create_folder(&folder.join(name))?;
        let mut manifest = String::from("path,caption\n");
        for take in 0..clips_per_caption {
            for (number, scene) in (0..).zip(Scene::all()) {
                let caption = scene.caption();
                let clip = format!("{name}/{}-{take}.mp4", caption.replace(' ', "-"));
                let mut random =
                    generator(options.seed, Purpose::Shapes, [set, number, take as u64]);
                let path = folder.join(&clip);
                video::write_mp4(&path, &scene.film(options.size, &mut random))
                    .map_err(|fault| unwritable(&path, fault))?;
                manifest += &format!("{clip},{caption}\n");
            }
        }
        write_text(&folder.join(format!("{name}.csv")), &manifest)?;
    }
    create_folder(&folder.join("text"))?;
    let tokenizer = vocabulary::tokenizer_json(Scene::all().map(Scene::caption));
    write_text(&folder.join("text/tokenizer.json"), &tokenizer)
}

fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|error| unwritable(path, error))
}

fn write_text(path: &Path, text: &str) -> Result<()> {
    fs::write(path, text).map_err(|error| unwritable(path, error))
}

fn unwritable(path: &Path, cause: impl std::fmt::Display) -> Error {
    Error::in_file(path, format!("cannot write: {cause}"))
}
