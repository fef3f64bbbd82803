//! Sequences of different lengths, packed end to end so that no layer works on padding.
//!
//! Activations are `[tokens, width]`. Only attention needs a rectangle: it spreads the tokens over
//! a grid as wide as the micro-batch's longest sequence, and packs its result again. The indices
//! for that are made with the batch, so that no layer has to read a length back from a GPU.

use baton_runtime::Batch;
use tch::Tensor;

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

pub struct Grid<'a> {
    token_of_cell: &'a Tensor,
    /// `[sequences, 1, 1, longest]`, to mask keys with.
    pub visible: &'a Tensor,
    cell_of_token: &'a Tensor,
}

impl<'a> Grid<'a> {
    /// From the tensors of [`GRID_FIELDS`].
    pub fn new(fields: &'a [Tensor]) -> Self {
        Self { token_of_cell: &fields[0], visible: &fields[1], cell_of_token: &fields[2] }
    }

    /// `[tokens, width]` to `[sequences, heads, longest, head]`.
    pub fn spread(&self, packed: &Tensor, heads: i64) -> Tensor {
        let cells = packed.index_select(0, &self.token_of_cell.view([-1]));
        let size = self.token_of_cell.size();
        cells.view([size[0], size[1], heads, -1]).transpose(1, 2)
    }

    /// The inverse of [`Self::spread`].
    pub fn pack(&self, spread: &Tensor) -> Tensor {
        spread.transpose(1, 2).flatten(2, 3).flatten(0, 1).index_select(0, self.cell_of_token)
    }

    /// `[tokens, width]` to `[sequences, width]`.
    pub fn first_tokens(&self, packed: &Tensor) -> Tensor {
        packed.index_select(0, &self.token_of_cell.select(1, 0))
    }
}
