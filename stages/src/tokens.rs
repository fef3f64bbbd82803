//! Sequences of different lengths, packed end to end so that no layer works on padding.
//!
//! Activations are `[tokens, width]`. Only libtorch's attention needs a rectangle: for it, the
//! tokens are spread over a grid as wide as the micro-batch's longest sequence, and its result is
//! packed again. The indices for that are made with the batch, so that no layer has to read a
//! length back from a GPU.

use baton_runtime::{Batch, Context};
use baton_torch_ext::kernels::{
    AttentionGroup, Projections, Rows, attention_can_drop, grouped_attention,
};
use tch::{Kind, Tensor};

use crate::nn::{Dropout, attention_with_dropout, rows_at};

/// An embedding layer reads these fields `[tokens]`: each token's id, and its position in its sequence.
pub const ID_FIELDS: [&str; 2] = ["token_ids", "token_positions"];
/// An encoder's block reads these fields after its input. They say where the sequences lie among the
/// tokens.
pub const GRID_FIELDS: [&str; 3] = ["token_of_cell", "cell_is_token", "cell_of_token"];

/// Adds the [`ID_FIELDS`] and the [`GRID_FIELDS`] of these sequences of ids to a batch. Every sequence
/// must have at least one token.
///
/// ```
/// use baton_runtime::Batch;
/// use baton_stages::tokens::{ID_FIELDS, pack};
///
/// let batch = pack(Batch::new(2), &[vec![7, 8, 9], vec![4]]);
/// let [ids, positions] = ID_FIELDS.map(|name| Vec::<i64>::try_from(batch.field(name).unwrap()));
/// assert_eq!((ids?, positions?), (vec![7, 8, 9, 4], vec![0, 1, 2, 0]));
/// # Ok::<(), tch::TchError>(())
/// ```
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

/// Pads what [`pack`] added to one of a few shapes, for
/// [`Graph::padded_by`](baton_runtime::Graph::padded_by). The grid gains empty cells, and the list
/// gains tokens that are in no cell, so nothing reads them and their gradients are zero.
pub fn pad(batch: Batch) -> Batch {
    let batch = ID_FIELDS.into_iter().fold(batch, |batch, name| pad_list(batch, name, 0));
    let [Some(token_of_cell), Some(cell_is_token), Some(cell_of_token)] =
        GRID_FIELDS.map(|name| batch.field(name))
    else {
        return batch;
    };
    let longest = token_of_cell.size()[1];
    let more = round_up(longest, 16, 4) - longest;
    let [token_of_cell, cell_is_token] =
        [token_of_cell, cell_is_token].map(|grid| grid.constant_pad_nd([0, more]));
    let cell_of_token = cell_of_token + cell_of_token.floor_divide_scalar(longest) * more;
    let batch = batch.with(GRID_FIELDS[0], token_of_cell).with(GRID_FIELDS[1], cell_is_token);
    pad_list(batch.with(GRID_FIELDS[2], cell_of_token), GRID_FIELDS[2], 0)
}

/// Pads a one-dimensional field with `filler` as [`pad`] does the list of tokens, if the batch has it.
pub fn pad_list(batch: Batch, name: &str, filler: i64) -> Batch {
    let Some(field) = batch.field(name) else { return batch };
    let length = field.size()[0];
    let padded = field.pad([0, round_up(length, 64, 8) - length], "constant", filler as f64);
    batch.with(name, padded)
}

/// Rounds a length up to one of so many `steps` between two powers of two, each of at least
/// `least_step`.
fn round_up(length: i64, least_step: u64, steps: u64) -> i64 {
    let length = length.max(1) as u64;
    length.next_multiple_of(least_step.max((1 << length.ilog2()) / steps)) as i64
}

/// This says which tokens have a query, and so a row in attention's result.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queries {
    /// Every token has a query.
    All,
    /// Only each sequence's first token has a query, which suits a last block whose other rows nothing
    /// reads.
    First,
    /// Only each sequence's last token has a query.
    Last,
}

/// Says how sequences lie among the rows of a tensor of tokens.
pub(crate) trait Sequences {
    /// Returns the rows that have a query.
    fn select(&self, tokens: &Tensor, queries: Queries) -> Tensor;

    /// Computes attention within each sequence, with dropout on its probabilities. Keys and values have
    /// a row for each token. The queries and the result have the rows that [`Self::select`] gives.
    fn attend(
        &self,
        context: &mut Context,
        projections: Projections<&Tensor>,
        queries: Queries,
        heads: i64,
        dropout: f64,
    ) -> Tensor;
}

pub(crate) struct Grid<'a> {
    token_of_cell: &'a Tensor,
    /// This `[sequences, 1, 1, longest]` says which cells have a token, to mask keys with.
    visible: &'a Tensor,
    cell_of_token: &'a Tensor,
    /// With this, a query sees no later token.
    pub is_causal: bool,
}

impl Sequences for Grid<'_> {
    fn select(&self, packed: &Tensor, queries: Queries) -> Tensor {
        match queries {
            Queries::All => packed.shallow_clone(),
            Queries::First => rows_at(packed, &self.token_of_cell.select(1, 0)),
            // An empty cell names an earlier token.
            Queries::Last => rows_at(packed, &self.token_of_cell.amax(1, false)),
        }
    }

    fn attend(
        &self,
        context: &mut Context,
        projections: Projections<&Tensor>,
        queries: Queries,
        heads: i64,
        dropout: f64,
    ) -> Tensor {
        let (Projections::Joined(like) | Projections::Apart([like, ..])) = projections;
        let (kind, device) = (like.kind(), like.device());
        let dropout = if context.is_training() { dropout } else { 0.0 };
        let dropout = if dropout == 0.0 || attention_can_drop(device, kind) {
            Dropout::Share(dropout)
        } else {
            let one = Tensor::ones([], (Kind::Float, device));
            let ones = one.expand(self.probabilities(queries, heads), false);
            Dropout::Factors(context.dropout(&ones, dropout))
        };
        let factors = if let Dropout::Factors(factors) = &dropout { Some(factors) } else { None };
        // A causal group has one query, so the grid's factors do not fit it.
        let by_kernel = (!self.is_causal || factors.is_none())
            .then(|| grouped_attention(projections, heads, factors, || self.groups(queries)));
        by_kernel.flatten().unwrap_or_else(|| {
            let [seen, hidden] = [0.0, f64::NEG_INFINITY].map(|score| {
                let name = format!("{score} of {kind:?}");
                context.constant(&name, |device| Tensor::scalar_tensor(score, (kind, device)))
            });
            let mask = seen.where_self(&self.seen_by(queries), &hidden);
            self.attend_on_grid(projections, queries, heads, &mask, &dropout)
        })
    }
}

impl<'a> Grid<'a> {
    /// Makes the grid from the tensors of [`GRID_FIELDS`].
    pub fn new(fields: &'a [Tensor]) -> Self {
        let (token_of_cell, visible, cell_of_token) = (&fields[0], &fields[1], &fields[2]);
        Self { token_of_cell, visible, cell_of_token, is_causal: false }
    }

    /// Tells which cells each query sees, as `[sequences, 1, queries or 1, longest]`.
    fn seen_by(&self, queries: Queries) -> Tensor {
        let [.., count, _] = self.probabilities(queries, 1);
        match self.is_causal && queries != Queries::Last {
            true => self.visible.expand([-1, -1, count, -1], false).tril(0),
            false => self.visible.shallow_clone(),
        }
    }

    /// Returns the shape of attention's probabilities on the grid.
    fn probabilities(&self, queries: Queries, heads: i64) -> [i64; 4] {
        let size = self.token_of_cell.size();
        [size[0], heads, if queries == Queries::All { size[1] } else { 1 }, size[1]]
    }

    fn groups(&self, queries: Queries) -> Vec<AttentionGroup> {
        let starts =
            Vec::<i64>::try_from(self.token_of_cell.select(1, 0)).expect("they are indices");
        let lengths = self.visible.sum_dim_intlist([1, 2, 3].as_slice(), false, Kind::Int64);
        let lengths = Vec::<i64>::try_from(lengths).expect("they are counts");
        let mut groups = Vec::new();
        for (sequence, (start, length)) in starts.into_iter().zip(lengths).enumerate() {
            let (start, length) = (start as usize, length as usize);
            let group = |queries, keys| AttentionGroup { queries, keys: Rows::run(start, keys) };
            match (queries, self.is_causal) {
                (Queries::All, false) => groups.push(group(Rows::run(start, length), length)),
                (Queries::All, true) => {
                    groups.extend((0..length).map(|at| group(Rows::run(start + at, 1), at + 1)));
                }
                (Queries::First, true) => groups.push(group(Rows::run(sequence, 1), 1)),
                _ => groups.push(group(Rows::run(sequence, 1), length)),
            }
        }
        groups
    }

    fn attend_on_grid(
        &self,
        projections: Projections<&Tensor>,
        queries: Queries,
        heads: i64,
        mask: &Tensor,
        dropout: &Dropout,
    ) -> Tensor {
        let [sequences, .., longest] = self.probabilities(queries, heads);
        let spread = |packed: &Tensor| rows_at(packed, self.token_of_cell);
        let parts = match projections {
            Projections::Joined(all) => {
                spread(all).view([sequences, longest, 3, heads, -1]).unbind(2)
            }
            Projections::Apart([query, key, value]) => {
                let query =
                    if queries == Queries::All { spread(query) } else { query.unsqueeze(1) };
                [query, spread(key), spread(value)].map(|it| it.unflatten(2, [heads, -1])).into()
            }
        };
        let [query, key, value] = [0, 1, 2].map(|part| parts[part].transpose(1, 2));
        let mixed = attention_with_dropout([&query, &key, &value], mask, dropout);
        let cells = mixed.transpose(1, 2).flatten(2, 3).flatten(0, 1);
        if queries == Queries::All { rows_at(&cells, self.cell_of_token) } else { cells }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn padding_gives_few_shapes_and_keeps_each_token_in_its_cell() {
        let padded = |lengths: &[usize]| {
            let sequences: Vec<_> = lengths.iter().map(|&length| vec![7; length]).collect();
            let batch = pad(pack(Batch::new(lengths.len()), &sequences));
            let [token_of_cell, cell_is_token, cell_of_token] =
                GRID_FIELDS.map(|name| batch.field(name).unwrap());
            let tokens = lengths.iter().sum::<usize>() as i64;
            let cells = cell_of_token.narrow(0, 0, tokens);
            let found = Vec::<i64>::try_from(token_of_cell.take(&cells)).unwrap();
            assert_eq!(found, Vec::from_iter(0..tokens));
            assert!(cell_is_token.view([-1]).nonzero().view([-1]).equal(&cells));
            assert!(
                ID_FIELDS.iter().all(|it| batch.field(it).unwrap().size() == cell_of_token.size())
            );
            [cell_of_token.size()[0], token_of_cell.size()[1]]
        };
        assert_eq!(padded(&[3, 11, 1]), [64, 16]);
        assert_eq!(padded(&[32, 32]), [64, 32]);
        assert_eq!(padded(&[33, 32]), [128, 48]);
        assert_eq!(padded(&[129; 33]), [4608, 160]);
    }

    #[test]
    fn the_kernel_gives_the_values_and_gradients_of_the_grid() {
        let batch = pack(Batch::new(3), &[vec![7; 3], vec![7; 11], vec![7]]);
        let fields = GRID_FIELDS.map(|name| batch.field(name).unwrap().shallow_clone());
        let heads = 2;
        let wave = |shape: &[i64]| {
            (Tensor::arange(shape.iter().product::<i64>(), tch::kind::FLOAT_CPU) * 1.7)
                .sin()
                .view(shape)
        };
        let all = [Queries::All, Queries::First, Queries::Last].into_iter();
        for (queries, is_causal) in all.flat_map(|queries| [(queries, false), (queries, true)]) {
            let grid = Grid { is_causal, ..Grid::new(&fields) };
            let dropped = wave(&grid.probabilities(queries, heads)).relu();
            for factors in [None, Some(&dropped).filter(|_| !is_causal)] {
                let [by_kernel, on_grid] = [true, false].map(|use_kernel| {
                    let qkv = wave(&[3, 15, 16]).set_requires_grad(true);
                    let parts = [&grid.select(&qkv.get(0), queries), &qkv.get(1), &qkv.get(2)];
                    let mixed = match use_kernel {
                        true => {
                            grouped_attention(Projections::Apart(parts), heads, factors, || {
                                grid.groups(queries)
                            })
                            .unwrap()
                        }
                        false => {
                            let mask = grid.seen_by(queries).to_kind(Kind::Float).log();
                            let dropout = factors.map_or(Dropout::Share(0.0), |factors| {
                                Dropout::Factors(factors.shallow_clone())
                            });
                            let parts = Projections::Apart(parts);
                            grid.attend_on_grid(parts, queries, heads, &mask, &dropout)
                        }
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
