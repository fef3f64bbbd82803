//! The native half of Baton's Python package, which imports it as `baton._native`.
//!
//! Python captures a model and lowers each layer to a `program`. A `network` makes those the layers of
//! a runtime's model, a `recipe` makes that a trainer's job, and an `engine` runs it. Tensors cross by
//! `handover`, and all else as JSON.
#![cfg(feature = "extension")]

mod engine;
mod feed;
mod handover;
mod host;
mod network;
mod optimizer;
mod program;
mod recipe;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::engine::Engine;
    #[pymodule_export]
    use crate::host::{leave_ranks, steadily};
    #[pymodule_export]
    use crate::program::Handle;
    #[pymodule_export]
    use crate::recipe::Setting;
}
