//! The native half of Baton's Python package, which imports it as `baton._native`.
//!
//! Python captures a model and lowers each layer to a `program`. A `network` makes those the layers of
//! a runtime's model, a `recipe` makes that a trainer's job under a `setting`, and an `engine` runs it.
//! Tensors cross by `handover`, and all else as JSON.
#![cfg(feature = "extension")]

mod engine;
mod exceptions;
mod feed;
mod handover;
mod log;
mod network;
mod optimizer;
mod program;
mod randomness;
mod ranks;
mod recipe;
mod setting;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::engine::{Engine, saved_notes};
    #[pymodule_export]
    use crate::exceptions::raise_later;
    #[pymodule_export]
    use crate::program::Handle;
    #[pymodule_export]
    use crate::randomness::steadily;
    #[pymodule_export]
    use crate::ranks::leave_ranks;
    #[pymodule_export]
    use crate::setting::Setting;

    #[pymodule_init]
    fn init(_module: &Bound<PyModule>) -> PyResult<()> {
        crate::log::start();
        Ok(())
    }
}
