//! Runs a dataset forward, in the same way for validation, `eval`, `embed` and `index`.

use std::sync::Mutex;

use anyhow::Result;
use baton_data::Prefetcher;
use baton_runtime::{Batch, Pipeline};

use crate::session::Session;

/// Runs each of the `calls`, which is its micro-batches and a note about them, and hands the
/// outputs and the note to `take`, in order. A signal ends it between two calls.
///
/// The next call is put together on another thread while the devices run this one. Among several
/// ranks that takes exchanges, which must keep their order, so only decoding runs ahead.
pub fn run<Note: Send>(
    session: &Session,
    pipeline: &mut Pipeline,
    graph: &str,
    calls: impl Iterator<Item = Result<(Vec<Batch>, Note)>> + Send,
    mut take: impl FnMut(Vec<Batch>, Note) -> Result<()>,
) -> Result<()> {
    let mut run = |call: Result<(Vec<Batch>, Note)>| {
        let (inputs, note) = call?;
        session.check_for_stop()?;
        take(pipeline.forward(graph, &inputs)?, note)
    };
    if !session.ranks.is_alone() {
        return calls.into_iter().try_for_each(run);
    }
    let calls = Mutex::new(calls.fuse());
    std::thread::scope(|scope| {
        let next = |_| Ok(calls.lock().ok().and_then(|mut calls| calls.next()));
        let ahead = Prefetcher::scoped(scope, 0..usize::MAX, 1, 1, next);
        ahead.map_while(Result::transpose).try_for_each(|call| run(call?))
    })
}
