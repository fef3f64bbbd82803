//! Collects the clips that a few of a validation's captions find, for the run's report.

use anyhow::Result;
use baton_data::{Dataset, storage};
use serde::{Deserialize, Serialize};
use tch::Tensor;

const CAPTIONS: usize = 8;
const BEST: usize = 3;
const MOST_LETTERS: usize = 500;

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub caption: String,
    /// The best few clips come first, in order. The caption's own clip follows, unless it is among them.
    pub clips: Vec<Match>,
}

#[derive(Serialize, Deserialize)]
pub struct Match {
    pub path: String,
    /// The best clip has rank 1.
    pub rank: usize,
    /// This is the cosine, or `None` if that is not a number.
    pub score: Option<f32>,
    pub is_own: bool,
}

/// Ranks the clips for a few captions, which are taken at even distances, whatever their scores. Row
/// `i` of `text` and of `video` is that of the dataset's item `items[i]`.
pub fn of_some_captions(
    dataset: &Dataset,
    items: &[usize],
    text: &Tensor,
    video: &Tensor,
) -> Result<Vec<Query>> {
    let mut queries = Vec::new();
    for own in (0..items.len()).step_by(items.len().div_ceil(CAPTIONS)) {
        let scores = Vec::<f32>::try_from(video.f_mv(&text.f_get(own as i64)?)?)?;
        let mut order: Vec<_> = (0..items.len()).collect();
        // A tie is no win.
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]).then((a == own).cmp(&(b == own))));
        let shown = (1..).zip(order).filter(|&(rank, row)| rank <= BEST || row == own);
        let found = |(rank, row): (usize, usize)| {
            let path = dataset.path(items[row])?;
            let path =
                if storage::is_remote(&path) { path } else { std::path::absolute(path).ok()? };
            let (path, score) = (path.display().to_string(), Some(scores[row]));
            Some(Match { path, rank, score, is_own: row == own })
        };
        let caption = dataset.captions(items[own]).take(1).flat_map(str::chars).take(MOST_LETTERS);
        // Synthetic clips have no file.
        let clips = shown.map(found).collect::<Option<_>>();
        queries.extend(clips.map(|clips| Query { caption: caption.collect(), clips }));
    }
    Ok(queries)
}
