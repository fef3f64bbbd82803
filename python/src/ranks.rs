//! The process's place among the ranks.

use anyhow::Result;
use baton_runtime::Error;
use baton_trainer::{Ranks, Session};
use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::exceptions::detached;

/// A process joins its group once, for all of its pipelines.
static RANKS: Mutex<Option<Ranks>> = Mutex::new(None);

/// Returns the ranks that a launcher such as torchrun has started.
pub fn launched() -> Result<Ranks> {
    let mut known = RANKS.lock();
    if known.is_none() {
        let mut session = Session::default();
        session.find_ranks(None)?;
        *known = Some(session.ranks);
    }
    Ok(known.clone().unwrap_or_default())
}

/// Waits for the other ranks to end, or tells them of this one's `failure`.
#[pyfunction]
pub fn leave_ranks(py: Python, failure: Option<String>) -> PyResult<()> {
    let Some(ranks) = RANKS.lock().take() else { return Ok(()) };
    detached(py, || {
        let Some(failure) = failure else { return Ok(ranks.group().finish()?) };
        ranks.group().fail(Error::Failed(format!("rank {}: {failure}", ranks.rank())));
        Ok(())
    })
}
