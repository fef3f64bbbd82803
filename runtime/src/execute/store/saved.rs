//! Says which part of a checkpoint one device needs.

use std::ops::Range;

use super::{Slot, Store};
use crate::Parameter;

impl Store {
    pub fn holds(&self, parameter: Parameter) -> bool {
        self.entries.contains_key(&parameter)
    }

    /// Returns the elements of each flattened parameter that [`Self::write`] takes for that slot.
    pub fn held(&self, slot: Slot) -> Vec<(Parameter, Range<i64>)> {
        let held = self.entries.iter().filter_map(|(&parameter, entry)| {
            let spec = &self.model.parameters[parameter.0];
            let elements = match slot {
                Slot::Weight => 0..spec.shape.iter().product(),
                _ => entry.owned.clone().filter(|_| !spec.frozen)?,
            };
            Some((parameter, elements))
        });
        held.collect()
    }
}
