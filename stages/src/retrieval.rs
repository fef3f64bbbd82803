//! Text-to-video and video-to-text retrieval metrics.

use std::collections::HashMap;
use std::hash::Hash;

use baton_runtime::{Error, Result};
use tch::Tensor;

/// At most this many scores are held at once.
const BLOCK_SCORES: usize = 1 << 22;

/// This says how a wrong answer that scores exactly as much as the right one counts.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ties {
    /// A tie counts as half a place, in both directions.
    Averaged,
    /// A tie counts as half a place from video to text, and not at all from text to video. A model that
    /// gives every video the same embedding then scores 100.
    Published,
}

impl Ties {
    /// Returns the places that a tie costs from text to video.
    fn cost(self) -> f64 {
        if self == Self::Published { 0.0 } else { 0.5 }
    }
}

/// These are the metrics of both directions.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Scores {
    /// Each caption looks for its video.
    pub text_to_video: Metrics,
    /// Each video looks for any of its captions.
    pub video_to_text: Metrics,
}

/// These are the figures of one direction.
#[derive(Debug, Clone, PartialEq)]
pub struct Metrics([f64; 7]);

impl Metrics {
    /// These are the published names: recall in percent, then median and mean rank from 1.
    pub const NAMES: [&str; 7] =
        ["R1", "R5", "R10", "R50", "MedR", "MeanR", "geometric_mean_R1-R5-R10"];

    /// Yields each figure with its name, in the order of [`Self::NAMES`].
    pub fn iter(&self) -> impl Iterator<Item = (&'static str, f64)> + use<> {
        Self::NAMES.into_iter().zip(self.0)
    }

    /// Returns the metrics with the original trainer's geometric mean, which is 0 if any recall is.
    /// Otherwise each recall counts as at least 0.1, as in Graphcore's.
    pub fn with_plain_mean(mut self) -> Self {
        self.0[6] = self.0[..3].iter().product::<f64>().cbrt();
        self
    }

    /// Computes the metrics of ranks that count from 0.
    fn of(mut ranks: Vec<f64>) -> Self {
        ranks.sort_by(f64::total_cmp);
        let count = ranks.len();
        let percent = |hits: usize| 100.0 * hits as f64 / count as f64;
        // A tie for first place is not a hit at 1, though it is below 1.
        let r1 = percent(ranks.partition_point(|&rank| rank == 0.0));
        let [r5, r10, r50] =
            [5.0, 10.0, 50.0].map(|k| percent(ranks.partition_point(|&rank| rank < k)));
        let median = (ranks[(count - 1) / 2] + ranks[count / 2]) / 2.0;
        let mean = ranks.iter().sum::<f64>() / count as f64;
        let geometric = [r1, r5, r10].map(|recall| recall.max(0.1)).iter().product::<f64>().cbrt();
        Self([r1, r5, r10, r50, median + 1.0, mean + 1.0, geometric])
    }
}

/// Scores both directions, ranking by the dot product of rows, which for rows of unit length is the
/// cosine.
///
/// `text` holds the first video's captions, then the second's, and so on: `caption_counts` of each.
pub fn score(
    text: &Tensor,
    video: &Tensor,
    caption_counts: &[usize],
    ties: Ties,
) -> Result<Scores> {
    let videos_of_captions = owners(text, video, caption_counts)?;
    let mut captions_of_videos = vec![Vec::new(); caption_counts.len()];
    (0..).zip(&videos_of_captions).for_each(|(row, &video)| captions_of_videos[video].push(row));
    let own_video = |row: usize| std::slice::from_ref(&videos_of_captions[row]);
    Ok(Scores {
        text_to_video: Metrics::of(ranks(text, video, own_video, ties.cost(), false)?),
        video_to_text: Metrics::of(ranks(video, text, |it| &captions_of_videos[it], 0.5, false)?),
    })
}

/// Scores as [`score`] does, but equal `captions` are one caption, which all of their videos match.
///
/// Each row of `text` looks for any such video. Each video chooses among the distinct captions, so with
/// class labels its recall is the accuracy of a classifier.
pub fn score_with_matches(
    text: &Tensor,
    video: &Tensor,
    caption_counts: &[usize],
    captions: &[impl Hash + Eq],
    ties: Ties,
) -> Result<Scores> {
    let owners = owners(text, video, caption_counts)?;
    if captions.len() != owners.len() {
        return Err(Error::Invalid("each row of the text needs its caption".to_owned()));
    }
    let (mut numbers, mut first_rows, mut videos) = (HashMap::new(), Vec::new(), Vec::new());
    let mut of_videos = vec![Vec::new(); caption_counts.len()];
    for (row, (caption, owner)) in (0_i64..).zip(captions.iter().zip(owners)) {
        let number = *numbers.entry(caption).or_insert_with(|| {
            first_rows.push(row);
            videos.push(Vec::new());
            videos.len() - 1
        });
        if !of_videos[owner].contains(&number) {
            of_videos[owner].push(number);
            videos[number].push(owner);
        }
    }
    let distinct = text.f_index_select(0, &Tensor::f_from_slice(&first_rows)?)?;
    let of_distinct = ranks(&distinct, video, |number| &videos[number], ties.cost(), true)?;
    let of_rows = captions.iter().map(|caption| of_distinct[numbers[caption]]);
    Ok(Scores {
        text_to_video: Metrics::of(of_rows.collect()),
        video_to_text: Metrics::of(ranks(video, &distinct, |it| &of_videos[it], 0.5, true)?),
    })
}

/// Returns the video of each row of `text`.
fn owners(text: &Tensor, video: &Tensor, caption_counts: &[usize]) -> Result<Vec<usize>> {
    let (captions, videos) = (text.size2()?.0 as usize, video.size2()?.0 as usize);
    let counted =
        caption_counts.len() == videos && caption_counts.iter().sum::<usize>() == captions;
    if videos == 0 || !counted || caption_counts.contains(&0) {
        return Err(Error::Invalid("retrieval needs videos that each have a caption".to_owned()));
    }
    Ok((0..).zip(caption_counts).flat_map(|(video, &count)| vec![video; count]).collect())
}

/// Returns the original trainer's validation loss: the mean, over batches of `batch_size` pairs of unit
/// rows, of the cross-entropies of both directions added up.
pub fn validation_loss(
    text: &Tensor,
    video: &Tensor,
    batch_size: usize,
    temperature: f64,
) -> Result<f64> {
    let [texts, videos] = [text, video].map(|rows| rows.f_split(batch_size as i64, 0));
    let (texts, mut sum) = (texts?, 0.0);
    for (text, video) in texts.iter().zip(videos?) {
        let logits = text.f_mm(&video.tr())? / temperature;
        let both_ways = logits.log_softmax(0, None) + logits.log_softmax(1, None);
        sum -= both_ways.diag(0).mean(None).double_value(&[]);
    }
    Ok(sum / texts.len() as f64)
}

/// Returns, per query, the rank of the best of its right answers. A score that is NaN comes last.
/// With `only_wrong_tie`, a right answer that scores as much as the best is no tie.
fn ranks<'a>(
    queries: &Tensor,
    answers: &Tensor,
    right: impl Fn(usize) -> &'a [usize],
    tie_cost: f64,
    only_wrong_tie: bool,
) -> Result<Vec<f64>> {
    let columns = answers.size()[0] as usize;
    let mut ranks = Vec::new();
    let mut scores = Vec::<f32>::new();
    for block in queries.f_split((BLOCK_SCORES / columns).max(1) as i64, 0)? {
        let products = block.f_mm(&answers.tr())?;
        scores.resize(products.numel(), 0.0);
        products.f_copy_data(&mut scores, products.numel())?;
        for row in scores.chunks(columns) {
            let of_right = right(ranks.len()).iter().map(|&answer| row[answer]);
            let best = of_right.clone().fold(f32::NAN, f32::max);
            let own = if only_wrong_tie { of_right.filter(|&it| it == best).count() } else { 1 };
            // Counts as wide as the scores let the compiler vectorise this.
            let (above, level) = row.iter().fold((0_u32, 0_u32), |(above, level), &score| {
                (above + u32::from(score > best), level + u32::from(score == best))
            });
            ranks.push(match level {
                0 => columns as f64,
                level => f64::from(above) + tie_cost * f64::from(level - own as u32),
            });
        }
    }
    Ok(ranks)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn r1_and_median(embeddings: &Tensor, ties: Ties) -> (f64, f64) {
        let Metrics(figures) = score(embeddings, embeddings, &[1; 9], ties).unwrap().text_to_video;
        (figures[0], figures[4])
    }

    #[test]
    fn a_collapsed_model_scores_100_only_under_the_published_rule() {
        let same = Tensor::ones([9, 4], tch::kind::FLOAT_CPU);
        assert_eq!(r1_and_median(&same, Ties::Published), (100.0, 1.0));
        assert_eq!(r1_and_median(&same, Ties::Averaged), (0.0, 5.0));
    }

    #[test]
    fn only_graphcores_geometric_mean_has_a_floor() {
        let metrics = Metrics::of(vec![1.0, 7.0]);
        assert!((metrics.0[6] - 500_f64.cbrt()).abs() < 1e-12);
        assert_eq!(metrics.with_plain_mean().0[6], 0.0);
        let plain = Metrics::of(vec![0.0, 7.0]).with_plain_mean();
        assert!((plain.0[6] - 250_000_f64.cbrt()).abs() < 1e-12);
    }

    #[test]
    fn ranks_are_right_in_every_block() {
        const PAIRS: usize = 3000;
        const { assert!(PAIRS * PAIRS > 2 * BLOCK_SCORES) };
        // A query at q scores the answer at a with 2qa - a², so the nearest wins. All is exact in f32.
        let places = || (0..PAIRS as i32).map(|place| place - PAIRS as i32 / 2);
        let miss = |place: i32| place.rem_euclid(7) * if place < 0 { 1 } else { -1 };
        let queries: Vec<_> = places().map(|at| [2.0 * (at + miss(at)) as f32, -1.0]).collect();
        let answers: Vec<_> = places().map(|at| [at as f32, (at * at) as f32]).collect();
        let [queries, answers] = [queries, answers].map(|rows| Tensor::from_slice2(&rows));
        let right = Vec::from_iter((0..PAIRS).map(|pair| [pair]));
        // A miss by m has 2m - 1 nearer answers, and one as near.
        let expected = places().map(|at| (2.0 * f64::from(miss(at).abs()) - 0.5).max(0.0));
        let ranks = ranks(&queries, &answers, |query| &right[query], 0.5, false).unwrap();
        assert_eq!(ranks, Vec::from_iter(expected));
    }

    #[test]
    fn with_matches_class_labels_score_as_a_classifier_does() {
        let labels = [0_i64, 1, 2, 0, 1, 2, 0, 1];
        let text = Tensor::from_slice(&labels).one_hot(3).to_kind(tch::Kind::Float);
        let r1 = |video: &Tensor| {
            let scores =
                score_with_matches(&text, video, &[1; 8], &labels, Ties::Averaged).unwrap();
            [scores.text_to_video.0[0], scores.video_to_text.0[0], scores.video_to_text.0[5]]
        };
        assert_eq!(r1(&text), [100.0, 100.0, 1.0]);
        assert_eq!(score(&text, &text, &[1; 8], Ties::Averaged).unwrap().text_to_video.0[0], 0.0);
        // One video of the first class looks more like the third than that one's own two do.
        let video = text.copy();
        video.get(0).copy_(&Tensor::from_slice(&[0.5_f32, 0.0, 2.0]));
        assert_eq!(r1(&video), [75.0, 87.5, 1.125]);
    }

    #[test]
    fn embeddings_that_are_not_numbers_never_score() {
        let broken = Tensor::full([9, 4], f64::NAN, tch::kind::FLOAT_CPU);
        assert_eq!(r1_and_median(&broken, Ties::Published), (0.0, 10.0));
    }
}
