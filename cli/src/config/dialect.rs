//! Which published trainer a config is written for.

use serde_json::Value;

use super::section::Section;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Dialect {
    /// Also that of Baton's own configs.
    Graphcore,
    /// That of Frozen in Time's authors.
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
        root.count("n_gpu", 0..=super::pipeline::MAX_DEVICES).filter(|&count| count > 0)
    }
}

/// The original's `val_loss_0` and `val_0_t2v_metrics_R1`, as `group@name`.
pub fn metric_name(given: &str) -> String {
    match given.strip_prefix("val_0_") {
        Some(metric) => metric.replacen("_metrics_", "_metrics@", 1),
        None if given == "val_loss_0" => super::frozen::VALIDATION_LOSS.join("@"),
        None => given.to_owned(),
    }
}
