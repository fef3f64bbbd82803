//! Attention within each attention group's rows, read and written where they lie.
//!
//! Nothing is saved but the inputs: the backward pass works the probabilities out again.

mod block;
mod products;

use std::ops::Range;

use block::{Block, Operands};
use tch::Tensor;

use super::lanes::LANES;
use super::parts::Parts;
use super::{Matrix, backward, empty, rows_and_width, serves};
use crate::kernels::{AttentionGroup, Projections, with_last};

/// The scores of this many queries are held at once.
const MOST_QUERIES: usize = 60;

pub fn attention(
    projections: Projections<&Tensor>,
    heads: i64,
    factors: Option<&Tensor>,
    groups: impl FnOnce() -> Vec<AttentionGroup>,
) -> Option<Tensor> {
    let inputs = match &projections {
        Projections::Joined(joined) => std::slice::from_ref(joined),
        Projections::Apart(apart) => apart,
    };
    let (heads, row_width) = (heads as usize, rows_and_width(&inputs[0].size()).1);
    let head = row_width * inputs.len() / 3 / heads;
    if !serves(inputs.iter().copied().chain(factors)) || !head.is_multiple_of(LANES) {
        return None;
    }
    let inputs: Vec<_> = inputs.iter().map(|input| input.contiguous()).collect();
    let job = Job::new(&inputs, [heads, head], factors, groups());
    let output = empty(&with_last(inputs[0].size(), job.width() as i64)).zero_();
    let to = Matrix::of(&output, job.width());
    // SAFETY: the output has a row for each query.
    job.for_each_block(|block, column| unsafe { block.forward(to.at(0, column)) });

    let inputs: Vec<_> = inputs.iter().collect();
    if backward::is_wanted(&inputs) {
        let reads: Vec<_> = inputs.iter().copied().chain(factors).collect();
        backward::set(&output, &inputs, &reads, move |gradient| {
            let results: Vec<_> = job.inputs.iter().map(Tensor::zeros_like).collect();
            let (from, to) = (Matrix::of(gradient, job.width()), job.operands(&results));
            // SAFETY: the results are shaped as the inputs, and the gradient as the output.
            job.for_each_block(|block, column| unsafe {
                block.backward(from.at(0, column), to.at(column));
            });
            results
        });
    }
    Some(output)
}

/// A job holds arguments that were checked against each other.
struct Job {
    /// There are one or three inputs, all contiguous.
    inputs: Vec<Tensor>,
    factors: Option<Tensor>,
    groups: Vec<AttentionGroup>,
    heads: usize,
    head: usize,
    /// These are the most queries and the most keys in an attention group.
    most: [usize; 2],
    /// This counts the pairs of a query and a key that it sees.
    pairs: usize,
}

impl Job {
    fn new(
        inputs: &[Tensor],
        [heads, head]: [usize; 2],
        factors: Option<&Tensor>,
        groups: Vec<AttentionGroup>,
    ) -> Self {
        let sizes: Vec<_> = inputs.iter().map(|input| rows_and_width(&input.size())).collect();
        let fits = |&(_, width): &(usize, usize)| width * sizes.len() == 3 * heads * head;
        assert!(sizes.iter().all(fits), "rows of {sizes:?} are not made of {heads} heads");
        let key_rows = sizes.iter().rev().take(2).map(|size| size.0).min().unwrap_or(0);
        let (mut most, mut pairs) = ([0, 0], 0);
        for AttentionGroup { queries, keys } in &groups {
            let within =
                queries.iter().all(|row| row < sizes[0].0) && keys.iter().all(|row| row < key_rows);
            let [queries, keys] = [queries, keys].map(|rows| rows.iter().count());
            assert!(within && keys > 0, "a group has no keys, or rows that the tensors lack");
            (most, pairs) = ([most[0].max(queries), most[1].max(keys)], pairs + queries * keys);
        }
        if let Some(factors) = factors {
            assert_eq!(
                factors.size(),
                [groups.len(), heads, most[0], most[1]].map(|size| size as i64)
            );
        }
        let inputs = inputs.iter().map(Tensor::detach).collect();
        let factors = factors.map(|factors| factors.detach().contiguous());
        Self { inputs, factors, groups, heads, head, most, pairs }
    }

    fn width(&self) -> usize {
        self.heads * self.head
    }

    /// Returns the operands in the inputs, or in tensors shaped like them.
    fn operands(&self, tensors: &[Tensor]) -> Operands {
        let [queries, keys, values] = [0, 1, 2].map(|part| match tensors {
            [joined] => Matrix::of(joined, 3 * self.width()).at(0, part * self.width()),
            _ => Matrix::of(&tensors[part], self.width()),
        });
        Operands { queries, keys, values }
    }

    /// Gives `body` each block with its head's first column. Threads share out the heads, so no two
    /// write to one place, and every sum is taken in the attention groups' order.
    fn for_each_block(&self, body: impl Fn(&Block, usize) + Sync) {
        let &Self { ref groups, heads, head, most: [most_queries, most_keys], .. } = self;
        let parts = Parts::new(heads, 4 * self.pairs * head);
        let floats = most_queries.min(MOST_QUERIES) * most_keys.next_multiple_of(LANES);
        let memory = empty(&[2 * parts.count as i64, floats as i64]);
        let (scratch, inputs) = (Matrix::of(&memory, floats), self.operands(&self.inputs));
        let factors = self.factors.as_ref().map(|factors| Matrix::of(factors, most_keys));
        parts.run(|part, own_heads: Range<usize>| {
            let (mut queries, mut keys) = (Vec::new(), Vec::new());
            for (number, group) in groups.iter().enumerate() {
                queries.splice(.., group.queries.iter());
                keys.splice(.., group.keys.iter());
                let width = keys.len().next_multiple_of(LANES);
                let scratch =
                    [0, 1].map(|half| Matrix::dense(scratch.address(2 * part + half, 0), width));
                for index in own_heads.clone() {
                    for (chunk, queries) in queries.chunks(MOST_QUERIES).enumerate() {
                        let first = (number * heads + index) * most_queries + chunk * MOST_QUERIES;
                        let factors = factors.map(|factors| factors.at(first, 0));
                        let inputs = inputs.at(index * head);
                        body(
                            &Block { inputs, head, queries, keys: &keys, factors, scratch },
                            index * head,
                        );
                    }
                }
            }
        });
    }
}
