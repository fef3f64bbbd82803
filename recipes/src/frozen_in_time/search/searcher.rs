//! Ranks an index's rows for one query after another.
//!
//! It embeds on the CPU and measures nothing, since a query takes less time than a GPU needs to start.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use baton_data::{Dataset, Loader, Loading, Location, Tokenizer};
use baton_runtime::{Batch, Options, Pipeline, Placement, Split};
use baton_stages::frozen_in_time::weights::Inflation;
use baton_stages::frozen_in_time::{self, Tower};
use baton_trainer::bad_input;
use baton_trainer::error::OrBadInput;
use serde::{Deserialize, Serialize};
use tch::{Device, Tensor};

use super::files::needs_one_frame;
use super::index_folder::IndexFolder;
use super::rows::Videos;
use crate::frozen_in_time::architecture::with_weights;
use crate::frozen_in_time::embedding::{unit_length, values};

/// One query gains nothing from more threads.
const MOST_THREADS: usize = 8;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Text(String),
    /// This is a picture or a clip.
    Like(#[serde(serialize_with = "lossy")] PathBuf),
}

#[derive(Serialize)]
pub struct Match {
    #[serde(serialize_with = "lossy")]
    pub path: PathBuf,
    /// This is the cosine.
    pub score: f64,
    /// A segment has these, in seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub end: Option<f64>,
}

fn lossy<S: serde::Serializer>(path: &Path, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&path.to_string_lossy())
}

pub struct Searcher {
    pub index: IndexFolder,
    pub videos: Videos,
    /// Each tower is loaded when a query first needs it.
    text: Option<(Pipeline, Tokenizer)>,
    video: Option<Pipeline>,
}

impl Searcher {
    pub fn open(path: &Path) -> Result<Self> {
        let index = IndexFolder::open(path)?;
        let videos = index.videos()?;
        if videos.files.is_empty() {
            return Err(bad_input!(
                "{} holds no files yet. Run `baton index` again",
                path.display()
            ));
        }
        Ok(Self { index, videos, text: None, video: None })
    }

    /// Returns the `top` best rows, best first. Of equal scores, the earlier path wins.
    pub fn search(&mut self, query: &Query, top: usize) -> Result<Vec<Match>> {
        let wanted = match query {
            Query::Text(sentence) => self.embed_sentence(sentence)?,
            Query::Like(file) => self.embed_file(file)?,
        };
        if !wanted.iter().all(|value| value.is_finite()) {
            let (path, fix) = (self.index.path().display(), "Make the index anew");
            return Err(bad_input!(
                "{path} gives the query no finite embedding, so its copy of the model is damaged. {fix}"
            ));
        }
        let scored =
            self.videos.rows().map(|(file, row)| (dot(&row.embedding, &wanted), file, row));
        let mut ranked = Vec::from_iter(scored);
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        let best = ranked.into_iter().take(top).map(|(score, file, row)| {
            let [start, end] = [0, 1].map(|at| row.times.map(|times| times[at]));
            Match { path: self.videos.folder.join(file), score: score.into(), start, end }
        });
        Ok(best.collect())
    }

    fn embed_sentence(&mut self, sentence: &str) -> Result<Vec<f32>> {
        if sentence.trim().is_empty() {
            return Err(bad_input!("the sentence is empty. Describe the clip that you look for"));
        }
        let (pipeline, tokenizer) = match &mut self.text {
            Some(loaded) => loaded,
            unloaded => {
                let (stored, pipeline) = (&self.index.model.text, load(&self.index, Tower::Text)?);
                let tokenizer = Tokenizer::open(&self.index.tokenizer()?, stored.max_tokens)?;
                unloaded.insert((
                    pipeline,
                    stored.pad_id.into_iter().fold(tokenizer, Tokenizer::padded_with),
                ))
            }
        };
        let batch = frozen_in_time::caption_batch(&[tokenizer.encode(sentence)?])?;
        let outputs = pipeline.forward(frozen_in_time::EMBED, &[batch])?;
        Ok(unit_length(&values(&outputs[0], "text")?).collect())
    }

    /// Gives the row that the whole file would have in the index.
    fn embed_file(&mut self, file: &Path) -> Result<Vec<f32>> {
        let (model, location) = (&self.index.model, Location::from(file));
        let mut options = model.loader_options()?;
        options.loading = Loading::Lax;
        if needs_one_frame(&model.sizes()?, &location) {
            options.num_frames = 1;
        }
        let (transform, frames) = (options.transform.clone(), options.num_frames as i64);
        let pipeline = match &mut self.video {
            Some(loaded) => loaded,
            unloaded => unloaded.insert(load(&self.index, Tower::Video)?),
        };
        let dataset = Dataset::of_paths(vec![location]).context("it has one file")?;
        let loaded = Loader::new(dataset, None, options).stream(0, [0], 1).next();
        let loaded = loaded.context("the loader gave nothing")??;
        let unreadable = || bad_input!("{}: {}", file.display(), loaded.skipped[0].reason);
        let pixels = transform.normalised(loaded.sample.ok_or_else(unreadable)?.frames);
        let side = transform.input_res as i64;
        let windows =
            Tensor::f_from_slice(&pixels)?.f_view([-1, 1, frames, 3, side, side])?.unbind(0);
        let batches = windows.into_iter().map(|it| Batch::new(1).with(frozen_in_time::CLIPS, it));
        let mut sum = vec![0.0; model.text.embedding_width];
        for output in pipeline.forward(frozen_in_time::EMBED, &Vec::from_iter(batches))? {
            sum.iter_mut().zip(values(&output, "video")?).for_each(|(sum, value)| *sum += value);
        }
        Ok(unit_length(&sum).collect())
    }
}

fn load(index: &IndexFolder, tower: Tower) -> Result<Pipeline> {
    let model = frozen_in_time::tower(&index.model.sizes()?, tower)?;
    let (model, weights) = with_weights(model, &index.weights(tower)?, Inflation::Zeros)?;
    let (placement, mut options) = (Placement::balanced(&model, 1)?, Options::default());
    options.threads = num_cpus::get().min(MOST_THREADS);
    let mut pipeline = Pipeline::new(model, Split::new(placement, vec![Device::Cpu]), &options)?;
    weights.load(&mut pipeline).or_bad_input().map(|()| pipeline)
}

/// Keeps a sum for each lane, which lets the compiler vectorise it.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((left, left_rest), (right, right_rest)) =
        (left.as_chunks::<LANES>(), right.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (left, right) in left.iter().zip(right) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    sums.into_iter().chain(left_rest.iter().zip(right_rest).map(|(a, b)| a * b)).sum()
}
