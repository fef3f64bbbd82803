//! What [`grouped_attention`](super::grouped_attention) is told.

/// Queries, keys and values, each `[.., heads * head]`. Rows are counted over all but the last
/// dimension.
#[derive(Clone, Copy)]
pub enum Projections<T> {
    /// Side by side in the last dimension of one tensor.
    Joined(T),
    /// In three tensors, of which the first may have another number of rows.
    Apart([T; 3]),
}

/// Queries that see these keys and no others. No query is in two groups.
#[derive(Clone, Copy)]
pub struct Group {
    /// Rows of the queries, and of the result.
    pub queries: Rows,
    /// Rows of the keys and values. There is at least one.
    pub keys: Rows,
}

/// Evenly spaced rows, and perhaps one other before them.
#[derive(Clone, Copy)]
pub struct Rows {
    lead: Option<usize>,
    first: usize,
    step: usize,
    count: usize,
}

impl Rows {
    /// `count` rows from `first` on.
    pub fn run(first: usize, count: usize) -> Self {
        Self::spaced(first, 1, count)
    }

    /// `count` rows from `first` on, `step` apart.
    pub fn spaced(first: usize, step: usize, count: usize) -> Self {
        Self { lead: None, first, step, count }
    }

    /// These, after the row `lead`.
    pub fn after(self, lead: usize) -> Self {
        Self { lead: Some(lead), ..self }
    }

    /// In order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.lead
            .into_iter()
            .chain((0..self.count).map(move |index| self.first + index * self.step))
    }
}
