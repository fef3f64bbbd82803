//! What [`grouped_attention`](super::grouped_attention) is told.

/// These are queries, keys and values, each `[.., heads * head]`. Rows are counted over all but the
/// last dimension.
#[derive(Clone, Copy)]
pub enum Projections<T> {
    /// The three lie side by side in the last dimension of one tensor.
    Joined(T),
    /// The three are separate tensors, of which the first may have another number of rows.
    Apart([T; 3]),
}

/// An attention group has queries that see its keys and no others. No query is in two of them.
#[derive(Clone, Copy)]
pub struct AttentionGroup {
    /// These are the rows of the queries, and of the result.
    pub queries: Rows,
    /// These are the rows of the keys and values. There is at least one.
    pub keys: Rows,
}

/// These are evenly spaced rows, and perhaps one other before them.
#[derive(Clone, Copy)]
pub struct Rows {
    lead: Option<usize>,
    first: usize,
    step: usize,
    count: usize,
}

impl Rows {
    /// Returns `count` rows from `first` on.
    pub fn run(first: usize, count: usize) -> Self {
        Self::spaced(first, 1, count)
    }

    /// Returns `count` rows from `first` on, `step` apart.
    pub fn spaced(first: usize, step: usize, count: usize) -> Self {
        Self { lead: None, first, step, count }
    }

    /// Returns these rows with the row `lead` before them.
    pub fn after(self, lead: usize) -> Self {
        Self { lead: Some(lead), ..self }
    }

    /// Yields the rows' numbers in order.
    pub fn iter(self) -> impl Iterator<Item = usize> {
        self.lead
            .into_iter()
            .chain((0..self.count).map(move |index| self.first + index * self.step))
    }
}
