//! Random numbers for the comparison with eager PyTorch.

use baton_torch_dispatch::Randomness;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

/// Calls `body` with [`Randomness::Steady`].
#[pyfunction]
pub fn steadily<'py>(body: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let result = Randomness::Steady.during(|| body.call0());
    result.map_err(|error| PyRuntimeError::new_err(error.to_string()))?
}
