//! Finds a column among a header's cells or a row's keys, by any of its names.

use std::cell::Cell;
use std::fmt;

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    /// A row whose cell is empty is dropped.
    Required,
    /// The cell is empty where the column is absent.
    Optional,
    /// The column is not used, so nothing about it is a fault.
    Noticed,
}

pub struct Column<'a> {
    /// An earlier name wins where a table has several.
    names: &'a [&'a str],
    pub need: Need,
    /// This is the place of the best name that has been seen. A row of JSON that lacks it does not fall
    /// back on a worse one.
    found: Cell<Option<usize>>,
}

impl<'a> Column<'a> {
    pub fn new(names: &'a [&'a str], need: Need) -> Self {
        Self { names, need, found: Cell::new(None) }
    }

    pub fn is_required(&self) -> bool {
        self.need == Need::Required
    }

    pub fn was_found(&self) -> bool {
        self.found.get().is_some()
    }

    /// Returns the name that the table uses, or else the first.
    pub fn name(&self) -> &'a str {
        self.names[self.found.get().unwrap_or(0)]
    }

    pub fn goes_by(&self, cell: &str) -> bool {
        self.names.iter().any(|name| names_column(cell, name))
    }

    /// Returns the places of the `cells` that have its best name.
    pub fn places<'b>(&self, cells: impl Iterator<Item = &'b str> + Clone) -> Vec<usize> {
        let best = self.found.get().map_or(self.names.len(), |best| best + 1);
        for (rank, name) in self.names[..best].iter().enumerate() {
            let named = cells.clone().enumerate().filter(|(_, cell)| names_column(cell, name));
            let places = Vec::from_iter(named.map(|(place, _)| place));
            if !places.is_empty() {
                self.found.set(Some(rank));
                return places;
            }
        }
        Vec::new()
    }
}

impl fmt::Display for Column<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "`{}`", self.name())
    }
}

/// Tells whether a header cell or key names `column`: ` Page Dir` names `page_dir`.
pub fn names_column(name: &str, column: &str) -> bool {
    fn letters(name: &str) -> impl Iterator<Item = char> {
        name.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase)
    }
    letters(name).eq(letters(column))
}
