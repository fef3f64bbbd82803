//! Sequences of different lengths, packed end to end so that no layer works on padding.
//!
//! Activations are `[tokens, width]`. Only libtorch's attention needs a rectangle: for it, the
//! tokens are spread over a grid as wide as the micro-batch's longest sequence, and its result is
//! packed again. The indices for that are made with the batch, so that no layer has to read a
//! length back from a GPU.

use baton_runtime::{Batch, Context};
use baton_torch_ext::kernels::{Group, Projections, Rows, grouped_attention};
use tch::{Kind, Tensor};

use crate::nn::{attention_with_dropout, rows_at};

/// What an embedding layer reads: each token's id, and its position in its sequence.
pub const ID_FIELDS: [&str; 2] = ["token_ids", "token_positions"];
/// What [`Grid::new`] reads.
pub const GRID_FIELDS: [&str; 3] = ["token_of_cell", "cell_is_token", "cell_of_token"];

/// Adds the fields of both lists. Every sequence has at least one token.
pub fn pack(batch: Batch, sequences: &[Vec<u32>]) -> Batch {
    let longest = sequences.iter().map(Vec::len).max().unwrap_or(0);
    let (mut ids, mut positions, mut cell_of_token) = (Vec::new(), Vec::new(), Vec::new());
    let (mut token_of_cell, mut cell_is_token) = (Vec::new(), Vec::new());
    for sequence in sequences {
        let first = ids.len();
        for position in 0..longest {
            let id = sequence.get(position);
            if let Some(&id) = id {
                ids.push(i64::from(id));
                positions.push(position as i64);
                cell_of_token.push(token_of_cell.len() as i64);
            }
            // An empty cell repeats the first token, which the mask then hides.
            token_of_cell.push((first + id.map_or(0, |_| position)) as i64);
            cell_is_token.push(id.is_some());
        }
    }
    let (count, longest) = (sequences.len() as i64, longest as i64);
    batch
        .with(ID_FIELDS[0], Tensor::from_slice(&ids))
        .with(ID_FIELDS[1], Tensor::from_slice(&positions))
        .with(GRID_FIELDS[0], Tensor::from_slice(&token_of_cell).view([count, longest]))
        .with(GRID_FIELDS[1], Tensor::from_slice(&cell_is_token).view([count, 1, 1, longest]))
        .with(GRID_FIELDS[2], Tensor::from_slice(&cell_of_token))
}

/// Which tokens have a query.
#[derive(Clone, Copy, PartialEq)]
pub enum Asking {
    All,
    /// Each sequence's first.
    First,
}

pub struct Grid<'a> {
    token_of_cell: &'a Tensor,
    /// `[sequences, 1, 1, longest]`, to mask keys with.
    visible: &'a Tensor,
    cell_of_token: &'a Tensor,
}

impl<'a> Grid<'a> {
    /// From the tensors of [`GRID_FIELDS`].
    pub fn new(fields: &'a [Tensor]) -> Self {
        Self { token_of_cell: &fields[0], visible: &fields[1], cell_of_token: &fields[2] }
    }

    /// The rows of `[tokens, width]` that ask.
    pub fn select(&self, packed: &Tensor, asking: Asking) -> Tensor {
        match asking {
            Asking::All => packed.shallow_clone(),
            Asking::First => rows_at(packed, &self.token_of_cell.select(1, 0)),
        }
    }

    /// Attention within each sequence, with dropout on its probabilities. Keys and values are
    /// `[tokens, width]`. The queries and the result have the rows that [`Self::select`] gives.
    pub fn attend(
        &self,
        context: &mut Context,
        projections: [&Tensor; 3],
        asking: Asking,
        heads: i64,
        dropout: f64,
    ) -> Tensor {
        let factors = (context.is_training() && dropout > 0.0).then(|| {
            let one = Tensor::ones([], (Kind::Float, projections[0].device()));
            context.dropout(&one.expand(self.probabilities(asking, heads), false), dropout)
        });
        let factors = factors.as_ref();
        grouped_attention(Projections::Apart(projections), heads, factors, || self.groups(asking))
            .unwrap_or_else(|| self.attend_on_grid(projections, asking, heads, factors))
    }

    /// Their shape on the grid.
    fn probabilities(&self, asking: Asking, heads: i64) -> [i64; 4] {
        let size = self.token_of_cell.size();
        [size[0], heads, if asking == Asking::All { size[1] } else { 1 }, size[1]]
    }

    fn groups(&self, asking: Asking) -> Vec<Group> {
        let starts =
            Vec::<i64>::try_from(self.token_of_cell.select(1, 0)).expect("they are indices");
        let ends = starts.iter().skip(1).copied().chain([self.cell_of_token.numel() as i64]);
        let group = |(sequence, (&start, end)): (usize, (&i64, i64))| {
            let keys = Rows::run(start as usize, (end - start) as usize);
            Group {
                queries: if asking == Asking::All { keys } else { Rows::run(sequence, 1) },
                keys,
            }
        };
        starts.iter().zip(ends).enumerate().map(group).collect()
    }

    fn attend_on_grid(
        &self,
        [query, key, value]: [&Tensor; 3],
        asking: Asking,
        heads: i64,
        factors: Option<&Tensor>,
    ) -> Tensor {
        let [sequences, .., longest] = self.probabilities(asking, heads);
        let spread = |packed: &Tensor| {
            let cells = rows_at(packed, self.token_of_cell);
            cells.view([sequences, longest, heads, -1]).transpose(1, 2)
        };
        let query = match asking {
            Asking::All => spread(query),
            Asking::First => query.view([sequences, heads, 1, -1]),
        };
        let mixed =
            attention_with_dropout([&query, &spread(key), &spread(value)], self.visible, factors);
        let cells = mixed.transpose(1, 2).flatten(2, 3).flatten(0, 1);
        if asking == Asking::All { rows_at(&cells, self.cell_of_token) } else { cells }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn the_kernel_gives_the_values_and_gradients_of_the_grid() {
        let batch = pack(Batch::new(3), &[vec![7; 3], vec![7; 11], vec![7]]);
        let fields = GRID_FIELDS.map(|name| batch.field(name).unwrap().shallow_clone());
        let (grid, heads) = (Grid::new(&fields), 2);
        let wave = |shape: &[i64]| {
            (Tensor::arange(shape.iter().product::<i64>(), tch::kind::FLOAT_CPU) * 1.7)
                .sin()
                .view(shape)
        };
        for asking in [Asking::All, Asking::First] {
            let dropped = wave(&grid.probabilities(asking, heads)).relu();
            for factors in [None, Some(&dropped)] {
                let [by_kernel, on_grid] = [true, false].map(|use_kernel| {
                    let qkv = wave(&[3, 15, 16]).set_requires_grad(true);
                    let parts = [&grid.select(&qkv.get(0), asking), &qkv.get(1), &qkv.get(2)];
                    let mixed = match use_kernel {
                        true => {
                            grouped_attention(Projections::Apart(parts), heads, factors, || {
                                grid.groups(asking)
                            })
                            .unwrap()
                        }
                        false => grid.attend_on_grid(parts, asking, heads, factors),
                    };
                    (&mixed * wave(&mixed.size())).sum(None).backward();
                    (mixed, qkv.grad())
                });
                assert!(by_kernel.0.allclose(&on_grid.0, 1e-5, 1e-6, false));
                assert!(by_kernel.1.allclose(&on_grid.1, 1e-5, 1e-6, false));
            }
        }
    }
}
