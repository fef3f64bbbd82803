//! Sentences as the fields of a micro-batch.
//!
//! Tokens are packed by step, with no padding: the first token of every sentence, then the second
//! of those that have one, and so on. Sentences are ranked from the longest, so the rows of a step
//! are the first rows of the step before. Activations are `[tokens, width]` in that order.

use std::cmp::Reverse;

use baton_runtime::Batch;
use tch::Tensor;

use super::{END, Pair, START};

/// This field `[source tokens]` has the ids that the encoder reads.
pub const SOURCE_IDS: &str = "source_ids";
/// This field has the number of rows of each step. Like [`TARGET_STEPS`] it stays on the host, which
/// runs the loop.
pub const SOURCE_STEPS: &str = "source_steps";
/// This field `[source tokens]` has, for each token, the one that is as far from its sentence's end as
/// this one is from its start.
pub const SOURCE_MIRROR: &str = "source_mirror";
/// This field `[sentences, longest source]` has the token in each cell, with the sentences in the
/// decoder's order.
pub const MEMORY_CELLS: &str = "memory_cells";
/// This field `[sentences, 1, longest source]` is zero, or minus infinity past a sentence's end.
pub const MEMORY_MASK: &str = "memory_mask";
/// This field `[target tokens]` has what the decoder reads.
pub const TARGET_IDS: &str = "target_ids";
pub const TARGET_STEPS: &str = "target_steps";
/// This field `[target tokens]` has what the decoder should answer.
pub const LABELS: &str = "labels";

pub struct Packing {
    /// This lists the sentences, from the longest.
    order: Vec<usize>,
    /// This lists, for each sentence, the rows of its tokens.
    rows: Vec<Vec<usize>>,
    steps: Vec<i64>,
}

impl Packing {
    /// Packs the targets. The decoder reads `<S>` and the pieces, and answers with the pieces and
    /// `</S>`.
    pub fn of_targets(pairs: &[Pair]) -> Self {
        Self::new(pairs.iter().map(|[_, target]| target.len() + 1).collect())
    }

    fn new(lengths: Vec<usize>) -> Self {
        let mut order: Vec<_> = (0..lengths.len()).collect();
        order.sort_by_key(|&sentence| Reverse(lengths[sentence]));
        let (mut rows, mut steps, mut first) = (vec![Vec::new(); lengths.len()], Vec::new(), 0);
        for step in 0..lengths.iter().copied().max().unwrap_or(0) {
            let count = order.partition_point(|&sentence| lengths[sentence] > step);
            for (rank, &sentence) in order[..count].iter().enumerate() {
                rows[sentence].push(first + rank);
            }
            steps.push(count as i64);
            first += count;
        }
        Self { order, rows, steps }
    }

    /// Picks a sentence's values, out of one for each token.
    pub fn unpack<T: Copy>(&self, packed: &[T], sentence: usize) -> Vec<T> {
        self.rows[sentence].iter().map(|&row| packed[row]).collect()
    }

    /// Puts values into packed order. `values` gives one for each token of a sentence.
    fn pack<I: Iterator<Item = i64>>(&self, values: impl Fn(usize) -> I) -> Tensor {
        let mut packed = vec![0; self.steps.iter().sum::<i64>() as usize];
        for (sentence, rows) in self.rows.iter().enumerate() {
            rows.iter().zip(values(sentence)).for_each(|(&row, value)| packed[row] = value);
        }
        Tensor::from_slice(&packed)
    }
}

/// Adds both sides' fields, for a decoder that is shown the whole target.
pub fn with_pairs(batch: Batch, pairs: &[Pair]) -> Batch {
    let packing = Packing::of_targets(pairs);
    let marked = |sentence: usize| marked(&pairs[sentence][1]);
    let sources: Vec<_> = packing.order.iter().map(|&pair| pairs[pair][0].as_slice()).collect();
    with_sources(batch, &sources)
        .with(TARGET_IDS, packing.pack(marked))
        .with(TARGET_STEPS, Tensor::from_slice(&packing.steps))
        .with(LABELS, packing.pack(|sentence| marked(sentence).skip(1)))
}

/// Adds what the encoder and the attention read. `sources` are in the order of the decoder's rows.
pub fn with_sources(batch: Batch, sources: &[&[u32]]) -> Batch {
    let packing = Packing::new(sources.iter().map(|source| source.len() + 2).collect());
    let (count, longest) = (sources.len() as i64, packing.steps.len());
    let (mut cells, mut mask) = (Vec::new(), Vec::new());
    for rows in &packing.rows {
        for step in 0..longest {
            // An empty cell repeats the first token, which the mask then hides.
            cells.push(*rows.get(step).unwrap_or(&rows[0]) as i64);
            mask.push(if step < rows.len() { 0.0 } else { f32::NEG_INFINITY });
        }
    }
    let mirror = |sentence: usize| packing.rows[sentence].iter().rev().map(|&row| row as i64);
    batch
        .with(SOURCE_IDS, packing.pack(|sentence| marked(sources[sentence])))
        .with(SOURCE_STEPS, Tensor::from_slice(&packing.steps))
        .with(SOURCE_MIRROR, packing.pack(mirror))
        .with(MEMORY_CELLS, Tensor::from_slice(&cells).view([count, longest as i64]))
        .with(MEMORY_MASK, Tensor::from_slice(&mask).view([count, 1, longest as i64]))
}

fn marked(pieces: &[u32]) -> impl Iterator<Item = i64> {
    [&START].into_iter().chain(pieces).chain([&END]).map(|&id| i64::from(id))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_side_is_packed_in_its_own_order_and_the_memory_follows_the_targets() {
        let batch = with_pairs(Batch::new(2), &[[vec![4, 5], vec![6]], [vec![7], vec![8, 9]]]);
        let field = |name| Vec::<i64>::try_from(batch.field(name).unwrap().view([-1])).unwrap();
        assert_eq!(field(SOURCE_STEPS), [2, 2, 2, 1]);
        assert_eq!(field(SOURCE_IDS), [2, 2, 4, 7, 5, 1, 1]);
        assert_eq!(field(SOURCE_MIRROR), [6, 5, 4, 3, 2, 1, 0]);
        assert_eq!(field(MEMORY_CELLS), [1, 3, 5, 1, 0, 2, 4, 6]);
        assert_eq!(field(TARGET_STEPS), [2, 2, 1]);
        assert_eq!(field(TARGET_IDS), [2, 2, 8, 6, 9]);
        assert_eq!(field(LABELS), [8, 6, 9, 1, 1]);
    }
}
