//! Loads captioned videos, for an auto-encoder to turn into latents.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use baton_data::frames::{Decoded, Size};
use baton_data::text::Lines;
use baton_data::{
    Dataset, DroppedRow, Fingerprint, Result, Skipped, Source, Split, Stream, frames, storage,
};

use super::{Prefetch, generated, has_ending, list};

const NO_CAPTION: &str = "it has no caption. Give it a `description` tag or a .txt file of the \
    same name, or name a table with the columns path and caption";

/// Holds videos or images, each with a caption.
#[derive(Debug, Clone)]
pub struct Videos(Arc<Items>);

#[derive(Debug)]
enum Items {
    /// Each video comes with its caption's file, if it has one.
    Folder(Vec<(PathBuf, Option<PathBuf>)>),
    Table(Dataset),
    Generated(usize),
}

/// Holds some frames of a video.
#[derive(Debug, Clone, PartialEq)]
pub struct Clip {
    /// This is the file's name without its ending, or a generated clip's caption.
    pub name: String,
    /// The caption is never blank.
    pub caption: String,
    /// The frames follow one another.
    pub frames: Vec<f32>,
}

impl Videos {
    /// Lists the videos of a folder, or of a manifest, whose paths are relative to its own folder.
    ///
    /// In a folder, a video's caption is the text file of the same name, else its `description` tag.
    /// In a manifest it is the first.
    pub fn open(path: &Path) -> Result<Self> {
        frames::check_media_support()?;
        if let (true, Some(folder), Some(name)) =
            (has_ending(path, "csv tsv jsonl json"), path.parent(), path.file_name())
        {
            let source = Source::Manifest { data_dir: folder.to_owned(), manifest: name.into() };
            let dataset = Dataset::open(&source, Split::Inference)?;
            if dataset.unused_times().is_some() {
                let table = path.display();
                tracing::warn!("{table} has `start` and `end`, but this model takes whole videos");
            }
            return Ok(Self(Items::Table(dataset).into()));
        }
        let (videos, mut others) = list(path, baton_data::media::ENDINGS)?;
        if videos == [path] {
            let beside = path.with_extension("txt");
            others.extend(storage::exists(&beside).is_ok_and(|exists| exists).then_some(beside));
        }
        let texts = others.into_iter().filter(|file| has_ending(file, "txt"));
        let texts: HashMap<_, _> = texts.map(|file| (file.with_extension(""), file)).collect();
        let with_text = |video: PathBuf| {
            let text = texts.get(&video.with_extension("")).or(texts.get(&video)).cloned();
            (video, text)
        };
        Ok(Self(Items::Folder(videos.into_iter().map(with_text).collect()).into()))
    }

    /// Returns the clips of [`Examples::generated`](super::Examples::generated).
    pub fn generated(count: usize) -> Self {
        Self(Items::Generated(count).into())
    }

    /// Returns the number of videos.
    #[expect(clippy::len_without_is_empty, reason = "a set is never empty")]
    pub fn len(&self) -> usize {
        match &*self.0 {
            Items::Folder(files) => files.len(),
            Items::Table(dataset) => dataset.len(),
            Items::Generated(count) => *count,
        }
    }

    /// Hashes the videos' names and a table's captions, in order, and the lengths of local files.
    pub fn fingerprint(&self) -> Fingerprint {
        let length = |file: &Path| file.metadata().map_or(0, |file| file.len()).to_le_bytes();
        match &*self.0 {
            Items::Folder(files) => {
                let files = files.iter().flat_map(|(video, text)| [video].into_iter().chain(text));
                files.fold(Fingerprint::default(), |all, file| {
                    all.with(file.file_name().unwrap_or_default().as_encoded_bytes())
                        .with(length(file))
                })
            }
            Items::Table(dataset) => {
                let files = dataset.items().filter_map(|item| item.ok()?.location);
                files.fold(dataset.fingerprint(), |all, it| all.with(length(&it.file)))
            }
            Items::Generated(count) => Fingerprint::of(count.to_string()),
        }
    }

    /// Returns the rows of a manifest that lack a path or a caption.
    pub fn dropped_rows(&self) -> &[DroppedRow] {
        if let Items::Table(dataset) = &*self.0 { dataset.dropped_rows() } else { &[] }
    }

    /// Yields each video's clip in order, or why it cannot be used. A clip has the middle frame of
    /// each of `most` equal parts of its video, or all frames of a shorter one.
    pub fn clips(
        &self,
        size: Size,
        most: usize,
        prefetch: Prefetch,
    ) -> Stream<std::result::Result<Clip, Skipped>> {
        let items = self.0.clone();
        let choose = move |frames: usize| {
            let parts = most.min(frames);
            Vec::from_iter((0..parts).map(|part| (2 * part + 1) * frames / (2 * parts)))
        };
        prefetch.stream(0..self.len(), move |item| {
            let (path, caption) = match &*items {
                Items::Folder(files) => (files[item].0.clone(), caption(&files[item])?),
                Items::Table(dataset) => {
                    let item = dataset.item(item)?;
                    let path = item.location.map(|location| location.file).unwrap_or_default();
                    (path, Ok(item.captions.into_iter().next()))
                }
                Items::Generated(_) => {
                    let (caption, images) = generated::clip(item, size);
                    let chosen = choose(images.len()).into_iter();
                    let frames = chosen.flat_map(|frame| frames::fitted(&images[frame], size));
                    let name = caption.clone();
                    return Ok(Ok(Clip { name, caption, frames: frames.collect() }));
                }
            };
            let name = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            let clip = match caption {
                Ok(Some(caption)) if !caption.trim().is_empty() => {
                    frames::read(&path, size, &choose)?.map(|frames| Clip { name, caption, frames })
                }
                Ok(_) => Err(NO_CAPTION.to_owned()),
                Err(reason) => Err(reason),
            };
            Ok(clip.map_err(|reason| Skipped { path, reason }))
        })
    }
}

/// Returns a video's caption, from its text file or else its tag. The file's lines are joined with
/// spaces.
fn caption((video, text): &(PathBuf, Option<PathBuf>)) -> Result<Decoded<Option<String>>> {
    let Some(text) = text else { return frames::description(video) };
    let (mut lines, mut words) = (Lines::open(text)?, Vec::new());
    loop {
        match lines.next_line() {
            Ok(Some(line)) => words.extend(line.split_whitespace().map(str::to_owned)),
            Ok(None) if words.is_empty() => return frames::description(video),
            Ok(None) => return Ok(Ok(Some(words.join(" ")))),
            Err(error) => return Ok(Err(error.to_string())),
        }
    }
}
