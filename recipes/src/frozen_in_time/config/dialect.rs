//! Tells which published trainer a config is written for.

use baton_trainer::config::{MAX_DEVICES, Section};
use serde_json::Value;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Graphcore's trainer reads this dialect, and Baton's own configs use it too.
    Graphcore,
    /// The trainer of Frozen in Time's authors reads this dialect.
    Original,
}

impl Dialect {
    pub fn of(document: &Value) -> Self {
        let loader = document["data_loader"].get(0).unwrap_or(&document["data_loader"]);
        let original = !(loader["args"].is_null() && document["n_gpu"].is_null());
        if original && loader["training"].is_null() { Self::Original } else { Self::Graphcore }
    }

    /// Reads the top-level keys that only the original has, and returns its `n_gpu`.
    pub fn read_devices(self, root: &Section) -> Option<usize> {
        if self == Self::Graphcore {
            return None;
        }
        root.without_effect(&["visualizer"]);
        root.count("n_gpu", 0..=MAX_DEVICES).filter(|&count| count > 0)
    }
}
