//! Makes Python's exceptions of Baton's failures.

use std::cell::RefCell;

use anyhow::Result;
use pyo3::exceptions::{PyException, PyRuntimeError, PyValueError};
use pyo3::prelude::*;

thread_local! {
    static INTERRUPT: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Runs `work` without the GIL. Bad input becomes a `ValueError`, an exception from a call back into
/// Python stays what it is, and any other failure is a `RuntimeError`.
pub fn detached<T: Send>(py: Python, work: impl FnOnce() -> Result<T> + Send) -> PyResult<T> {
    let result = py.detach(work);
    INTERRUPT.take().map_or(Ok(()), Err)?;
    result.map_err(|error| {
        error.downcast().unwrap_or_else(|error| {
            // libtorch appends its C++ stack.
            let text = format!("{error:#}");
            let text = in_python(text.split("\nException raised from").next().unwrap_or_default());
            match baton_trainer::error::exit_status(&error) {
                2 => PyValueError::new_err(text),
                _ => PyRuntimeError::new_err(text),
            }
        })
    })
}

/// Has [`detached`] raise an exception such as `KeyboardInterrupt` or `SystemExit`, from a call back into
/// Python whose failure is ignored or becomes text. It leaves ordinary exceptions to the caller.
pub fn keep_interrupt(py: Python, error: &PyErr) {
    if !error.is_instance_of::<PyException>(py) {
        INTERRUPT.set(Some(error.clone_ref(py)));
    }
}

/// Works as [`keep_interrupt`] does, for an operator that is written in Python.
#[pyfunction]
pub fn raise_later(error: Bound<PyAny>) {
    keep_interrupt(error.py(), &PyErr::from_value(error));
}

/// Rewords the trainer's advice, which names the command's options and a config's keys.
pub fn in_python(message: &str) -> String {
    const NAMES: [(&str, &str); 9] = [
        ("Add --resume", "Give `resume=True`"),
        ("--out", "`out`"),
        ("--devices", "`devices`"),
        ("--device-memory", "`device_memory`"),
        ("--replicas", "`replicas`"),
        ("--threads", "`threads`"),
        ("--accelerator cpu", "`devices=[\"cpu\"]`"),
        ("`batch_size`", "the rows of a micro-batch"),
        ("`pipeline.", "`"),
    ];
    NAMES.iter().fold(message.to_owned(), |text, (theirs, ours)| text.replace(theirs, ours))
}
