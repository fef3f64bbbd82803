//! Collects the clips that a few of a validation's captions find, for the run's report.

use anyhow::Result;
use baton_data::{Dataset, Location, storage};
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
    /// It is set if the clip is a segment or a member of a shard, which a path does not find.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub part: Option<Location>,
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
            let mut location = dataset.item(items[row]).ok()?.location?;
            if !storage::is_remote(&location.file) {
                location.file =
                    std::path::absolute(&location.file).ok()?.display().to_string().into();
            }
            let (path, score) = (location.path().display().to_string(), Some(scores[row]));
            let part = Some(location).filter(|it| it.member.is_some() || it.segment.is_some());
            Some(Match { path, part, rank, score, is_own: row == own })
        };
        let captions = dataset.item(items[own])?.captions;
        let caption = captions.iter().take(1).flat_map(|it| it.chars()).take(MOST_LETTERS);
        // Synthetic clips have no file.
        let clips = shown.map(found).collect::<Option<_>>();
        queries.extend(clips.map(|clips| Query { caption: caption.collect(), clips }));
    }
    Ok(queries)
}
